"""A matrix as it was read, with what each adapter does to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cogmill.formats.peft import Pair
from cogmill.formats.quantized import Matrix, Quantized


@dataclass(frozen=True)
class Change:
    """What one adapter does to one projection."""

    pair: Pair | None = None
    bias: Tensor | None = None  # replaces the base's


@dataclass(frozen=True)
class Projection:
    matrix: Matrix
    bias: Tensor | None = None
    changes: Sequence[Change] = ()  # one for each adapter

    @property
    def shape(self) -> tuple[int, int]:
        """(inputs, outputs)"""
        matrix = self.matrix.codes if isinstance(self.matrix, Quantized) else self.matrix.T
        return matrix.shape[0], matrix.shape[1]

    def or_zeros(self, bias: Tensor | None) -> Tensor:
        return torch.zeros(self.shape[1]) if bias is None else bias
