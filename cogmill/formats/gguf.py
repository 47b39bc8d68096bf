"""The header of a GGUF file.

The `gguf` package makes an array of every token in the vocabulary, which takes seconds. This reader skips lists.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cogmill.errors import ModelError, brief
from cogmill.formats.files import kind_of

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
_LONGEST_STRING = 2**24
_MOST = {"block_count": 512, "expert_count": 1024}  # llama.cpp's arrays have no room for more
_LARGEST_SIZE = 2**20  # of a width or a count; llama.cpp multiplies them in 32 bits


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

    @property
    def chat_template(self) -> str | None:
        template = self.metadata.get("tokenizer.chat_template")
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


def is_adapter(path: Path) -> bool:
    return kind_of(path) == "gguf" and read_header(path).metadata.get("general.type") == "adapter"


def read_model(shards: Sequence[Path]) -> GgufHeader:
    headers = [read_header(shard) for shard in shards]
    if headers[0].metadata.get("general.type") == "adapter":
        raise ModelError(f"{shards[0]} is an adapter, not a model: pass it in loras, with its base as the model")
    _check_settings(headers[0], shards[0])
    return GgufHeader(headers[0].metadata, {name: shape for header in headers for name, shape in header.shapes.items()})


def _check_settings(header: GgufHeader, path: Path) -> None:
    """llama.cpp reports most damage, but asserts that these hold, which would end the process."""
    if header.setting("attention.causal") is False:
        raise ModelError(f"{path}: attention.causal is false, and only a causal model can generate text")
    prefix = f"{header.architecture}."
    for key, value in header.metadata.items():
        name = key.removeprefix(prefix)
        if not key.startswith(prefix) or isinstance(value, str) or name.endswith("context_length"):
            continue
        if name.endswith(("_count", "_count_kv", "_length")):
            least, most = 1 if name == "block_count" else 0, _MOST.get(name, _LARGEST_SIZE)
        elif name.endswith("epsilon"):
            least, most = 0, 1
        else:
            continue
        if not least <= value <= most:
            raise ModelError(f"{path} is damaged: {brief(key)} is {value}, and should be from {least} to {most:,}")


def check_adapter(path: Path, base: GgufHeader) -> None:
    if path.is_dir() or kind_of(path) != "gguf":
        raise ModelError(f"{path} is not a GGUF adapter: convert it with llama.cpp's convert_lora_to_gguf.py")
    header = read_header(path)
    if header.metadata.get("adapter.type") != "lora" or header.architecture != base.architecture or not header.shapes:
        raise ModelError(f"{path} is not a LoRA adapter for the {base.architecture} architecture")
    for name, shape in header.shapes.items():
        target, _, half = name.rpartition(".")
        if half not in ("lora_a", "lora_b") or target not in base.shapes:
            raise ModelError(f"{path}: {name} belongs to no matrix of this model that an adapter can change")
        axis, wanted = ("lora_a", "lora_b").index(half), base.shapes[target]
        if (
            target != "token_embd.weight" and shape[axis : axis + 1] != wanted[axis : axis + 1]
        ):  # that one is transposed
            raise ModelError(
                f"{path}: {name} has the shape {list(shape)}, and the model's {target} has {list(wanted)}. "
                "Was the adapter trained on another base?"
            )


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
        if (size := scalar("Q")) > _LONGEST_STRING:
            raise ValueError(f"a string of {size} bytes")
        return data.read(size).decode(errors="replace")

    def skip_list(*, distinct: bool) -> None:
        kind, count = scalar("I"), scalar("Q")
        if kind != _STRING:
            data.seek(count * struct.calcsize(_SCALARS[kind]), 1)
            return
        seen = set()
        for _ in range(count):
            if (size := scalar("Q")) and distinct:
                if (text := data.read(min(size, _LONGEST_STRING))) in seen:
                    raise ValueError(f"the token {brief(text.decode(errors='replace'))} is listed twice")
                seen.add(text)
            else:
                data.seek(size, 1)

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
            skip_list(distinct=key == "tokenizer.ggml.tokens")  # llama.cpp asserts that they are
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
