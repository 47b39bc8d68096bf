"""A model's config.json, for the architectures that the native runtime knows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from cogmill.errors import ModelError, brief
from cogmill.formats.architectures import ARCHITECTURES, Architecture, architecture_of
from cogmill.formats.files import read_json, validated

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"
_MEANINGFUL_NULLS = ("sliding_window", "num_key_value_heads")  # no window; as many as there are query heads

Size = Annotated[int, Field(gt=0, le=2**24, strict=True)]
Factor = Annotated[float, Field(ge=1e-3, le=1e6, strict=True)]


class RopeConfig(BaseModel):
    """transformers' `rope_parameters`, under its names."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    kind: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = Field(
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

    @property
    def original_length(self) -> int:
        return self.original_max_position_embeddings or self.max_position_embeddings


class _Stretched(BaseModel):
    """Vicuna and LongChat keep their base's `max_position_embeddings`, and give the scaled length here."""

    max_sequence_length: Size | None = None


class _ConfigFile(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[Size, Field(le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str | None = None
    rms_norm_eps: float = Field(default=1e-6, gt=0, le=1, strict=True)
    tie_word_embeddings: bool = False
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    vocabulary: int
    hidden: int
    inner: int  # the MLP's width
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    tied: bool
    windows: tuple[int | None, ...]  # one a layer: how many tokens a query sees, itself included
    rope: RopeConfig

    @property
    def layers(self) -> int:
        return len(self.windows)

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """A layer's matrices, as module name: (inputs, outputs)."""
        modules, queries, keys = self.architecture.modules, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {
            **{name: (self.hidden, width) for name, width in zip(modules.qkv, (queries, keys, keys), strict=True)},
            modules.out: (queries, self.hidden),
            **dict.fromkeys(modules.gate_up, (self.hidden, self.inner)),
            modules.down: (self.inner, self.hidden),
        }
        return {in_layer(layer, name): shape for name, shape in shapes.items()}

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Every projection and the head."""
        shapes = {name: shape for layer in range(self.layers) for name, shape in self.projections(layer).items()}
        return shapes | {HEAD: (self.hidden, self.vocabulary)}

    def norms(self) -> dict[str, int]:
        """Every RMSNorm, as module name: width."""
        modules = self.architecture.modules
        widths = dict.fromkeys((modules.attention_norm, modules.mlp_norm), self.hidden)
        widths |= dict.fromkeys(modules.qk_norms, self.head_dim)
        layered = {in_layer(n, name): width for n in range(self.layers) for name, width in widths.items()}
        return layered | {FINAL_NORM: self.hidden}


def in_layer(layer: int, module: str) -> str:
    return f"model.layers.{layer}.{module}"


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    content = read_json(path)
    if (architecture := ARCHITECTURES.get(name := architecture_of(content))) is None:
        raise ModelError(
            f"{path}: the architecture {brief(name)} is not supported by the native runtime, which knows "
            f"{', '.join(ARCHITECTURES)}. On CUDA, runtime='exllamav2' knows more."
        )
    check_causal(content, path)
    content = with_defaults(content, architecture)
    file = validated(_ConfigFile, content, path)
    heads, kv_heads = file.num_attention_heads, file.num_key_value_heads or file.num_attention_heads
    head_dim = file.head_dim or file.hidden_size // heads
    if file.hidden_act not in (None, *architecture.activations):
        raise ModelError(f"{path}: hidden_act={brief(file.hidden_act)}: should be {architecture.activations[0]!r}")
    if heads % kv_heads:
        raise ModelError(f"{path}: {heads} attention heads cannot be shared evenly by {kv_heads} key-value heads")
    if head_dim % 2 or not 4 <= head_dim <= 256:
        raise ModelError(f"{path}: the head size is {head_dim}; it should be even and between 4 and 256")
    return ModelConfig(
        architecture=architecture,
        vocabulary=file.vocab_size,
        hidden=file.hidden_size,
        inner=file.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=file.rms_norm_eps,
        tied=file.tie_word_embeddings,
        windows=_windows(architecture, file, path),
        rope=read_rope(content, head_dim, path),
    )


def check_causal(content: dict[str, Any], path: Path) -> None:
    if content.get("is_causal") not in (None, True):
        raise ModelError(f"{path}: is_causal={brief(content['is_causal'])}: only a causal model can generate text")


def with_defaults(content: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    given = {key: value for key, value in content.items() if value is not None or key in _MEANINGFUL_NULLS}
    if "max_sequence_length" in given:  # the name that the first conversions of Llama used
        given.setdefault("max_position_embeddings", given["max_sequence_length"])
    return {**architecture.defaults, **given}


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
    if rope.kind == "linear" and (stretched := validated(_Stretched, content, path).max_sequence_length):
        return rope.model_copy(update={"max_position_embeddings": max(rope.max_position_embeddings, stretched)})
    return rope


def _windows(architecture: Architecture, file: _ConfigFile, path: Path) -> tuple[int | None, ...]:
    layers = file.num_hidden_layers
    if architecture.window == "never" or (architecture.window == "optional" and not file.use_sliding_window):
        return (None,) * layers
    if file.layer_types is None:
        first = file.max_window_layers if architecture.window == "optional" else 0
        return tuple(file.sliding_window if n >= first else None for n in range(layers))
    if len(file.layer_types) != layers:
        raise ModelError(f"{path}: layer_types has {len(file.layer_types)} entries for {layers} layers")
    return tuple(file.sliding_window if kind == "sliding_attention" else None for kind in file.layer_types)
