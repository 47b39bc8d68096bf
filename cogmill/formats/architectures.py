"""The architectures that the native runtime knows. An architecture made of known parts is one record here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

Activation: TypeAlias = Literal["silu", "gelu_pytorch_tanh"]


@dataclass(frozen=True)
class ExpertModules:
    """The modules of a mixture of experts. An MLP is its gate, up and down projections."""

    router: str = "mlp.gate"
    mlp: tuple[str, ...] = tuple(f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down"))
    shared: tuple[str, ...] = ()  # an MLP that every token takes
    shared_gate: str | None = None  # one output, whose sigmoid weighs that MLP

    def expert(self, n: int) -> list[str]:
        return [name.format(n) for name in self.mlp]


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
    norm_offset: float = 0  # added to the weights of every norm
    scales_embedding: bool = False  # by the square root of its width
    overflows_float16: bool = False
    rope_aliases: Mapping[str, str] = field(default_factory=dict)  # its own names for kinds of RoPE
    # transformers' own, for keys that config.json lacks. A key that few architectures have is read only if it is here.
    defaults: Mapping[str, Any] = field(default_factory=dict)


_LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_MIXTRAL = _MISTRAL | {
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN_MOE = _QWEN | {
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": False,
}
_QWEN2_MOE = _QWEN_MOE | {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}
_QWEN3_MOE = _QWEN_MOE | {
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
_GEMMA: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2 = _GEMMA | {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "final_logit_softcapping": None,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_PHI3 = _LLAMA | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 1.0,
}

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
    defaults=_GEMMA2,
)

ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("llama", defaults=_LLAMA),
        Architecture("mistral", window="always", defaults=_MISTRAL),
        Architecture(
            "mixtral",
            Modules(experts=_MIXTRAL_EXPERTS, other_names=_MIXTRAL_NAMES),
            window="always",
            defaults=_MIXTRAL,
        ),
        Architecture("qwen2", window="late", needs_window_switch=True, defaults=_QWEN),
        Architecture(
            "qwen2moe",
            Modules(experts=_WITH_SHARED_EXPERT),
            window="early and even",
            needs_window_switch=True,
            defaults=_QWEN2_MOE,
        ),
        Architecture(
            "qwen3",
            Modules(qk_norms=_QK_NORMS),
            window="late",
            needs_window_switch=True,
            defaults=_QWEN | {"head_dim": 128},
        ),
        Architecture(
            "qwen3moe",
            Modules(qk_norms=_QK_NORMS, experts=ExpertModules()),
            window="always",
            needs_window_switch=True,
            defaults=_QWEN3_MOE,
        ),
        _GEMMA_2,
        replace(_GEMMA_2, name="gemma3", modules=replace(_GEMMA_2.modules, qk_norms=_QK_NORMS), defaults=_GEMMA3),
        Architecture(
            "phi3",
            Modules(fused=("self_attn.qkv_proj", "mlp.gate_up_proj")),
            window="always",
            rope_aliases={"su": "longrope", "yarn": "longrope"},
            defaults=_PHI3,
        ),
    )
}
_MULTIMODAL = {"Gemma3ForConditionalGeneration": "gemma3"}  # and the architecture of their language models


def architecture_of(content: dict[str, Any]) -> str:
    """The short name of an architecture that we know, or else the name that config.json gives.

    The class name is trusted over `model_type`, which custom models often leave as "llama".
    """
    classes = content.get("architectures")
    name = str(classes[0] if isinstance(classes, list) and classes else content.get("model_type", "unnamed"))
    short = name.lower().removesuffix("forcausallm").removesuffix("_text").replace("_", "")
    return short if short in ARCHITECTURES else name


def native_architecture(content: dict[str, Any]) -> Architecture | None:
    """The architecture of the model, or of the language model in a multimodal one."""
    name = architecture_of(content)
    return ARCHITECTURES.get(_MULTIMODAL.get(name, name))
