"""The part of a layer that mixes tokens. Each takes the normalized residual stream and its layer's state."""

from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from cogmill.kernels.delta_net import DeltaRule, DeltaState
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Heads, Scoring
from cogmill.model.layers.batch import Batch
from cogmill.model.layers.linear import Linear
from cogmill.model.state import State


@dataclass(frozen=True)
class SelfAttention:
    qkv: Linear
    heads: Heads
    scoring: Scoring
    out: Linear
    gate_column: int | None = None  # where the first product has gates on the result

    @property
    def permutation(self) -> Permutation | None:
        return self.qkv.permutation

    def __call__(self, batch: Batch, x: Tensor, cache: State) -> Tensor:
        assert isinstance(cache, KVCache)
        qkv = self.qkv(batch.ops, x, batch.lora)
        cos_sin, slots = batch.full if self.scoring.window is None else batch.windowed
        queries = batch.ops.rotate(qkv, self.heads, cos_sin, slots, cache, batch.query_scales)
        mixed = batch.attention(queries, cache, self.scoring, self.out.permutation)
        if self.gate_column is not None:
            mixed = batch.ops.weigh(mixed, qkv, self.gate_column, self.out.permutation, "sigmoid")
        return self.out(batch.ops, mixed, batch.lora)


@dataclass(frozen=True)
class DeltaNet:
    qkv_and_z: Linear
    b_and_a: Linear  # which takes its inputs in the same order
    rule: DeltaRule
    out: Linear

    @property
    def permutation(self) -> Permutation | None:
        return self.qkv_and_z.permutation

    def __call__(self, batch: Batch, x: Tensor, state: State) -> Tensor:
        assert isinstance(state, DeltaState)
        planes, gates = self.qkv_and_z(batch.ops, x, batch.lora), self.b_and_a(batch.ops, x, batch.lora)
        mixed = batch.ops.delta_net(planes, gates, self.rule, batch.delta_rows, state, self.out.permutation, x.dtype)
        return self.out(batch.ops, mixed, batch.lora)


Mixer: TypeAlias = SelfAttention | DeltaNet
