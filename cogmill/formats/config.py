"""A model's config.json, for the architectures that the native runtime knows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from cogmill.errors import ModelError, brief
from cogmill.formats.architectures import ARCHITECTURES, Architecture, architecture_of, native_architecture
from cogmill.formats.config_keys import CommonKeys, Factor, MixtureConfig, RareKeys, Size, read_mixture, read_windows
from cogmill.formats.files import read_json, validated

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"
# Here null is a value: no window, as many key-value heads as query heads, and no soft caps.
_MEANINGFUL_NULLS = ("sliding_window", "num_key_value_heads", "attn_logit_softcapping", "final_logit_softcapping")
_ROUTED = re.compile(r"\.(?:mlp|block_sparse_moe)\.(?:experts|gate|shared_expert_gate)\b")
_VISION = re.compile(r"(?:\w+\.)*?(?:vision_tower|multi_modal_projector)\.")
_ACTIVATION_KEYS = {"silu": "hidden_act", "gelu_pytorch_tanh": "hidden_activation"}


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


class _ScaledLength(BaseModel):
    """Vicuna and LongChat keep their base's `max_position_embeddings`, and give the scaled length here."""

    max_sequence_length: Size | None = None


class _PartialRotary(BaseModel):
    partial_rotary_factor: float = Field(default=1, gt=0, le=1)


class _ByLayerType(BaseModel):
    rope_parameters: dict[Literal["full_attention", "sliding_attention"], dict[str, Any] | None] = {}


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
    rotary_dim: int  # the channels of a head that RoPE turns
    local_rope: RopeConfig | None  # for the layers with a window, if it is not the same
    attention_scale: float
    attention_cap: float | None  # a soft cap c turns x into c tanh(x / c)
    logit_cap: float | None
    mixture: MixtureConfig | None

    @property
    def layers(self) -> int:
        return len(self.windows)

    def tensor_name(self, stored: str) -> str | None:
        """The name that a checkpoint's tensor goes by here, or None if it is for images."""
        if (name := text_only(stored)) is None:
            return None
        ours = dict(self.architecture.modules.other_names)
        return ".".join(ours.get(word, word) for word in name.split("."))

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """A layer's matrices, as module name: (inputs, outputs)."""
        modules, queries, keys = self.architecture.modules, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {
            **{name: (self.hidden, width) for name, width in zip(modules.qkv, (queries, keys, keys), strict=True)},
            modules.out: (queries, self.hidden),
        }
        if self.mixture and modules.experts and layer in self.mixture.layers:
            shapes[modules.experts.router] = (self.hidden, self.mixture.experts)
            for n in range(self.mixture.experts):
                shapes |= self._mlp(modules.experts.expert(n), self.mixture.inner)
            if modules.experts.shared_gate:
                shapes |= self._mlp(modules.experts.shared, self.mixture.shared_inner)
                shapes[modules.experts.shared_gate] = (self.hidden, 1)
        else:
            shapes |= self._mlp([*modules.gate_up, modules.down], self.inner)
        return {in_layer(layer, name): shape for name, shape in shapes.items()}

    def _mlp(self, modules: Sequence[str], inner: int) -> dict[str, tuple[int, int]]:
        gate, up, down = modules
        return {gate: (self.hidden, inner), up: (self.hidden, inner), down: (inner, self.hidden)}

    def fused(self) -> dict[str, dict[str, range]]:
        """The matrices that may stand for several projections, with the outputs of each of those."""
        modules, found = self.architecture.modules, dict[str, dict[str, range]]()
        for layer in range(self.layers):
            for name, parts in zip(modules.fused, (modules.qkv, modules.gate_up), strict=False):
                shapes, start = self.projections(layer), 0
                outputs = found[in_layer(layer, name)] = {}
                for part in (in_layer(layer, part) for part in parts):
                    outputs[part] = range(start, start + shapes[part][1])
                    start = outputs[part].stop
        return found

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Every projection and the head, as module name: (inputs, outputs)."""
        shapes = {name: shape for layer in range(self.layers) for name, shape in self.projections(layer).items()}
        return shapes | {HEAD: (self.hidden, self.vocabulary)}

    def adaptable(self) -> dict[str, tuple[int, int]]:
        """The matrices that adapters may change: all but experts and routers."""
        return {module: shape for module, shape in self.matrices().items() if not is_routed(module)}

    def norms(self) -> dict[str, int]:
        """Every RMSNorm, as module name: width."""
        modules = self.architecture.modules
        widths = dict.fromkeys((modules.attention_norm, modules.mlp_norm, *modules.post_norms), self.hidden)
        widths |= dict.fromkeys(modules.qk_norms, self.head_dim)
        layered = {in_layer(n, name): width for n in range(self.layers) for name, width in widths.items()}
        return layered | {FINAL_NORM: self.hidden}


def in_layer(layer: int, module: str) -> str:
    return f"model.layers.{layer}.{module}"


def is_routed(name: str) -> bool:
    """Whether a module or a tensor belongs to a router, or to an expert that one picks."""
    return _ROUTED.search(name) is not None


def text_only(name: str) -> str | None:
    """A tensor's name as a model for text alone has it, or None if it is for images."""
    # transformers has saved both `language_model.model.layers` and `model.language_model.layers`.
    return None if _VISION.match(name) else name.replace("language_model.", "")


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    return parse_config(read_json(path), path)


