"""A GGUF file's settings, as the config.json that transformers would need for the same model."""

from typing import Any

from cogmill.errors import ModelError, brief
from cogmill.formats.gguf.families import family_of
from cogmill.formats.gguf.header import GgufHeader
from cogmill.formats.gguf.storage import read_rows
from cogmill.formats.tensors import FLOATS

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# These repeat what the tensors say, or concern images, embeddings or other kinds of norm.
_WITHOUT_EFFECT = (
    *("vocab_size", "attention.causal", "attention.layer_norm_epsilon", "rope.scaling.finetuned", "pooling_type"),
    *("rope.dimension_sections", "n_deepstack_layers", "tensor_data_layout"),
)
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_LONGEST_ROPE = 1024


class _Settings:
    """The architecture's own settings. It notes which were read, since any other might change the model."""

    def __init__(self, header: GgufHeader) -> None:
        self.header, self._prefix, self._read = header, f"{header.architecture}.", set(_WITHOUT_EFFECT)
        self.layers = self.size("block_count") - self.size("nextn_predict_layers", 0)  # less the heads for drafts
        if self.layers < 1:
            raise self.fault("nextn_predict_layers", "leaves no layers")

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self.header.metadata.get(self._prefix + key, default)

    def size(self, key: str, default: int | None = None) -> int:
        if type(value := self.get(key, default)) is not int or value < (0 if default == 0 else 1):
            raise self.fault(key, "should be a whole number above 0")
        return value

    def by_layer(self, key: str, default: Any = None) -> list[Any]:
        values = value if isinstance(value := self.get(key, default), list) else [value] * self.layers
        if len(values) < self.layers or not all(isinstance(one, int) for one in values):
            raise self.fault(key, f"should be a whole number, or one for each of {self.layers} layers")
        return values[: self.layers]

    def require(self, key: str, value: Any) -> None:
        if self.get(key, value) != value:
            raise self.fault(key, f"is not supported by the native runtime, which takes {brief(value)}")

    def refuse_unread(self) -> None:
        for key, value in (self.header.list_starts | self.header.metadata).items():
            is_unread = key.startswith(self._prefix) and key.removeprefix(self._prefix) not in self._read
            if value and (is_unread or key.startswith("prism.hadamard.")):  # which call for rotations
                raise ModelError(f"{self.header.path}: the setting {brief(key)} is not supported by the native runtime")

    def fault(self, key: str, what: str) -> ModelError:
        return ModelError(f"{self.header.path}: {self._prefix}{key}={brief(self.get(key))} {what}")


def transformers_config(header: GgufHeader, *, headers_only: bool = False) -> dict[str, Any]:
    """Some of RoPE's settings are tensors. With `headers_only` these are not read, and count as ones."""
    family, settings = family_of(header), _Settings(header)
    if (embedding := header.tensors.get("token_embd.weight")) is None or len(embedding.shape) != 2:
        raise ModelError(f"{header.path}: the matrix token_embd.weight is missing")
    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", max(1, hidden // heads))
    settings.require("attention.value_length", head_dim)
    content = {
        "model_type": family.model_type,
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": settings.get("feed_forward_length") or settings.get("expert_feed_forward_length"),
        "num_hidden_layers": settings.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": settings.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon", "missing"),
        "max_position_embeddings": settings.size("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "sliding_window": None,
        "rope_parameters": _rope(settings, head_dim, headers_only),
        **_experts(settings),
    }
    if own_keys := _OWN_KEYS.get(family.model_type):
        content |= own_keys(settings, content)
    settings.refuse_unread()
    return content


