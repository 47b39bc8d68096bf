"""Named tensors from one file or several shards, read on demand."""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cogmill.errors import ModelError
from cogmill.formats.files import kind_of

FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPE_NAMES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
}


@dataclass(frozen=True)
class TensorInfo:
    """What a header says about a tensor."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    read_row: Callable[[int], Tensor] | None = None  # one index of its first axis, without the others


class Tensors:
    def __init__(self, files: Sequence[Path], rename: Callable[[str], str | None] = str) -> None:
        """`rename` gives the name that a tensor goes by, or None to leave it out."""
        self.files = list(files)
        self._entries: dict[str, TensorInfo] = {}
        for file in files:
            for stored, entry in _entries(file):
                if (name := rename(stored)) is None:
                    continue
                if name in self._entries:
                    raise ModelError(f"{name} is in both {self._entries[name].file} and {file}")
                self._entries[name] = entry

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, name: str) -> TensorInfo:
        if name not in self._entries:
            raise ModelError(f"{', '.join(map(str, self.files))}: the tensor {name} is missing")
        return self._entries[name]

    def expect(self, name: str, dtypes: Sequence[str], *shape: int | None) -> tuple[int, ...]:
        """Check the type and shape of a tensor, and return the shape. None stands for any size but 0."""
        entry = self[name]
        if entry.dtype not in dtypes:
            raise self.fault(name, f"has the type {entry.dtype}; expected {' or '.join(dtypes)}")
        sizes_fit = all(size == (want or size) and size > 0 for size, want in zip(entry.shape, shape, strict=False))
        if len(entry.shape) != len(shape) or not sizes_fit:
            wanted = ", ".join(str(size or "any") for size in shape)
            raise self.fault(name, f"has the shape {list(entry.shape)}; the model's config calls for [{wanted}]")
        return entry.shape

    def read(self, name: str) -> Tensor:
        return self[name].read()

    def replace(self, name: str, parts: Mapping[str, TensorInfo]) -> None:
        if clash := next((part for part in parts if part in self), None):
            raise self.fault(name, f"holds what {clash} holds too")
        del self._entries[name]
        self._entries |= parts

    def fault(self, name: str, what: str) -> ModelError:
        return ModelError(f"{self[name].file}: {name} {what}")


def _entries(file: Path) -> list[tuple[str, TensorInfo]]:
    kind = kind_of(file)
    if kind == "safetensors":
        return _safetensors(file)
    if kind == "pickle":
        return _pickled(file)
    raise ModelError(f"{file} is a {kind.upper()} file, but this runtime reads safetensors and PyTorch files")


def _safetensors(file: Path) -> list[tuple[str, TensorInfo]]:
    try:
        # A map of the file would count against the host's memory, and fail for a file that is larger.
        handle = safe_open(file, "pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{file} is damaged or cut short ({error}); download it again") from None
    entries = []
    for name in handle.keys():  # noqa: SIM118 - not a dict
        header = handle.get_slice(name)
        dtype = _DTYPE_NAMES.get(header.get_dtype(), header.get_dtype())
        read = partial(handle.get_tensor, name)
        entries.append((name, TensorInfo(file, dtype, tuple(header.get_shape()), read, header.__getitem__)))
    return entries


def _pickled(file: Path) -> list[tuple[str, TensorInfo]]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise ModelError(f"{file} is damaged, or holds objects that could run code; only tensors are read") from None
    except Exception as error:  # a damaged pickle can fail in any way
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            size = f"{file.stat().st_size / 2**30:.1f} GiB"
            raise ModelError(f"{file} takes {size}, which this host cannot hold; save it as safetensors") from None
        raise ModelError(f"{file} is damaged or cut short ({type(error).__name__}); download it again") from None
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) and tensor.layout == torch.strided
        for name, tensor in content.items()
    ):
        raise ModelError(f"{file} should hold tensors by name and nothing else")
    return [
        (
            name,
            TensorInfo(
                file, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.detach, tensor.__getitem__
            ),
        )
        for name, tensor in content.items()
    ]