def parse_config(content: dict[str, Any], path: Path) -> ModelConfig:
    """`content` has the keys of a config.json, and errors name `path`."""
    if (architecture := native_architecture(content)) is None:
        raise ModelError(
            f"{path}: the architecture {brief(architecture_of(content))} is not supported by the native runtime, "
            f"which knows {', '.join(ARCHITECTURES)}. On CUDA, runtime='exllamav2' knows more."
        )
    content = language_model(content)
    check_causal(content, path)
    if "num_local_experts" in content:  # Mixtral's name, and since transformers 5 also Qwen3's
        content = content | {"num_experts": content["num_local_experts"]}
    content = with_defaults(content, architecture)
    file = validated(CommonKeys, content, path)
    rare = validated(RareKeys, {key: content[key] for key in architecture.defaults}, path)
    heads, kv_heads = file.num_attention_heads, file.num_key_value_heads or file.num_attention_heads
    head_dim = file.head_dim or file.hidden_size // heads
    key = _ACTIVATION_KEYS[architecture.activation]
    activation = content.get(key, architecture.activation)
    if ("silu" if activation == "swish" else activation) != architecture.activation:
        raise ModelError(f"{path}: {key}={brief(activation)}: should be {architecture.activation!r}")
    if heads % kv_heads:
        raise ModelError(f"{path}: {heads} attention heads cannot be shared evenly by {kv_heads} key-value heads")
    if head_dim % 2 or not 4 <= head_dim <= 256:
        raise ModelError(f"{path}: the head size is {head_dim}; it should be even and between 4 and 256")
    rope, rotary_dim, local_rope = _ropes(architecture, content, head_dim, path)
    if local_rope and not file.sliding_window:
        raise ModelError(f"{path}: sliding_window=None: {architecture.name} needs a window for its local layers")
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
        windows=read_windows(architecture, file, rare.sliding_window_pattern, path),
        rope=rope,
        rotary_dim=rotary_dim,
        local_rope=local_rope,
        attention_scale=(rare.query_pre_attn_scalar or head_dim) ** -0.5,
        attention_cap=rare.attn_logit_softcapping,
        logit_cap=rare.final_logit_softcapping,
        mixture=read_mixture(file, rare, path),
    )


def language_model(content: dict[str, Any]) -> dict[str, Any]:
    """The part of a multimodal config that describes its language model, and any other config whole."""
    inner = content.get("text_config")
    if not isinstance(inner, dict) or (architecture_of(content) in ARCHITECTURES and "hidden_size" in content):
        return content
    return inner | {key: content[key] for key in ("tie_word_embeddings",) if key in content}


def check_causal(content: dict[str, Any], path: Path) -> None:
    for key, causal in (("is_causal", True), ("use_bidirectional_attention", False)):
        if content.get(key) not in (None, causal):
            raise ModelError(f"{path}: {key}={brief(content[key])}: only a causal model can generate text")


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
    if rope.kind == "linear" and (stretched := validated(_ScaledLength, content, path).max_sequence_length):
        return rope.model_copy(update={"max_position_embeddings": max(rope.max_position_embeddings, stretched)})
    return rope


def _ropes(
    architecture: Architecture, content: dict[str, Any], head_dim: int, path: Path
) -> tuple[RopeConfig, int, RopeConfig | None]:
    """RoPE's settings, the channels that it turns, and other settings for the layers with a window."""
    local = None
    if "rope_local_base_freq" in architecture.defaults:
        by_kind = validated(_ByLayerType, content, path).rope_parameters
        own = {"rope_theta": content["rope_local_base_freq"], "rope_parameters": by_kind.get("sliding_attention")}
        local = read_rope(content | own | {"rope_scaling": None}, head_dim, path)
        if local.kind in ("dynamic", "longrope"):
            raise ModelError(f"{path}: {local.kind} RoPE is not supported on the layers with a window")
        content = content | {"rope_parameters": by_kind.get("full_attention")}

    key = "rope_scaling" if content.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := content.get(key) or {}, dict):
        raise ModelError(f"{path}: {key} should be an object, not {brief(given)}")
    kinds = {name: str(given[name]) for name in ("rope_type", "type") if given.get(name)}
    nested = given | {name: architecture.rope_aliases.get(kind, kind) for name, kind in kinds.items()}
    size = head_dim
    if "partial_rotary_factor" in architecture.defaults:
        share = validated(_PartialRotary, content | nested, path).partial_rotary_factor
        if (size := int(head_dim * share)) % 2 or size < 4:
            raise ModelError(f"{path}: partial_rotary_factor={share} turns {size} channels; it should be even, from 4")
        nested["partial_rotary_factor"] = 1  # of `size`
    return read_rope(content | {key: nested}, size, path), size, local
