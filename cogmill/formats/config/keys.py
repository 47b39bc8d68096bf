"""The keys of config.json that shape a model, and which layers they give experts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from cogmill.errors import ModelError

Size = Annotated[int, Field(gt=0, le=2**24, strict=True)]
Factor = Annotated[float, Field(ge=1e-3, le=1e6, strict=True)]


class CommonKeys(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[Size, Field(le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: float = Field(default=1e-6, gt=0, le=1, strict=True)
    tie_word_embeddings: bool = False
    sliding_window: int | None = Field(default=None, ge=0, le=2**24, strict=True)  # Qwen2-MoE writes 0 for none
    use_sliding_window: bool = False
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention", "linear_attention"]] | None = None


class LayerKeys(BaseModel):
    """What may differ from layer to layer."""

    model_config = ConfigDict(extra="forbid")

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class RareKeys(BaseModel):
    """Keys that are read only for an architecture with a default for them. The values here serve the others."""

    model_config = ConfigDict(allow_inf_nan=False)

    query_pre_attn_scalar: Factor | None = None
    attn_logit_softcapping: Factor | None = None
    final_logit_softcapping: Factor | None = None
    sliding_window_pattern: Size = 2
    num_experts: int = Field(default=0, ge=0, le=1024, strict=True)
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None
    shared_expert_intermediate_size: Size | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []
    enable_moe_block: bool = True
    top_k_experts: Size | None = None
    swiglu_limit: Factor | None = None
    swiglu_alpha: Factor = 1
    full_attention_interval: Size = 1
    linear_conv_kernel_dim: int = Field(default=4, ge=2, le=16, strict=True)
    linear_key_head_dim: int = Field(default=128, ge=4, le=256, strict=True)
    linear_value_head_dim: int = Field(default=128, ge=4, le=256, strict=True)
    linear_num_key_heads: Size = 1
    linear_num_value_heads: Size = 1
    global_head_dim: Size | None = None
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, LayerKeys] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: int = Field(default=0, ge=0, strict=True)
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: int = Field(default=0, ge=0, le=2**16, strict=True)
    vocab_size_per_layer_input: Size | None = None


class Clamp(NamedTuple):
    """gpt-oss's activation: with g = min(gate, limit) and u = up within ±limit, (u + 1) g sigmoid(slope g)."""

    limit: float
    slope: float


@dataclass(frozen=True)
class MixtureConfig:
    layers: frozenset[int]  # those that have experts in place of an MLP
    experts: int
    top_k: int
    inner: int  # each expert's width
    normalize: bool  # whether the weights of a token's experts add up to 1
    shared_inner: int
    clamp: Clamp | None = None


def read_mixture(file: CommonKeys, rare: RareKeys, path: Path) -> MixtureConfig | None:
    step = rare.decoder_sparse_step
    layers = frozenset(range(step - 1, file.num_hidden_layers, step)) - set(rare.mlp_only_layers)
    if not (rare.enable_moe_block and rare.num_experts and layers):
        return None
    if (top_k := rare.top_k_experts or rare.num_experts_per_tok) > rare.num_experts:
        raise ModelError(f"{path}: num_experts_per_tok={top_k} is more than the {rare.num_experts} experts")
    inner, shared_inner = rare.moe_intermediate_size or file.intermediate_size, rare.shared_expert_intermediate_size
    clamp = None if rare.swiglu_limit is None else Clamp(rare.swiglu_limit, rare.swiglu_alpha)
    return MixtureConfig(layers, rare.num_experts, top_k, inner, rare.norm_topk_prob, shared_inner or 0, clamp)
