"""Gemma 4's small models give a token a further embedding for each layer, which is gated in after the MLP."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cogmill.kernels.layout import permuted
from cogmill.kernels.reference.common import narrow, total
from cogmill.model.layers.batch import Batch
from cogmill.model.layers.layer import Norm
from cogmill.model.layers.linear import Linear
from cogmill.model.layers.vocabulary import Table


@dataclass(frozen=True)
class LayerEmbeddings:
    """Each is the sum of a row of a table and a projection of the token's first embedding."""

    table: Table
    projection: Linear
    norm_weight: Tensor  # [width]
    eps: float
    dtype: torch.dtype

    def __call__(self, batch: Batch, residual: Tensor) -> Tensor:
        """[layers, rows, width]."""
        (rows, hidden), width = residual.shape, len(self.norm_weight)
        looked_up = self.table(batch.ops, batch.tokens).view(rows, -1, width) * width**0.5
        x = permuted(narrow(residual, self.dtype), self.projection.permutation)
        projected = total(self.projection(batch.ops, x, batch.lora))[:, : looked_up[0].numel()] * hidden**-0.5
        normalized = torch.rms_norm(projected.view_as(looked_up), (width,), None, self.eps) * self.norm_weight
        return narrow((normalized + looked_up) * 0.5**0.5, self.dtype).transpose(0, 1).contiguous()


@dataclass(frozen=True)
class GatedEmbedding:
    layer: int
    norm: Norm  # which has no weight: the gate reads the residual stream as it is
    gate: Linear
    out: Linear

    def __call__(self, batch: Batch, residual: Tensor, update: Tensor) -> Tensor:
        assert batch.layer_embeddings is not None
        gates = self.gate(batch.ops, self.norm(batch, residual, update), batch.lora)
        own = permuted(batch.layer_embeddings[self.layer], self.out.permutation)
        return self.out(
            batch.ops, batch.ops.weigh(own, gates, 0, self.out.permutation, "gelu_pytorch_tanh"), batch.lora
        )
