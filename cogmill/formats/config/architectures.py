"""The architectures that the native runtime knows. An architecture made of known parts is one record here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from cogmill.formats.config import defaults

Activation: TypeAlias = Literal["silu", "gelu_pytorch_tanh"]


class BesideModules(NamedTuple):
    """What experts need to run beside the MLP, and not in its place. All but the last two are RMSNorms."""

    input_norm: str = "pre_feedforward_layernorm_2"
    output_norm: str = "post_feedforward_layernorm_2"
    mlp_output_norm: str = "post_feedforward_layernorm_1"
    router_scale: str = "router.scale"  # the weight of the router's own norm, times the root of its width
    expert_scales: str = "router.per_expert_scale"


@dataclass(frozen=True)
class ExpertModules:
    """The modules of a mixture of experts. An MLP is its gate, up and down projections."""

    router: str = "mlp.gate"
    mlp: tuple[str, ...] = tuple(f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down"))
    shared: tuple[str, ...] = ()  # an MLP that every token takes
    shared_gate: str | None = None  # one output, whose sigmoid weighs that MLP
    beside: BesideModules | None = None
    interleaved: bool = False  # where all experts are one tensor, its inputs come first, and gate and up alternate

    def expert(self, n: int) -> list[str]:
        return [name.format(n) for name in self.mlp]


class DeltaNetModules(NamedTuple):
    qkv_and_z: tuple[str, str] = ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z")
    b_and_a: tuple[str, str] = ("linear_attn.in_proj_b", "linear_attn.in_proj_a")
    out: str = "linear_attn.out_proj"
    convolution: str = "linear_attn.conv1d.weight"
    log_rate: str = "linear_attn.A_log"
    shift: str = "linear_attn.dt_bias"
    norm_weight: str = "linear_attn.norm.weight"
    fused: tuple[str, ...] = ()  # a matrix that may hold q, k, v and z, and one that may hold b and a


@dataclass(frozen=True)
class Modules:
    """The names of a layer's modules in a checkpoint, after `model.layers.N.`. The defaults are Llama's."""

    attention_norm: str = "input_layernorm"
    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, ...] = ()  # an RMSNorm on each query head, and one on each key head
    out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, str] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    post_norms: tuple[str, ...] = ()  # an RMSNorm on the attention's output, and one on the MLP's
    fused: tuple[str, ...] = ()  # a matrix that may hold q, k and v, and one that may hold gate and up
    experts: ExpertModules | None = None
    delta_net: DeltaNetModules | None = None
    sinks: str | None = None  # a further score for each head
    layer_scale: str | None = None  # what the residual stream is multiplied by at the layer's end
    other_names: tuple[tuple[str, str], ...] = ()  # a word that some tools write in a module's name, and ours for it


@dataclass(frozen=True)
class Architecture:
    name: str  # transformers' class, in lower case and without `ForCausalLM`
    modules: Modules = field(default_factory=Modules)
    activation: Activation = "silu"
    # Which layers have `sliding_window`, unless `layer_types` says: all; those from `max_window_layers` on; the even
    # ones before it; or all but the last of every `sliding_window_pattern`.
    window: Literal["never", "always", "late", "early and even", "periodic"] = "never"
    needs_window_switch: bool = False  # and only with `use_sliding_window`
    ends_global: bool = False  # the last layer has no window, whatever the config says
    attention_scale: float | None = None  # where it does not follow from the size of a head
    gates_attention: bool = False  # each head of the query projection is followed by a gate on that head's result
    normalizes_values: bool = False
    scales_queries: bool = False  # by their position, as `llama_4_scaling_beta` says
    norm_offset: float = 0  # added to the weights of every norm
    scales_embedding: bool = False  # by the square root of its width
    overflows_float16: bool = False
    rope_aliases: Mapping[str, str] = field(default_factory=dict)  # its own names for kinds of RoPE
    defaults: Mapping[str, Any] = field(default_factory=dict)


_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_MIXTRAL_EXPERTS = ExpertModules(
    "block_sparse_moe.gate", tuple(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2"))
)
# transformers 5 renames these in memory, and quantizers that work there save some or all of the new names.
_MIXTRAL_NAMES = (("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"))
_WITH_SHARED_EXPERT = ExpertModules(
    shared=tuple(f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")),
    shared_gate="mlp.shared_expert_gate",
)
_GEMMA_2 = Architecture(
    "gemma2",
    Modules(
        mlp_norm="pre_feedforward_layernorm", post_norms=("post_attention_layernorm", "post_feedforward_layernorm")
    ),
    activation="gelu_pytorch_tanh",
    window="periodic",
    norm_offset=1,
    scales_embedding=True,
    overflows_float16=True,
    defaults=defaults.GEMMA2,
)
_GEMMA_4 = replace(
    _GEMMA_2,
    name="gemma4",
    modules=replace(
        _GEMMA_2.modules,
        qk_norms=_QK_NORMS,
        layer_scale="layer_scalar",
        experts=ExpertModules(
            "router.proj", tuple(f"experts.{{}}.{name}_proj" for name in ("gate", "up", "down")), beside=BesideModules()
        ),
    ),
    ends_global=True,
    attention_scale=1,
    normalizes_values=True,
    norm_offset=0,
    defaults=defaults.GEMMA4,
)
_QWEN_3_5 = Architecture(
    "qwen35",
    Modules(qk_norms=_QK_NORMS, experts=_WITH_SHARED_EXPERT, delta_net=DeltaNetModules()),
    gates_attention=True,
    norm_offset=1,
    defaults=defaults.QWEN3_5,
)
_FUSED_DELTA_NET = DeltaNetModules(fused=("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"))

ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("llama", defaults=defaults.LLAMA),
        Architecture("mistral", window="always", defaults=defaults.MISTRAL),
        Architecture("ministral", window="always", defaults=defaults.MISTRAL),
        Architecture("ministral3", window="always", scales_queries=True, defaults=defaults.MINISTRAL3),
        Architecture(
            "mixtral",
            Modules(experts=_MIXTRAL_EXPERTS, other_names=_MIXTRAL_NAMES),
            window="always",
            defaults=defaults.MIXTRAL,
        ),
        Architecture("qwen2", window="late", needs_window_switch=True, defaults=defaults.QWEN),
        Architecture(
            "qwen2moe",
            Modules(experts=_WITH_SHARED_EXPERT),
            window="early and even",
            needs_window_switch=True,
            defaults=defaults.QWEN2_MOE,
        ),
        Architecture(
            "qwen3",
            Modules(qk_norms=_QK_NORMS),
            window="late",
            needs_window_switch=True,
            defaults=defaults.QWEN | {"head_dim": 128},
        ),
        Architecture(
            "qwen3moe",
            Modules(qk_norms=_QK_NORMS, experts=ExpertModules()),
            window="always",
            needs_window_switch=True,
            defaults=defaults.QWEN3_MOE,
        ),
        _QWEN_3_5,
        replace(_QWEN_3_5, name="qwen35moe", defaults=defaults.QWEN3_5_MOE),
        replace(
            _QWEN_3_5,
            name="qwen3next",
            modules=replace(_QWEN_3_5.modules, delta_net=_FUSED_DELTA_NET),
            defaults=defaults.QWEN3_NEXT,
        ),
        # For text, the three axes of these models' RoPE have one position, which makes it plain RoPE.
        Architecture(
            "qwen25vl",
            window="late",
            needs_window_switch=True,
            rope_aliases={"mrope": "default"},
            defaults=defaults.QWEN2_VL,
        ),
        Architecture("qwen3vl", Modules(qk_norms=_QK_NORMS), defaults=defaults.QWEN3_VL),
        Architecture(
            "qwen3vlmoe", Modules(qk_norms=_QK_NORMS, experts=ExpertModules()), defaults=defaults.QWEN3_VL_MOE
        ),
        Architecture(
            "gptoss",
            Modules(experts=ExpertModules("mlp.router", interleaved=True), sinks="self_attn.sinks"),
            window="periodic",
            overflows_float16=True,
            defaults=defaults.GPT_OSS,
        ),
        _GEMMA_4,
        replace(_GEMMA_4, name="gemma4unified", defaults=defaults.GEMMA4_UNIFIED),
        _GEMMA_2,
        replace(
            _GEMMA_2, name="gemma3", modules=replace(_GEMMA_2.modules, qk_norms=_QK_NORMS), defaults=defaults.GEMMA3
        ),
        Architecture(
            "phi3",
            Modules(fused=("self_attn.qkv_proj", "mlp.gate_up_proj")),
            window="always",
            rope_aliases={"su": "longrope", "yarn": "longrope"},
            defaults=defaults.PHI3,
        ),
    )
}
# Parts that the native runtime lacks, and words in the names of the classes that have them.
_LACKING = {
    "multi-head latent attention": ("deepseek", "glm4moelite", "kimi", "mistral4"),
    "Mamba layers": ("mamba", "nemotronh", "bamba", "jamba", "falconh1", "granitemoehybrid"),
    "Llama 4's chunked attention": ("llama4",),
}


def architecture_of(content: dict[str, Any]) -> str:
    """The short name of an architecture that we know, or else the name that config.json gives.

    The class name is trusted over `model_type`, which custom models often leave as "llama".
    """
    classes = content.get("architectures")
    name = str(classes[0] if isinstance(classes, list) and classes else content.get("model_type", "unnamed"))
    return _short(name) if _short(name) in ARCHITECTURES else name


def native_architecture(content: dict[str, Any]) -> Architecture | None:
    """The architecture of the model, or of the language model in a multimodal one."""
    name, inner = architecture_of(content), content.get("text_config")
    if name == "Mistral3ForConditionalGeneration":  # which may hold any of several language models
        name = str(inner.get("model_type", "mistral")) if isinstance(inner, dict) else "mistral"
    return ARCHITECTURES.get(_short(name.removesuffix("ForConditionalGeneration")))


def lacking_part(content: dict[str, Any]) -> str | None:
    """What an architecture that we do not know has and the native runtime lacks, where its name tells."""
    inner = content.get("text_config")
    names = _short(f"{architecture_of(content)} {inner.get('model_type') if isinstance(inner, dict) else ''}")
    return next((part for part, words in _LACKING.items() if any(word in names for word in words)), None)


def _short(name: str) -> str:
    return name.lower().removesuffix("forcausallm").removesuffix("_text").replace("_", "")
