"""Small random models of each family, with awkward sizes, as transformers writes and runs them."""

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
}
LLAMA_LIKE: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": ("Mistral", {"sliding_window": 3}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 32}),
}


def write(folder: Path, case: str, dtype: torch.dtype | None = None, **changes: Any) -> Any:
    """Returns the model in float32, with exactly the values that were saved."""
    family, settings = (CASES | LLAMA_LIKE)[case]
    kind = getattr(transformers, f"{family}ForCausalLM")
    return saved(kind(kind.config_class(**SMALL | settings | changes)), folder, dtype)


def saved(model: Any, folder: Path, dtype: torch.dtype | None = None) -> Any:
    gemma = model.config.model_type.startswith("gemma")  # its norms are stored less 1
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter)
        parameter.data = 0.2 * noise + (0 if gemma else 1) if "norm" in name else 0.1 * noise
    model.to(dtype or (torch.bfloat16 if gemma else torch.float16)).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(POCKET / "fp16" / name, folder)
    return load(folder)


def load(folder: Path) -> Any:
    options = {"dtype": torch.float32, "attn_implementation": "eager"}  # the only one with a soft cap
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()
