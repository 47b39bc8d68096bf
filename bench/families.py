"""Small random models of each family, with awkward sizes, as transformers writes and runs them."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.fixtures import POCKET

SMALL: dict[str, Any] = {
    "vocab_size": 640,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GEMMA: dict[str, Any] = {"head_dim": 40, "query_pre_attn_scalar": 23, "sliding_window": 3}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
GEMMA3 = _GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    },
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + n / 20 for n in range(9)],
    "long_factor": [1.0 + n for n in range(9)],
}
_QWEN_MOE = {"moe_intermediate_size": 72, "num_experts": 5, "use_sliding_window": True, "sliding_window": 3}
QWEN3_5: dict[str, Any] = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
_HYBRID_MOE = QWEN3_5 | {
    "moe_intermediate_size": 72,
    "shared_expert_intermediate_size": 40,
    "num_experts": 5,
    "num_experts_per_tok": 2,
}
GEMMA4: dict[str, Any] = {
    "head_dim": 24,
    "global_head_dim": 40,
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
_SMALL_GEMMA4 = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": SMALL["vocab_size"],
}
_GEMMA4_MOE = GEMMA4 | {
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 72,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
_GPT_OSS = {
    "head_dim": 16,
    "intermediate_size": 64,
    "sliding_window": 3,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "rope_parameters": _YARN | {"truncate": False},
}
MINISTRAL3: dict[str, Any] = {"head_dim": 24, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma2": ("Gemma2", _GEMMA | _CAPS),
    "gemma2, head size 256, no caps": ("Gemma2", _GEMMA | dict.fromkeys(_CAPS) | {"head_dim": 256, "vocab_size": 650}),
    "gemma3": ("Gemma3", GEMMA3),
    "phi3": ("Phi3", {"sliding_window": 3, "pad_token_id": 0}),
    "phi4-mini": (
        "Phi3",
        {
            "rope_parameters": LONGROPE,
            "original_max_position_embeddings": 4,
            "tie_word_embeddings": True,
            "pad_token_id": 0,
        },
    ),
    "mixtral": ("Mixtral", {"num_local_experts": 3, "sliding_window": 3}),
    "qwen2moe": ("Qwen2Moe", _QWEN_MOE | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 136}),
    "qwen3moe": ("Qwen3Moe", _QWEN_MOE | {"num_experts_per_tok": 3, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen35": ("Qwen3_5", QWEN3_5),
    "qwen35moe": ("Qwen3_5Moe", _HYBRID_MOE),
    "qwen3next": ("Qwen3Next", _HYBRID_MOE | {"mlp_only_layers": [0], "linear_conv_kernel_dim": 3}),
    "gemma4": ("Gemma4", _SMALL_GEMMA4),
    "gemma4, experts, head size 512": ("Gemma4", _GEMMA4_MOE),
    "gptoss": ("GptOss", _GPT_OSS),
    "ministral3": ("Ministral3", MINISTRAL3),
}
LLAMA_LIKE: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": ("Mistral", {"sliding_window": 3}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 32}),
}
# The mean and spread of weights that would otherwise hardly matter: a long memory, sinks, and values past the clamp.
_SPREADS = {"A_log": (-2, 1), "conv1d": (0, 0.5), "sinks": (1, 1), "gate_up_proj_bias": (0, 4)}


def write(folder: Path, case: str, dtype: torch.dtype | None = None, **changes: Any) -> Any:
    """Returns the model in float32, with exactly the values that were saved."""
    family, settings = (CASES | LLAMA_LIKE)[case]
    kind = getattr(transformers, f"{family}ForCausalLM")
    return saved(kind(kind.config_class(**SMALL | settings | changes)), folder, dtype)


def saved(model: Any, folder: Path, dtype: torch.dtype | None = None) -> Any:
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, tensor in [*model.named_parameters(), *scalars]:
        noise = torch.randn_like(tensor)
        if "norm" in name or name.endswith(("scale", "layer_scalar")):  # each begins at the value that changes nothing
            tensor.data = tensor.data + 0.2 * noise
            if name.endswith("k_norm.weight") and model.config.model_type.startswith("gemma4"):
                tensor.data /= len(tensor) ** 0.5  # Gemma 4 does not scale its scores, and leaves that to this norm
        else:
            mean, spread = _SPREADS.get(name.removesuffix(".weight").rpartition(".")[2], (0, 0.1))
            tensor.data = mean + spread * noise
    overflows = model.config.model_type.startswith(("gemma", "gpt_oss"))
    model.to(dtype or (torch.bfloat16 if overflows else torch.float16)).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(POCKET / "fp16" / name, folder)
    return load(folder)


def load(folder: Path) -> Any:
    options = {"dtype": torch.float32, "attn_implementation": "eager"}  # the only one with a soft cap
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, **options).eval()
