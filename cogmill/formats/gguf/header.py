"""The header of a GGUF file.

The `gguf` package makes an array of every token in the vocabulary, which takes seconds. This reader does not keep long
lists, and reads one again when it is asked for.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cogmill.errors import ModelError, brief

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
_SIZE = struct.Struct("<Q")
_LONGEST_STRING = 2**24
_MOST_ENTRIES = 2**16
_LONGEST_SETTING = 1024  # a list with a value for each layer
_TOKENS = "tokenizer.ggml.tokens"
# Plain types go by torch's names.
_TYPES = {
    0: "float32",
    1: "float16",
    30: "bfloat16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    9: "Q8_1",
    41: "Q1_0",
    42: "Q2_0",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    15: "Q8_K",
    20: "IQ4_NL",
    23: "IQ4_XS",
    19: "IQ1_S",
    29: "IQ1_M",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    22: "IQ2_S",
    18: "IQ3_XXS",
    21: "IQ3_S",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    43: "F8_E4M3",
}


class StoredTensor(NamedTuple):
    file: Path
    type: str
    shape: tuple[int, ...]  # outermost dimension first, as torch has it
    start: int  # in the file


@dataclass(frozen=True)
class GgufHeader:
    path: Path
    metadata: dict[str, Any]  # the tokenizer's lists, and any other long ones, are left out
    tensors: dict[str, StoredTensor]
    list_starts: dict[str, int]  # where those lists are in the file

    def read_list(self, key: str) -> list[Any] | None:
        """One of the lists that `metadata` leaves out. Its strings are bytes."""
        if key not in self.list_starts:
            return None
        with _reading(self.path) as reader:
            reader.data.seek(self.list_starts[key])
            return reader.values()

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unnamed"))

    @property
    def weights(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def chat_template(self) -> str | None:
        template = self.metadata.get("tokenizer.chat_template")
        return template if isinstance(template, str) else None

    @property
    def tool_template(self) -> str | None:
        template = self.metadata.get("tokenizer.chat_template.tool_use")
        return template if isinstance(template, str) else None

    @property
    def head_size(self) -> int:
        heads = self.number("attention.head_count") or 1
        return self.number("attention.key_length") or (self.number("embedding_length") or 128 * heads) // heads

    @property
    def bytes_per_token(self) -> int:
        """The bytes that a token takes in a float16 KV cache."""
        heads = self.number("attention.head_count_kv") or self.number("attention.head_count") or 1
        return max(1, (self.number("block_count") or 1) * heads * self.head_size * 4)

    def setting(self, key: str) -> Any:
        """One of the architecture's own settings, such as `context_length`."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str) -> int | None:
        return value if isinstance(value := self.setting(key), int) and value > 0 else None


def read_header(path: Path) -> GgufHeader:
    with _reading(path) as reader:
        return _parse(path, reader)


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.data.read(struct.calcsize(code)))[0]

    def string(self) -> str:
        if (size := self.scalar("Q")) > _LONGEST_STRING:
            raise ValueError(f"a string of {size} bytes")
        return self.data.read(size).decode(errors="replace")

    def values(self) -> list[Any]:
        kind, count, data = self.scalar("I"), self.scalar("Q"), self.data
        if count > min(len(data), _LONGEST_STRING):
            raise ValueError(f"a list of {count} values")
        if kind != _STRING:
            code = f"<{count}{_SCALARS[kind]}"
            return list(struct.unpack(code, data.read(struct.calcsize(code))))
        read, unpack = data.read, _SIZE.unpack
        return [read(min(unpack(read(8))[0], _LONGEST_STRING)) for _ in range(count)]


@contextmanager
def _reading(path: Path) -> Iterator[_Reader]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield _Reader(data)
    except (struct.error, ValueError, KeyError, OverflowError) as error:
        raise ModelError(f"{path} is damaged or cut short ({error}); download it again") from None
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None


def _parse(path: Path, reader: _Reader) -> GgufHeader:
    reader.data.seek(4)
    if (version := reader.scalar("I")) not in (2, 3):
        raise ValueError(f"GGUF version {version}; 2 and 3 are known")
    tensor_count, entries = reader.scalar("Q"), reader.scalar("Q")
    if max(tensor_count, entries) > _MOST_ENTRIES:
        raise ValueError(f"{tensor_count} tensors and {entries} settings")

    metadata, list_starts = dict[str, Any](), dict[str, int]()
    for _ in range(entries):
        key, kind = reader.string(), reader.scalar("I")
        if kind != _LIST:
            metadata[key] = reader.string() if kind == _STRING else reader.scalar(_SCALARS[kind])
            continue
        start, values = reader.data.tell(), reader.values()
        if key == _TOKENS:
            _check_distinct(values)
        if key.startswith("tokenizer.") or len(values) > _LONGEST_SETTING:
            list_starts[key] = start
        else:
            metadata[key] = values
    return GgufHeader(path, metadata, _tensors(path, reader, tensor_count, metadata), list_starts)


def _check_distinct(tokens: list[Any]) -> None:
    """llama.cpp asserts that they are, but for the empty ones."""
    seen = set()
    for token in filter(None, tokens):
        if token in seen:
            spelling = token.decode(errors="replace") if isinstance(token, bytes) else token
            raise ValueError(f"the token {brief(spelling)} is listed twice")
        seen.add(token)


def _tensors(path: Path, reader: _Reader, count: int, metadata: dict[str, Any]) -> dict[str, StoredTensor]:
    listed = {}
    for _ in range(count):
        name, dimensions = reader.string(), reader.scalar("I")
        if name in listed or dimensions > 4:
            raise ValueError(f"the tensor {brief(name)} is listed twice, or has more than 4 dimensions")
        shape = tuple(reader.scalar("Q") for _ in range(dimensions))[::-1]
        kind, offset = reader.scalar("I"), reader.scalar("Q")
        listed[name] = StoredTensor(path, _TYPES.get(kind, f"number {kind}"), shape, offset)

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"an alignment of {brief(alignment)}")
    first = reader.data.tell() + -reader.data.tell() % alignment
    if any(first + tensor.start >= len(reader.data) for tensor in listed.values()):
        raise ValueError("its tensors lie past its end")
    return {name: tensor._replace(start=first + tensor.start) for name, tensor in listed.items()}
