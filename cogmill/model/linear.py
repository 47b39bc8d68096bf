"""Projections that read the same input, run as one product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.adapters.pack import Target
from cogmill.formats.architectures import Activation
from cogmill.formats.quantized import Matrix, Quantized
from cogmill.kernels.backend import Backend
from cogmill.kernels.layout import Aligned, Permutation, can_join, permuted
from cogmill.kernels.ops import LoraRows, LoraSite, Ops, PackedWeight, SiteKind
from cogmill.kernels.reference.common import total
from cogmill.kernels.tiles import TILE, Tiles


@dataclass(frozen=True)
class Projection:
    matrix: Matrix
    bias: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """(inputs, outputs)"""
        matrix = self.matrix.codes if isinstance(self.matrix, Quantized) else self.matrix.T
        return matrix.shape[0], matrix.shape[1]

    def or_zeros(self, bias: Tensor | None) -> Tensor:
        return torch.zeros(self.shape[1]) if bias is None else bias


class Site(NamedTuple):
    """A product that adapters may change."""

    number: int  # in each adapter's directory
    kind: SiteKind


class _Product(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None
    permutation: Permutation | None


class Linear:
    def __init__(
        self,
        backend: Backend,
        parts: Sequence[Projection],
        outputs: Permutation | None = None,
        site: Site | None = None,
    ) -> None:
        """With `outputs`, each part's columns are permuted so. Only with `site` do adapters apply."""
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
        self._site = site
        order = self.permutation and Permutation(self.permutation.gather.cpu(), self.permutation.scatter.cpu())
        inputs = parts[0].shape[0] if order is None else order.width
        self.targets = [
            Target(*site, n, (inputs, len(index)), order, index.int(), part.bias)
            for n, (part, index) in enumerate(zip(parts, columns, strict=True))
            if site is not None
        ]

    def __call__(self, ops: Ops, x: Tensor, lora: LoraRows | None) -> Tensor:
        """Planes [splits, rows, columns], in which part n begins at `starts[n]`."""
        if lora is None or self._site is None or self._site.kind not in lora.kinds:
            return self._base(ops, x)
        return ops.add_lora(partial(self._base, ops, x), x, LoraSite(self._site.number, self.starts), lora)

    def gated(self, ops: Ops, x: Tensor, lora: LoraRows | None, width: int, activation: Activation) -> Tensor:
        """activation(gate) * up, where those are the two parts."""
        if ops.multiply_and_gate is None or len(self._products) > 1 or (lora is not None and "gate_up" in lora.kinds):
            return ops.gate(self(ops, x, lora), width, x.dtype, activation)
        weight, bias, _ = self._products[0]
        return ops.multiply_and_gate(x, weight, bias, width, activation)

    def keep_dense(self, dequantize: Callable[[Tiles], Tensor], room: int) -> int:
        """Keep a 16-bit copy of each packed matrix that fits in `room` bytes, and return the room that is left."""
        for n, product in enumerate(self._products):
            if isinstance(tiles := product.weight, Tiles) and (size := 2 * tiles.columns * tiles.blocks * TILE) <= room:
                self._products[n] = product._replace(weight=replace(tiles, dense=dequantize(tiles)))
                room -= size
        return room

    def _base(self, ops: Ops, x: Tensor) -> Tensor:
        if len(self._products) == 1:
            weight, bias, _ = self._products[0]
            return ops.multiply(x, weight, bias)
        # This is rare: the parts were quantized differently.
        each = [ops.multiply(permuted(x, permutation), weight, bias) for weight, bias, permutation in self._products]
        return torch.cat([total(part) for part in each], 1)[None]


def _columns(count: int, permutation: Permutation | None, multiple: int) -> Tensor:
    """Which output each column holds. Padding repeats output 0, and nothing reads it."""
    index = torch.arange(count) if permutation is None else permutation.gather.cpu().long()
    return functional.pad(index, (0, -len(index) % multiple))


def _select(matrix: Matrix, index: Tensor) -> Matrix:
    count = matrix.codes.shape[1] if isinstance(matrix, Quantized) else len(matrix)
    if torch.equal(index, torch.arange(count)):
        return matrix
    return matrix.columns(index) if isinstance(matrix, Quantized) else matrix[index.to(matrix.device)]
