"""LoRA adapters as llama.cpp's converter writes them, read as the PEFT adapters that they were."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from cogmill.errors import ModelError, brief
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config.model import EMBEDDING, ModelConfig
from cogmill.formats.files import validated
from cogmill.formats.gguf.families import family_of
from cogmill.formats.gguf.header import GgufHeader, read_header
from cogmill.formats.gguf.names import Translator
from cogmill.formats.gguf.storage import check_storage
from cogmill.formats.gguf.tensors import GgufTensors, entry_of
from cogmill.formats.peft.adapter import Adapter, AdapterConfig
from cogmill.formats.quantizers.gguf_types import TYPES, decode
from cogmill.formats.tensors import TensorInfo, Tensors


class GgufAdapter(Adapter):
    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.header, self._base = read_header(path), checkpoint.config
        _check_kind(self.header, checkpoint.config)
        super().__init__(path, checkpoint.shapes, checkpoint.config.norms(), checkpoint.config)

    def _open(self, path: Path) -> tuple[Tensors, AdapterConfig, Path]:
        """Each pair has the rank that its shapes show. An alpha of 0 stands for a scale of 1."""
        check_storage(self.header.tensors)
        tensors = GgufTensors([path], _entries(self.header, self._base))
        ends = {name: name.rpartition(".lora_A") for name in tensors}
        ranks = {module: tensors[name].shape[0] for name, (module, is_a, _) in ends.items() if is_a}
        alpha = self.header.metadata.get("adapter.lora.alpha", 0)
        content: dict[str, Any] = {"r": 1, "lora_alpha": alpha, "rank_pattern": ranks}
        return tensors, validated(AdapterConfig, content | ({} if alpha else {"alpha_pattern": ranks}), path), path

    def _by_module(self, values: Mapping[str, float]) -> dict[str, float]:
        return dict(values)


def _check_kind(header: GgufHeader, base: ModelConfig) -> None:
    if header.metadata.get("adapter.type") != "lora" or not header.tensors:
        raise ModelError(f"{header.path} is not a LoRA adapter")
    if "adapter.alora.invocation_tokens" in header.metadata:
        raise ModelError(f"{header.path} is an activated LoRA, which is not supported; save it as plain LoRA")
    family = family_of(header)
    if base.architecture.name not in (family.model_type.replace("_", ""), *family.kin):
        raise ModelError(
            f"{header.path} is an adapter for {brief(header.architecture)}, and the model is {base.architecture.name}"
        )


def _entries(header: GgufHeader, base: ModelConfig) -> Iterator[tuple[str, TensorInfo]]:
    translator = Translator(family_of(header), base)
    for name, tensor in header.tensors.items():
        target, _, half = name.rpartition(".")
        if half not in ("lora_a", "lora_b"):  # such as a norm that was trained whole
            yield from ((part.name, entry_of(part, tensor)) for part in translator.parts(name, tensor))
            continue
        a, b = (header.tensors.get(f"{target}.lora_{letter}") for letter in "ab")
        if a is None or b is None or not len(a.shape) == len(b.shape) >= 2 or a.shape[:-2] != b.shape[:-2]:
            raise ModelError(f"{header.path}: {target} should have a matrix lora_a and a matrix lora_b")
        for part in translator.parts(target, b._replace(shape=(*b.shape[:-1], a.shape[-1]))):
            module = part.name.removesuffix(".weight")
            if half == "lora_b":
                yield f"{module}.lora_B.weight", _in_floats(entry_of(part._replace(inputs=None), b))
            elif module == EMBEDDING:
                yield f"{module}.lora_A.weight", _transposed(_in_floats(entry_of(part, a)))
            else:
                whole = _in_floats(entry_of(part._replace(rows=None, inputs=None), a))
                yield f"{module}.lora_A.weight", whole if part.inputs is None else _with_columns(whole, part.inputs)


def _in_floats(entry: TensorInfo) -> TensorInfo:
    """The converter can write an adapter in Q8_0."""
    if entry.dtype not in TYPES or len(entry.shape) != 2:
        return entry
    return replace(entry, dtype="float16", read=lambda: decode(entry.dtype, entry.read()).dequantize())


def _transposed(entry: TensorInfo) -> TensorInfo:
    return replace(entry, shape=entry.shape[::-1], read=lambda: entry.read().T)


def _with_columns(entry: TensorInfo, index: Tensor) -> TensorInfo:
    return replace(entry, read=lambda: entry.read()[:, index])
