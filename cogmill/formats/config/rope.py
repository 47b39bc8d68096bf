"""RoPE's settings in a config.json."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from cogmill.errors import ModelError, brief
from cogmill.formats.config.architectures import Architecture
from cogmill.formats.config.keys import Factor, Size
from cogmill.formats.files import validated


class RopeConfig(BaseModel):
    """transformers' `rope_parameters`, under its names."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    kind: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float = Field(default=10000.0, gt=1, le=1e15, strict=True)
    partial_rotary_factor: float = Field(default=1, ge=1, le=1)
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Annotated[Size, Field(gt=1)] | None = None
    factor: Factor | None = None
    attention_factor: Factor | None = None
    low_freq_factor: Factor | None = None
    high_freq_factor: Factor | None = None
    beta_fast: Factor = 32
    beta_slow: Factor = 1
    truncate: bool = True
    mscale: float = Field(default=0, ge=0, le=1e3)
    mscale_all_dim: float = Field(default=0, ge=0, le=1e3)
    short_factor: tuple[Factor, ...] = ()
    long_factor: tuple[Factor, ...] = ()
    # A GGUF file gives Llama 3's scaling and proportional RoPE only as what each pair's frequency is divided by.
    divisors: tuple[Annotated[float, Field(ge=1e-3)], ...] = ()
    turning_share: float = Field(default=1, gt=0, le=1)  # of the pairs of proportional RoPE. The others stand still.
    llama_4_scaling_beta: float = Field(default=0, ge=0, le=1e3)

    @property
    def original_length(self) -> int:
        return self.original_max_position_embeddings or self.max_position_embeddings


class Rotary(NamedTuple):
    settings: RopeConfig
    size: int  # the channels of a head that RoPE pairs


class _ScaledLength(BaseModel):
    """Vicuna and LongChat keep their base's `max_position_embeddings`, and give the scaled length here."""

    max_sequence_length: Size | None = None


class _PartialRotary(BaseModel):
    partial_rotary_factor: float = Field(default=1, gt=0, le=1)


class _ByLayerType(BaseModel):
    rope_parameters: dict[Literal["full_attention", "sliding_attention"], dict[str, Any] | None] = {}


def read_rope(content: dict[str, Any], head_dim: int, path: Path) -> RopeConfig:
    """RoPE settings from either layout: top-level keys with `rope_scaling`, or `rope_parameters`."""
    nested = content.get("rope_scaling") or content.get("rope_parameters") or {}
    newer = content.get("rope_parameters") or {}
    if not isinstance(nested, dict) or not isinstance(newer, dict) or any(isinstance(v, dict) for v in nested.values()):
        raise ModelError(f"{path}: rope_scaling and rope_parameters should be flat objects, not {brief(nested)}")
    values = {
        "rope_theta": newer.get("rope_theta", content.get("rope_theta")),
        "partial_rotary_factor": content.get("partial_rotary_factor"),
        **nested,
        "max_position_embeddings": content.get("max_position_embeddings"),
    }
    if original := content.get("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = original
    rope = validated(RopeConfig, values, path)

    if rope.kind == "default" and rope.factor not in (None, 1) and not {"rope_type", "type"} & nested.keys():
        raise ModelError(f"{path}: RoPE has factor={rope.factor} but no rope_type to say how it applies")
    if rope.kind in ("linear", "dynamic", "llama3") and rope.factor is None:
        raise ModelError(f"{path}: {rope.kind} RoPE needs a factor")
    if rope.kind == "llama3" and not 0 < (rope.low_freq_factor or 0) < (rope.high_freq_factor or 0):
        raise ModelError(f"{path}: llama3 RoPE needs a low_freq_factor below its high_freq_factor")
    if rope.kind == "longrope" and not len(rope.short_factor) == len(rope.long_factor) == head_dim // 2:
        raise ModelError(f"{path}: longrope needs {head_dim // 2} values in short_factor and in long_factor")
    if len(rope.divisors) not in (0, head_dim // 2):
        raise ModelError(f"{path}: RoPE has {len(rope.divisors)} divisors for {head_dim // 2} pairs of channels")
    if rope.kind == "linear" and (stretched := validated(_ScaledLength, content, path).max_sequence_length):
        return rope.model_copy(update={"max_position_embeddings": max(rope.max_position_embeddings, stretched)})
    return rope


def read_ropes(
    architecture: Architecture, content: dict[str, Any], head_dim: int, local_head_dim: int, path: Path
) -> tuple[Rotary, Rotary | None]:
    """The model's RoPE, and another for the layers with a window if they have one of their own."""
    local = None
    if "rope_local_base_freq" in architecture.defaults:
        by_kind = validated(_ByLayerType, content, path).rope_parameters
        own = {"rope_theta": content["rope_local_base_freq"], "rope_parameters": by_kind.get("sliding_attention")}
        local = Rotary(read_rope(content | own | {"rope_scaling": None}, local_head_dim, path), local_head_dim)
        if local.settings.kind in ("dynamic", "longrope"):
            raise ModelError(f"{path}: {local.settings.kind} RoPE is not supported on the layers with a window")
        content = content | {"rope_parameters": by_kind.get("full_attention")}

    key = "rope_scaling" if content.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := content.get(key) or {}, dict):
        raise ModelError(f"{path}: {key} should be an object, not {brief(given)}")
    kinds = {name: str(given[name]) for name in ("rope_type", "type") if given.get(name)}
    nested = given | {name: architecture.rope_aliases.get(kind, kind) for name, kind in kinds.items()}
    size = head_dim
    if not architecture.scales_queries:
        nested.pop("llama_4_scaling_beta", None)  # as transformers ignores it there
    if "proportional" in kinds.values():
        nested["turning_share"] = validated(_PartialRotary, nested, path).partial_rotary_factor
        nested["partial_rotary_factor"] = 1
    elif "partial_rotary_factor" in architecture.defaults:
        share = validated(_PartialRotary, content | nested, path).partial_rotary_factor
        if (size := int(head_dim * share)) % 2 or size < 4:
            raise ModelError(f"{path}: partial_rotary_factor={share} turns {size} channels; it should be even, from 4")
        nested["partial_rotary_factor"] = 1  # of `size`
    return Rotary(read_rope(content | {key: nested}, size, path), size), local
