"""The files whose content is a model or an adapter, and how to tell that they have changed."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# Stored answers are keyed by these. A name that joins them orphans the answers of every model that has such a file.
_SIDE_FILES = (
    "adapter_config.json",
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)


class Stamp(NamedTuple):
    """A file at one moment. Any write gives it another stamp."""

    path: Path
    facts: str  # its size and times


def content_files(weights: Sequence[Path], folder: Path) -> dict[str, Path]:
    """The files that exist, by role: the weights by their number, whatever they are called, and then those beside."""
    files = {f"weights {n}": file for n, file in enumerate(weights)}
    if weights[0].suffix != ".gguf":
        files |= {name: folder / name for name in _SIDE_FILES}
    return {role: file for role, file in files.items() if file.is_file()}


def stamps_of(files: Mapping[str, Path]) -> dict[str, Stamp]:
    stamps = {}
    for role, file in files.items():
        stat = file.stat()
        stamps[role] = Stamp(file, f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
    return stamps


def sha256_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
