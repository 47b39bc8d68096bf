"""What llama.cpp's converter does differently for each architecture. One that is made of known parts is one record."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cogmill.errors import ModelError, brief
from cogmill.formats.gguf.header import GgufHeader


@dataclass(frozen=True)
class Family:
    model_type: str  # transformers' name
    names: Mapping[str, str] = field(default_factory=dict)  # the modules that it does not call as Llama does
    pairs_neighbours: bool = False  # RoPE turns rows 2i and 2i + 1 of a head together, and not i and i + size / 2
    cycles_value_heads: bool = False  # the delta net's take their key heads in turn, and not in runs
    kin: tuple[str, ...] = ()  # our other architectures that the converter writes under this name


_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}

FAMILIES = {
    "llama": Family("llama", pairs_neighbours=True, kin=("mistral", "mixtral", "ministral")),
    "qwen2": Family("qwen2"),
    "qwen2vl": Family("qwen2", kin=("qwen25vl",)),
    "qwen2moe": Family("qwen2_moe"),
    "qwen3": Family("qwen3"),
    "qwen3vl": Family("qwen3", kin=("qwen3vl",)),
    "qwen3moe": Family("qwen3_moe"),
    "qwen3vlmoe": Family("qwen3_moe", kin=("qwen3vlmoe",)),
    "gemma2": Family("gemma2", _GEMMA),
    "gemma3": Family("gemma3", _GEMMA),
    "gemma4": Family("gemma4", _GEMMA, kin=("gemma4unified",)),
    "gpt-oss": Family("gpt_oss"),
    "mistral3": Family("ministral3", pairs_neighbours=True, kin=("mistral",)),
    "phi3": Family("phi3"),
    "qwen35": Family("qwen3_5", cycles_value_heads=True),
    "qwen35moe": Family("qwen3_5_moe", cycles_value_heads=True),
    "qwen3next": Family("qwen3_next"),
}


def family_of(header: GgufHeader) -> Family:
    if header.architecture not in FAMILIES:
        raise ModelError(
            f"{header.path}: the architecture {brief(header.architecture)} is not supported by the native runtime, "
            f"which knows {', '.join(FAMILIES)}"
        )
    return FAMILIES[header.architecture]