def _rope(settings: _Settings, head_dim: int, headers_only: bool) -> dict[str, Any]:
    def factors(name: str) -> list[float] | None:
        if (tensor := settings.header.tensors.get(name)) is None:
            return None
        if tensor.type not in FLOATS or len(tensor.shape) != 1 or not 0 < tensor.shape[0] <= _LONGEST_ROPE:
            raise ModelError(f"{tensor.file}: {name} should hold a float for each pair of a head's channels")
        return [1.0] * tensor.shape[0] if headers_only else read_rows(tensor).tolist()

    divisors, short, long = map(factors, ROPE_TENSORS)
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear")
    original = settings.get("rope.scaling.original_context_length") or None
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 10000.0), "divisors": divisors}
    if (turned := settings.size("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = (turned + 0.5) / head_dim  # the product is rounded down
    if short or long or kind == "longrope":
        return rope | {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "attention_factor": settings.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    settings.require("rope.scaling.attn_factor", 1)
    if kind == "none" or (not factor and kind == "linear"):
        return rope
    if kind != "yarn":
        return rope | {"rope_type": kind, "factor": factor}
    settings.require("rope.scaling.yarn_ext_factor", 1)
    return rope | {
        "rope_type": "yarn",
        "factor": factor or 1.0,
        "original_max_position_embeddings": original,
        "attention_factor": settings.get("rope.scaling.yarn_attn_factor"),
        "beta_fast": settings.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": settings.get("rope.scaling.yarn_beta_slow"),
        # The converter did not always write this one, and gpt-oss is the model that has it off.
        "truncate": settings.get("rope.scaling.yarn_truncate", settings.header.architecture != "gpt-oss"),
        "mscale": 1,
        "mscale_all_dim": settings.get("rope.scaling.yarn_log_multiplier"),
    }


def _experts(settings: _Settings) -> dict[str, Any]:
    count = settings.size("expert_count", 0)
    return {
        "num_experts": count,
        "num_experts_per_tok": settings.size("expert_used_count", None if count else 0) or None,
        "moe_intermediate_size": settings.get("expert_feed_forward_length") or None,
        "shared_expert_intermediate_size": settings.get("expert_shared_feed_forward_length") or None,
        "norm_topk_prob": settings.header.architecture != "qwen2moe",  # the file does not say
        "mlp_only_layers": [
            n for n in range(settings.layers) if f"blk.{n}.ffn_gate_inp.weight" not in settings.header.tensors
        ],
    }


# Each of these gives the keys that one architecture has beyond the common `content`, or in place of those.


def _llama(settings: _Settings, content: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": "mixtral"} if content["num_experts"] else {}


def _ministral3(settings: _Settings, content: dict[str, Any]) -> dict[str, Any]:
    growth = settings.get("attention.temperature_scale")
    return {"rope_parameters": content["rope_parameters"] | {"llama_4_scaling_beta": growth}}


def _qwen2_moe(settings: _Settings, content: dict[str, Any]) -> dict[str, Any]:
    """The first files lack both widths, which llama.cpp then takes from the MLP's."""
    inner, used = settings.size("feed_forward_length"), content["num_experts_per_tok"] or 1
    return {
        "moe_intermediate_size": content["moe_intermediate_size"] or inner // used,
        "shared_expert_intermediate_size": content["shared_expert_intermediate_size"] or inner,
    }


def _qwen3_5(settings: _Settings, content: dict[str, Any]) -> dict[str, Any]:
    period, value_heads = settings.size("full_attention_interval", 4), settings.size("ssm.time_step_rank")
    recurrent = settings.by_layer("attention.recurrent_layers", [(n + 1) % period for n in range(settings.layers)])
    return {
        "layer_types": ["linear_attention" if one else "full_attention" for one in recurrent],
        "partial_rotary_factor": 1.0,  # unless RoPE's own settings have one
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_value_head_dim": settings.size("ssm.inner_size") // value_heads,
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
    }


def _phi3(settings: _Settings, content: dict[str, Any]) -> dict[str, Any]:
    return {
        "sliding_window": settings.get("attention.sliding_window") or None,
        "original_max_position_embeddings": settings.get("rope.scaling.original_context_length") or None,
    }


def _windows(settings: _Settings, period: int, window: int) -> dict[str, Any]:
    """The pattern is a list of the layers that have a window, or the period of those that have none."""
    key = "attention.sliding_window_pattern"
    if isinstance(settings.get(key), list):
        sliding = settings.by_layer(key)
    else:
        sliding = [(n + 1) % settings.size(key, period) for n in range(settings.layers)]
    return {
        "sliding_window": settings.get("attention.sliding_window") or window,
        "layer_types": ["sliding_attention" if one else "full_attention" for one in sliding],
    }


def _gpt_oss(settings: _Settings, content: dict[str, Any]) -> dict[str, Any]:
    settings.require("rope.freq_base_swa", content["rope_parameters"]["rope_theta"])
    return _windows(settings, 2, 128) | {
        "intermediate_size": content["moe_intermediate_size"] or content["intermediate_size"]
    }


def _gemma(settings: _Settings, content: dict[str, Any]) -> dict[str, Any]:
    """The file lacks the scale of the scores. Only the 27B models have one that does not follow from the head size."""
    is_27b = settings.layers == _GEMMA_27B_LAYERS.get(settings.header.architecture)
    scalar = content["hidden_size"] // content["num_attention_heads"] if is_27b else content["head_dim"]
    return {"query_pre_attn_scalar": scalar}


def _gemma2(settings: _Settings, content: dict[str, Any]) -> dict[str, Any]:
    settings.require("rope.freq_base_swa", content["rope_parameters"]["rope_theta"])
    return {
        **_gemma(settings, content),
        **_windows(settings, 2, 4096),
        "attn_logit_softcapping": settings.get("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": settings.get("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(settings: _Settings, content: dict[str, Any]) -> dict[str, Any]:
    local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 10000.0)}
    return {
        **_gemma(settings, content),
        **_windows(settings, 6 if settings.get("attention.sliding_window") else 1, content["max_position_embeddings"]),
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
        "rope_parameters": {"full_attention": content["rope_parameters"], "sliding_attention": local},
    }


def _gemma4(settings: _Settings, content: dict[str, Any]) -> dict[str, Any]:
    """The common keys describe its global layers, and some of them are lists with a value for each layer."""
    own, local_dim = _gemma3(settings, content), settings.size("attention.key_length_swa")
    settings.require("attention.value_length_swa", local_dim)
    settings.require("rope.dimension_count_swa", local_dim)
    widths, kv_heads = settings.by_layer("feed_forward_length"), settings.by_layer("attention.head_count_kv")
    sizes = [content["head_dim"] if kind == "full_attention" else local_dim for kind in own["layer_types"]]
    first_global = next((n for n, kind in enumerate(own["layer_types"]) if kind == "full_attention"), 0)
    return own | {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": local_dim,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {n: {"head_dim": sizes[n], "num_key_value_heads": kv_heads[n]} for n in range(len(sizes))},
        "attention_k_eq_v": not any(
            f"blk.{first_global}.{name}.weight" in settings.header.tensors for name in ("attn_v", "attn_qkv")
        ),
        "num_kv_shared_layers": settings.size("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": settings.size("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": content["vocab_size"],
        "enable_moe_block": content["num_experts"] > 0,
        "top_k_experts": content["num_experts_per_tok"],
    }


_OWN_KEYS = {
    "llama": _llama,
    "ministral3": _ministral3,
    "qwen2_moe": _qwen2_moe,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "qwen3_next": _qwen3_5,
    "phi3": _phi3,
    "gpt_oss": _gpt_oss,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
