"""The keys of config.json that shape a model, and which layers they give windows or experts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from cogmill.errors import ModelError
from cogmill.formats.architectures import Architecture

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
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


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


@dataclass(frozen=True)
class MixtureConfig:
    layers: frozenset[int]  # those that have experts in place of an MLP
    experts: int
    top_k: int
    inner: int  # each expert's width
    normalize: bool  # whether the weights of a token's experts add up to 1
    shared_inner: int


def read_windows(architecture: Architecture, file: CommonKeys, period: int, path: Path) -> tuple[int | None, ...]:
    layers = range(file.num_hidden_layers)
    if architecture.window == "never" or (architecture.needs_window_switch and not file.use_sliding_window):
        return (None,) * len(layers)
    if file.sliding_window == 0:
        raise ModelError(f"{path}: sliding_window=0: should be above 0, or null")
    if file.layer_types is None:
        sliding = {
            "always": layers,
            "late": layers[max(0, file.max_window_layers) :],
            "early and even": layers[: max(0, file.max_window_layers) : 2],
            "periodic": [n for n in layers if (n + 1) % period],
        }[architecture.window]
        return tuple(file.sliding_window if n in sliding else None for n in layers)
    if len(file.layer_types) != len(layers):
        raise ModelError(f"{path}: layer_types has {len(file.layer_types)} entries for {len(layers)} layers")
    return tuple(file.sliding_window if kind == "sliding_attention" else None for kind in file.layer_types)


def read_mixture(file: CommonKeys, rare: RareKeys, path: Path) -> MixtureConfig | None:
    step = rare.decoder_sparse_step
    layers = frozenset(range(step - 1, file.num_hidden_layers, step)) - set(rare.mlp_only_layers)
    if not (rare.num_experts and layers):
        return None
    if (top_k := rare.num_experts_per_tok) > rare.num_experts:
        raise ModelError(f"{path}: num_experts_per_tok={top_k} is more than the {rare.num_experts} experts")
    inner, shared_inner = rare.moe_intermediate_size or file.intermediate_size, rare.shared_expert_intermediate_size
    return MixtureConfig(layers, rare.num_experts, top_k, inner, rare.norm_topk_prob, shared_inner or 0)
