"""A GGUF file's tensors, under transformers' names and in its order."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from cogmill.errors import ModelError
from cogmill.formats.config.model import ModelConfig
from cogmill.formats.gguf.checks import read_model
from cogmill.formats.gguf.config import ROPE_TENSORS
from cogmill.formats.gguf.families import family_of
from cogmill.formats.gguf.header import StoredTensor
from cogmill.formats.gguf.names import Translator
from cogmill.formats.gguf.parts import Part
from cogmill.formats.gguf.storage import check_storage, expert_of, read_rows
from cogmill.formats.quantizers.gguf_types import TYPES, ShuffledBlocks
from cogmill.formats.tensors import TensorInfo, Tensors

_LAYER = re.compile(r"blk\.(\d{1,4})\.", re.ASCII)


class GgufTensors(Tensors):
    def __init__(self, files: Sequence[Path], entries: Iterable[tuple[str, TensorInfo]]) -> None:
        super().__init__([])
        self.files = list(files)
        for name, entry in entries:
            if self._entries.setdefault(name, entry) is not entry:
                raise ModelError(f"{entry.file} has two tensors that hold {name}")


def model_tensors(shards: Sequence[Path], config: ModelConfig) -> Tensors:
    header = read_model(shards)
    translator = Translator(family_of(header), config)
    drafting = range(config.layers, header.number("block_count") or 0)  # the layers of a head for drafts
    check_storage(header.tensors)
    entries = []
    for stored_name, tensor in header.tensors.items():
        if stored_name in ROPE_TENSORS or ((layer := _LAYER.match(stored_name)) and int(layer[1]) in drafting):
            continue
        for part in translator.parts(stored_name, tensor):
            if name := config.tensor_name(part.name):
                entries.append((name, entry_of(part, tensor)))
    return GgufTensors(shards, entries)


def entry_of(part: Part, tensor: StoredTensor) -> TensorInfo:
    if part.expert is not None:
        tensor = expert_of(tensor, part.expert)
    shape = part.shape or (tensor.shape if part.rows is None else (len(part.rows), *tensor.shape[1:]))
    if tensor.type in TYPES and part.inputs is not None:
        return ShuffledBlocks(tensor.file, tensor.type, shape, partial(_rows, part, tensor), inputs=part.inputs)
    return TensorInfo(
        tensor.file, tensor.type, shape, partial(_rows if tensor.type in TYPES else _values, part, tensor)
    )


def _rows(part: Part, tensor: StoredTensor) -> Tensor:
    """Whole rows move without being decoded."""
    rows = read_rows(tensor)
    rows = rows if part.rows is None else rows[part.rows]
    return rows if part.shape is None else rows.view(*part.shape[:-1], -1)


def _values(part: Part, tensor: StoredTensor) -> Tensor:
    values = _rows(part, tensor)
    values = values if part.inputs is None else values[..., part.inputs]
    if part.restore is not None and (values := part.restore(values.float())).isnan().any():
        raise ModelError(f"{tensor.file} is damaged: {part.name} holds values that it cannot have")
    return values
