"""The parts of a transformer layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from cogmill.formats.config.architectures import Activation
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import LoraRows, Ops
from cogmill.model.layers.batch import Batch
from cogmill.model.layers.linear import Linear
from cogmill.model.layers.mixers import Mixer
from cogmill.model.state import State


@dataclass(frozen=True)
class Norm:
    """RMSNorm of the residual stream, which first takes in the update of the block before."""

    weight: Tensor | None  # with none, the stream is handed on as it is
    eps: float
    permutation: Permutation | None  # that of the matrix which reads the result
    dtype: torch.dtype
    update_weight: Tensor | None = None  # of the norm that the block before ends with, if it has one
    scale: float | None = None  # on the stream, once it has the update

    def __call__(self, batch: Batch, residual: Tensor, update: Tensor | None) -> Tensor:
        return self.apply(batch.ops, batch.lora, residual, update)

    def apply(self, ops: Ops, lora: LoraRows | None, residual: Tensor, update: Tensor | None) -> Tensor:
        return ops.add_norm(
            residual,
            update,
            self.weight,
            None if lora is None else lora.adapters,
            self.eps,
            self.permutation,
            self.dtype,
            self.update_weight,
            self.scale,
        )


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


# From the residual stream and the update of the block before, which it adds in place, to its own update
Block: TypeAlias = Callable[[Batch, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    body: Callable[[Batch, Tensor], Tensor]  # an MLP, or a mixture of them

    def __call__(self, batch: Batch, residual: Tensor, update: Tensor) -> Tensor:
        return self.body(batch, self.norm(batch, residual, update))


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    blocks: Sequence[Block]  # which take each token by itself

    def __call__(self, batch: Batch, residual: Tensor, update: Tensor | None, state: State) -> Tensor:
        update = self.mixer(batch, self.mixer_norm(batch, residual, update), state)
        for block in self.blocks:
            update = block(batch, residual, update)
        return update
