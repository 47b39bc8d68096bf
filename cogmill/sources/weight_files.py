"""Which of a repository's files are the model's weights. Names are enough, so a download can ask first."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from cogmill.errors import ModelError, brief
from cogmill.formats.files import read_json

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")
_GGUF_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_SUFFIXES = ((".safetensors",), (".gguf",), (".bin", ".pt", ".pth", ".ggml"))  # in order of preference
# Files that training runs, converters and Mistral's own format leave beside the weights.
_NOT_WEIGHTS = ("adapter_model", "training_args", "optimizer", "scheduler", "rng_state", "scaler", "cal_data", "mmproj")
_SECOND_COPY = "consolidated"


def weight_sets(folder: Path, names: Iterable[str], model_file: str | None = None) -> list[list[str]]:
    """The candidate models among `names`, each a list of shards. `folder` holds the index files, if any."""
    names = sorted(names)
    sets = _sets(folder, names)
    if model_file is not None:
        chosen = [shards for shards in sets if model_file in shards] or [[n] for n in names if n == model_file]
        if not chosen:
            raise ModelError(f"model_file={brief(model_file)} is not in {folder}, which has: {_listing(sets)}")
        return chosen[:1]
    sets = [shards for shards in sets if not PurePosixPath(shards[0]).name.startswith((".", *_NOT_WEIGHTS))]
    for suffixes in _SUFFIXES:
        found = [shards for shards in sets if shards[0].lower().endswith(suffixes)]
        on_top = [shards for shards in found if "/" not in shards[0]]
        if found := [shards for shards in on_top if not shards[0].startswith(_SECOND_COPY)] or found:
            return found
    return []


def of_quantization(names: Iterable[str], quantization: str, where: str) -> list[str]:
    """The GGUF files whose names end in it, in any letter case, or failing that have it as a word."""
    stems = {name: _GGUF_ENDING.sub("", name).lower() for name in names if _GGUF_ENDING.search(name)}
    stems = {name: stem for name, stem in stems.items() if "mmproj" not in stem}
    word = rf"(^|[-._/]){re.escape(quantization.lower())}"
    for pattern in (rf"(?<![-._/]ud){word}$", rf"{word}$", rf"{word}[-./]"):  # `UD-` begins a quantization's own name
        if found := [name for name, stem in stems.items() if re.search(pattern, stem)]:
            return found
    there = ", ".join(sorted({PurePosixPath(_GGUF_ENDING.sub("", name)).name for name in stems})) or "none"
    raise ModelError(f"{where} has no GGUF file in {brief(quantization)}. Its GGUF files are: {there}")


def only_set(sets: list[list[str]], where: object) -> list[str]:
    if not sets:
        raise ModelError(f"{where} holds no weights: looked for {', '.join(s for group in _SUFFIXES for s in group)}")
    if len(sets) > 1:
        raise ModelError(f"{where} holds several models: {_listing(sets)}. Choose one with model_file (--model-file)")
    return sets[0]


def _listing(sets: list[list[str]]) -> str:
    return ", ".join(shards[0] for shards in sets) or "no weights"


def _sets(folder: Path, names: list[str]) -> list[list[str]]:
    """Shards go together by an index or by their numbers. Missing ones are listed too, for the reader to report."""
    sets: list[list[str]] = []
    taken: set[str] = set()
    for name in names:
        if name.endswith(".index.json") and "/" not in name:
            shards = _indexed(folder / name)
            if not set(shards).isdisjoint(names):  # EXL2 folders often keep the index of the model they came from
                sets.append(shards)
                taken.update(shards)
    for name in names:
        if name not in taken and any(name.lower().endswith(suffixes) for suffixes in _SUFFIXES):
            shards = [name]
            if shard := _SHARD.fullmatch(name):
                stem, number, count, suffix = shard.groups()
                first, last = 1, int(count)
                if f"{stem}-00000-of-{count}{suffix}" in names:
                    first = 0
                    if f"{stem}-{count}-of-{count}{suffix}" not in names:
                        last -= 1
                shards = [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(first, max(last, int(number)) + 1)]
            sets.append(shards)
            taken.update(shards)
    return sets


def _indexed(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\\0]+", name) or name in (".", ".."):
            raise ModelError(f"{index} points to {brief(name)}, which is not a file in its own folder")
    return sorted(set(weight_map.values()))
