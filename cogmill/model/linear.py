"""Projections that read the same input, run as one product, with every adapter's update to them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.formats.quantized import Matrix, Quantized
from cogmill.kernels.backend import Backend
from cogmill.kernels.layout import Aligned, Permutation, can_join, permuted
from cogmill.kernels.ops import LoraRows, Ops, PackedWeight
from cogmill.kernels.reference.common import total
from cogmill.model.adapters import lora_stack
from cogmill.model.projection import Projection


class _Product(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None
    permutation: Permutation | None


class Linear:
    def __init__(self, backend: Backend, parts: Sequence[Projection], outputs: Permutation | None = None) -> None:
        """With `outputs`, each part's columns are permuted so, once and for all."""
        layout = backend.layout
        columns = [_columns(part.shape[1], outputs, layout.column_multiple) for part in parts]
        self.starts = (0, *accumulate(map(len, columns[:-1])))
        prepared = [layout.prepare(_select(part.matrix, index)) for part, index in zip(parts, columns, strict=True)]
        biases = [
            part.or_zeros(part.bias)[index].to(backend.device) for part, index in zip(parts, columns, strict=True)
        ]

        groups = [range(len(parts))] if can_join(prepared) else [[n] for n in range(len(parts))]
        self._products = [
            _Product(
                layout.pack([prepared[n] for n in group]),
                torch.cat([biases[n] for n in group]) if any(parts[n].bias is not None for n in group) else None,
                first.permutation if isinstance(first := prepared[group[0]], Aligned) else None,
            )
            for group in groups
        ]
        self.permutation = self._products[0].permutation if len(groups) == 1 else None  # of its input
        self._lora = lora_stack(backend, parts, columns, self.starts, self.permutation)

    def __call__(self, ops: Ops, x: Tensor, lora: LoraRows | None) -> Tensor:
        """Planes [splits, rows, columns], in which part n begins at `starts[n]`."""
        if len(self._products) == 1:
            weight, bias, _ = self._products[0]
            planes = ops.multiply(x, weight, bias)
        else:  # rare: the parts were quantized differently
            each = [
                ops.multiply(permuted(x, permutation), weight, bias) for weight, bias, permutation in self._products
            ]
            planes = torch.cat([total(part) for part in each], 1)[None]
        if lora is not None and self._lora is not None:
            ops.add_lora(planes, x, self._lora, lora)
        return planes


def _columns(count: int, permutation: Permutation | None, multiple: int) -> Tensor:
    """Which output each column holds. Padding repeats output 0, and nothing reads it."""
    index = torch.arange(count) if permutation is None else permutation.gather.cpu().long()
    return functional.pad(index, (0, -len(index) % multiple))


def _select(matrix: Matrix, index: Tensor) -> Matrix:
    count = matrix.codes.shape[1] if isinstance(matrix, Quantized) else len(matrix)
    if torch.equal(index, torch.arange(count)):
        return matrix
    return matrix.columns(index) if isinstance(matrix, Quantized) else matrix[index.to(matrix.device)]
