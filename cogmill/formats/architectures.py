"""The architectures that the native runtime knows. One that is made of known parts is one record here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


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


@dataclass(frozen=True)
class Architecture:
    name: str  # transformers' class, in lower case and without `ForCausalLM`
    modules: Modules = field(default_factory=Modules)
    activations: tuple[str, ...] = ("silu", "swish")  # the names that `hidden_act` may have
    # Which layers have `sliding_window`. With `optional`, it takes `use_sliding_window` and `max_window_layers`.
    window: Literal["never", "always", "optional"] = "never"
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own, for keys that config.json lacks


_LLAMA = {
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
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("llama", defaults=_LLAMA),
        Architecture("mistral", window="always", defaults=_MISTRAL),
        Architecture("qwen2", window="optional", defaults=_QWEN),
        Architecture(
            "qwen3",
            Modules(qk_norms=("self_attn.q_norm", "self_attn.k_norm")),
            window="optional",
            defaults=_QWEN | {"head_dim": 128},
        ),
    )
}


def architecture_of(content: dict[str, Any]) -> str:
    """The short name of an architecture that we know, or else the name that config.json gives.

    The class name is trusted over `model_type`, which custom models often leave as "llama".
    """
    classes = content.get("architectures")
    name = str(classes[0] if isinstance(classes, list) and classes else content.get("model_type", "unnamed"))
    short = name.lower().removesuffix("forcausallm")
    return short if short in ARCHITECTURES else name
