"""The header of a GGUF file.

The `gguf` package makes an array of every token in the vocabulary, which takes seconds. This reader skips lists.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cogmill.errors import ModelError

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]  # lists are left out
    shapes: dict[str, tuple[int, ...]]  # innermost dimension first

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unnamed"))

    @property
    def weights(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def number(self, key: str) -> int | None:
        """One of the architecture's own settings, such as `context_length`."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) and value > 0 else None


def read_header(path: Path) -> GgufHeader:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _parse(data)
        except (struct.error, ValueError, KeyError, OverflowError) as error:
            raise ModelError(f"{path} is damaged or cut short ({error}); download it again") from None


def _parse(data: mmap.mmap) -> GgufHeader:
    def scalar(code: str) -> Any:
        return struct.unpack(f"<{code}", data.read(struct.calcsize(code)))[0]

    def string() -> str:
        if (size := scalar("Q")) > 2**24:
            raise ValueError(f"a string of {size} bytes")
        return data.read(size).decode(errors="replace")

    def skip_list() -> None:
        kind, count = scalar("I"), scalar("Q")
        if kind == _STRING:
            for _ in range(count):
                data.seek(scalar("Q"), 1)
        else:
            data.seek(count * struct.calcsize(_SCALARS[kind]), 1)

    data.seek(4)
    if (version := scalar("I")) not in (2, 3):
        raise ValueError(f"GGUF version {version}; 2 and 3 are known")
    tensors, entries = scalar("Q"), scalar("Q")
    if max(tensors, entries) > 2**16:
        raise ValueError(f"{tensors} tensors and {entries} settings")

    metadata, shapes, last_offset = {}, {}, 0
    for _ in range(entries):
        key, kind = string(), scalar("I")
        if kind == _LIST:
            skip_list()
        else:
            metadata[key] = string() if kind == _STRING else scalar(_SCALARS[kind])
    for _ in range(tensors):
        name = string()
        shapes[name] = tuple(scalar("Q") for _ in range(min(scalar("I"), 4)))
        scalar("I")  # the tensor's type
        last_offset = max(last_offset, scalar("Q"))
    if tensors and data.tell() + last_offset >= len(data):
        raise ValueError("its tensors lie past its end")
    return GgufHeader(metadata, shapes)
