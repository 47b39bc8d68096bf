"""The parts of a transformer layer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cogmill.formats.architectures import Activation
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Attention, Heads, LoraRows, Ops, Scoring
from cogmill.model.linear import Linear


@dataclass(frozen=True)
class Batch:
    """One step's rows, each a token of some sequence, and the operations for their kind of step."""

    ops: Ops
    attention: Attention
    tokens: Tensor
    cos_sin: Tensor
    slots: Tensor  # where each row's keys and values go in the cache
    lora: LoraRows | None  # None when no row has an adapter
    local_cos_sin: Tensor | None = None  # for the layers with a window, if they have frequencies of their own


@dataclass(frozen=True)
class Norm:
    """RMSNorm of the residual stream, which first takes in the update of the block before."""

    weight: Tensor
    eps: float
    permutation: Permutation | None  # that of the matrix which reads the result
    dtype: torch.dtype
    update_weight: Tensor | None = None  # of the norm that the block before ends with, if it has one

    def __call__(self, batch: Batch, residual: Tensor, update: Tensor | None) -> Tensor:
        adapters = None if batch.lora is None else batch.lora.adapters
        return batch.ops.add_norm(
            residual, update, self.weight, adapters, self.eps, self.permutation, self.dtype, self.update_weight
        )


@dataclass(frozen=True)
class SelfAttention:
    qkv: Linear
    heads: Heads
    scoring: Scoring
    out: Linear

    def __call__(self, batch: Batch, x: Tensor, cache: KVCache) -> Tensor:
        qkv = self.qkv(batch.ops, x, batch.lora)
        cos_sin = batch.cos_sin if batch.local_cos_sin is None or not self.scoring.window else batch.local_cos_sin
        queries = batch.ops.rotate(qkv, self.heads, cos_sin, batch.slots, cache)
        return self.out(batch.ops, batch.attention(queries, cache, self.scoring, self.out.permutation), batch.lora)


@dataclass(frozen=True)
class MLP:
    gate_up: Linear  # its columns are permuted as `down` wants its inputs
    width: int
    down: Linear
    activation: Activation

    @property
    def permutation(self) -> Permutation | None:
        return self.gate_up.permutation

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        gated = self.gate_up.gated(batch.ops, x, batch.lora, self.width, self.activation)
        return self.down(batch.ops, gated, batch.lora)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Callable[[Batch, Tensor], Tensor]  # an MLP, or a mixture of them
