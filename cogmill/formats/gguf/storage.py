"""The bytes of a GGUF file's tensors."""

import math
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from cogmill.errors import ModelError
from cogmill.formats.gguf.header import StoredTensor
from cogmill.formats.quantizers.gguf_types import TYPES
from cogmill.formats.tensors import FLOATS


def check_storage(tensors: Mapping[str, StoredTensor]) -> None:
    """Check that each tensor has a type that we read, and bytes of its own inside its file."""
    for name, (file, kind, shape, _) in tensors.items():
        if kind not in TYPES and kind not in FLOATS:
            known = ", ".join(["F32", "F16", "BF16", *TYPES])
            raise ModelError(f"{file}: {name} has the type {kind}, and the native runtime reads only {known}")
        if not shape or 0 in shape or (kind in TYPES and shape[-1] % TYPES[kind].weights):
            raise ModelError(f"{file} is damaged: {name} cannot have the shape {list(shape)} in {kind}")
    ordered = sorted(tensors.items(), key=lambda item: (item[1].file, item[1].start))
    for file, members in groupby(ordered, key=lambda item: item[1].file):
        end = 0
        for name, tensor in members:
            if tensor.start < end:
                raise ModelError(f"{file} is damaged: {name} overlaps the tensor before it; download it again")
            end = tensor.start + size_of(tensor)
        if end > file.stat().st_size:
            raise _cut_short(file)


def size_of(tensor: StoredTensor) -> int:
    if stored := TYPES.get(tensor.type):
        return math.prod(tensor.shape) // stored.weights * stored.size
    itemsize: int = getattr(torch, tensor.type).itemsize
    return math.prod(tensor.shape) * itemsize


def expert_of(tensor: StoredTensor, expert: int) -> StoredTensor:
    one = tensor._replace(shape=tensor.shape[1:])
    return one._replace(start=tensor.start + expert * size_of(one))


def read_rows(tensor: StoredTensor) -> Tensor:
    """A plain tensor, or the uint8 blocks of a quantized one, whose last axis is then in bytes.

    A map of the file would count against the host's memory, and end the process if the file were cut meanwhile.
    """
    data = torch.empty(size_of(tensor), dtype=torch.uint8)
    try:
        with tensor.file.open("rb") as file:
            file.seek(tensor.start)
            if file.readinto(data.numpy().data) != len(data):
                raise _cut_short(tensor.file)
    except OSError as error:
        raise ModelError(f"{tensor.file}: {error.strerror}") from None
    return (data if tensor.type in TYPES else data.view(getattr(torch, tensor.type))).view(*tensor.shape[:-1], -1)


def _cut_short(file: Path) -> ModelError:
    return ModelError(f"{file} is damaged or cut short (its tensors lie past its end); download it again")
