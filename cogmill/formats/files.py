"""Reading small files, and telling what a large one is from its first bytes."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from cogmill.errors import ModelError, first_fault

FileKind = Literal["gguf", "ggml", "pickle", "safetensors"]
Record = TypeVar("Record", bound=BaseModel)

_MAX_TEXT_BYTES = 256 * 2**20  # the largest tokenizer.json files have about 35 MB
_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg", b"ccgg")


def first_bytes(path: Path, count: int = 64) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(max(count, 64))
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` or `cogmill download`")
    return start


def kind_of(path: Path) -> FileKind:
    start = first_bytes(path)
    if start[:4] == b"GGUF":
        return "gguf"
    if start[:4] in _GGML_MAGICS:
        return "ggml"
    if start[8:9] == b"{":
        return "safetensors"
    if start[:2] == b"PK" or start[:1] == b"\x80":
        return "pickle"
    raise ModelError(f"{path} is damaged, or is not a safetensors, PyTorch, GGUF or GGML file")


def read_text(path: Path) -> str:
    """A text file in UTF-8 or UTF-16, with or without a byte-order mark."""
    start = first_bytes(path)
    if (size := path.stat().st_size) > _MAX_TEXT_BYTES:
        raise ModelError(f"{path} has {size:,} bytes; the limit is {_MAX_TEXT_BYTES:,}")
    try:
        return path.read_text(encoding=json.detect_encoding(start))
    except UnicodeError as error:
        raise ModelError(f"{path} is not text: {error}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return content


def validated(record: type[Record], content: dict[str, Any], path: Path) -> Record:
    """Validate `content` as a record. Nulls count as absent, as they do in transformers' and PEFT's configs."""
    try:
        return record.model_validate({key: value for key, value in content.items() if value is not None})
    except ValidationError as error:
        raise ModelError(f"{path}: {first_fault(error)[1]}") from None
