"""Whether a GGUF file is a whole model, or an adapter for one, whichever runtime is to read it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cogmill.errors import ModelError, brief
from cogmill.formats.files import kind_of
from cogmill.formats.gguf.header import GgufHeader, read_header

_MOST = {"block_count": 512, "expert_count": 1024}  # llama.cpp's arrays have no room for more
_LARGEST_SIZE = 2**20  # of a width or a count; llama.cpp multiplies them in 32 bits


def is_adapter(path: Path) -> bool:
    return kind_of(path) == "gguf" and read_header(path).metadata.get("general.type") == "adapter"


def read_model(shards: Sequence[Path]) -> GgufHeader:
    """One header for all the parts of a model."""
    first, *others = headers = [read_header(shard) for shard in shards]
    if first.metadata.get("general.type") == "adapter":
        raise ModelError(f"{shards[0]} is an adapter, not a model: pass it in loras, with its base as the model")
    _check_settings(first, shards[0])
    for n, header in enumerate(headers):
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (n, len(shards)):
            raise ModelError(
                f"{header.path} says split.no={brief(number)} and split.count={brief(count)}, but was found as part "
                f"{n + 1} of {len(shards)}. Keep all the parts in one folder, under names like m-00001-of-00003.gguf"
            )
    tensors = dict(first.tensors)
    for header in others:
        if twice := tensors.keys() & header.tensors.keys():
            raise ModelError(f"{header.path}: {min(twice)} is in an earlier part too")
        tensors |= header.tensors
    return replace(first, tensors=tensors)


def _check_settings(header: GgufHeader, path: Path) -> None:
    """llama.cpp reports most damage, but asserts that these hold, which would end the process."""
    if header.setting("attention.causal") is False:
        raise ModelError(f"{path}: attention.causal is false, and only a causal model can generate text")
    prefix = f"{header.architecture}."
    for key, value in header.metadata.items():
        name = key.removeprefix(prefix)
        if not key.startswith(prefix) or not isinstance(value, int | float) or name.endswith("context_length"):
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
    if header.metadata.get("adapter.type") != "lora" or header.architecture != base.architecture or not header.tensors:
        raise ModelError(f"{path} is not a LoRA adapter for the {base.architecture} architecture")
    for name, tensor in header.tensors.items():
        target, _, half = name.rpartition(".")
        if half not in ("lora_a", "lora_b") or target not in base.tensors:
            raise ModelError(f"{path}: {name} belongs to no matrix of this model that an adapter can change")
        axis, shape, wanted = ("lora_a", "lora_b").index(half), tensor.shape[::-1], base.tensors[target].shape[::-1]
        is_transposed = target == "token_embd.weight"
        if not is_transposed and shape[axis : axis + 1] != wanted[axis : axis + 1]:
            raise ModelError(
                f"{path}: {name} has the shape {list(shape)}, and the model's {target} has {list(wanted)}. "
                "Was the adapter trained on another base?"
            )
