"""Where the tensors lie in a file from `torch.save`. This runs in a worker, and imports nothing of cogmill.

`weights_only` keeps a pickle from running code, but a few bytes of one can still take all the memory, or hold the GIL
for ever. Here both are capped, and the only names that a pickle can call make records of numbers.
"""

import json
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

WIDTHS = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}
_STORAGES = {"HalfStorage": "F16", "BFloat16Storage": "BF16", "FloatStorage": "F32", "DoubleStorage": "F64"}


class StoredTensor(NamedTuple):
    dtype: str  # as safetensors spells it
    start: int  # of its first element in the file. This and the strides are in bytes.
    shape: list[int]
    strides: list[int]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * WIDTHS[self.dtype]


class _Storage(NamedTuple):
    dtype: str
    start: int
    size: int


class _BadPickleError(Exception):
    pass


def _rebuild(
    storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None
) -> StoredTensor:
    if flags or not all(type(number) is int and 0 <= number < 2**48 for number in (offset, *shape, *strides)):
        raise ValueError
    width = WIDTHS[storage.dtype]
    tensor = StoredTensor(storage.dtype, storage.start + offset * width, list(shape), [n * width for n in strides])
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if type(storage) is not _Storage or len(shape) > 2 or not 0 < tensor.size <= storage.size > last * width:
        raise _BadPickleError("holds a tensor that is empty, is no matrix or vector, or is larger than its storage")
    return tensor


class _IndexReader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._zip = file, zipfile.ZipFile(file)
        self._folder = self._zip.namelist()[0].partition("/")[0]
        if (order := f"{self._folder}/byteorder") in self._zip.namelist() and self._zip.read(order) != b"little":
            raise _BadPickleError("was saved on a big-endian machine")
        super().__init__(self._zip.open(f"{self._folder}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return _rebuild
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, _grad, _hooks: tensor
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
        raise _BadPickleError(f"holds {module[:40]}.{name[:40]}; only floating-point tensors are read")

    def persistent_load(self, identity: Any) -> _Storage:
        _, dtype, key, _device, _count = identity
        member = self._zip.getinfo(f"{self._folder}/data/{key}")
        self._file.seek(member.header_offset + 26)  # the lengths of the name and the extra field, which end the header
        start = member.header_offset + 30 + sum(struct.unpack("<HH", self._file.read(4)))
        if member.compress_type != zipfile.ZIP_STORED or start + member.file_size > self._file.seek(0, 2):
            raise ValueError
        return _Storage(dtype, start, member.file_size)


def _index(path: str) -> dict[str, StoredTensor] | str:
    """Or what is wrong with the file."""
    try:
        with Path(path).open("rb") as file:
            content = _IndexReader(file).load()
        if not all(type(name) is str and type(tensor) is StoredTensor for name, tensor in content.items()):
            raise _BadPickleError("should hold tensors by name and nothing else")
        return dict(content)
    except _BadPickleError as error:
        return str(error)
    except MemoryError:
        raise
    except Exception:  # a damaged pickle can fail in any way
        return "is damaged, or is not a dict of tensors from torch.save of PyTorch 1.6 or later"


def index_json(path: str) -> str:
    """Only JSON leaves the worker, and none of the objects that the pickle made."""
    return json.dumps(_index(path))
