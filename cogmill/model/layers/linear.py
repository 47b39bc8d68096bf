"""Projections that read the same input, run as one product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.adapters.pack import Target
from cogmill.formats.config.architectures import Activation
from cogmill.formats.quantized import Matrix, dense, shape_of, with_outputs
from cogmill.kernels.backend import Backend
from cogmill.kernels.layout import (
    Permutation,
    Prepared,
    SideBySide,
    WeightLayout,
    can_join,
    permutation_of,
    permuted,
    share_inputs,
)
from cogmill.kernels.ops import LoraRows, LoraSite, Ops, PackedWeight, SiteKind
from cogmill.kernels.reference.common import total
from cogmill.kernels.tiles import Tiles


@dataclass(frozen=True)
class Projection:
    matrix: Matrix
    bias: Tensor | None = None
    order: Tensor | None = None  # the output that each column is to hold

    @property
    def shape(self) -> tuple[int, int]:
        """(inputs, outputs)"""
        return shape_of(self.matrix)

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
        inputs: Permutation | None = None,
    ) -> None:
        """With `outputs`, each part's columns are permuted so. Only with `site` do adapters apply.

        Plain matrices can take their inputs in any order, and with `inputs` they take them in that.
        """
        layout = backend.layout
        if inputs is not None:
            parts = [replace(part, matrix=inputs.place(dense(part.matrix))) for part in parts]
        columns = [_columns(part, outputs, layout.column_multiple) for part in parts]
        self.starts = (0, *accumulate(map(len, columns[:-1])))
        prepared = [
            layout.prepare(with_outputs(part.matrix, index)) for part, index in zip(parts, columns, strict=True)
        ]
        biases = [
            part.or_zeros(part.bias)[index].to(backend.device) for part, index in zip(parts, columns, strict=True)
        ]

        groups = [range(len(parts))] if share_inputs(prepared) else [[n] for n in range(len(parts))]
        self._products = [
            _Product(
                _packed(layout, [prepared[n] for n in group], [len(columns[n]) for n in group]),
                torch.cat([biases[n] for n in group]) if any(parts[n].bias is not None for n in group) else None,
                permutation_of(prepared[group[0]]),
            )
            for group in groups
        ]
        self.permutation = inputs or (self._products[0].permutation if len(groups) == 1 else None)  # of its input
        self._site = site
        order = self.permutation and Permutation(self.permutation.gather.cpu(), self.permutation.scatter.cpu())
        width = parts[0].shape[0] if order is None else order.width
        self._inputs = parts[0].shape[0]
        self.targets = [
            Target(*site, n, (width, len(index)), order, index.int(), part.bias)
            for n, (part, index) in enumerate(zip(parts, columns, strict=True))
            if site is not None
        ]

    @property
    def weight(self) -> PackedWeight:
        """The weight of a projection that runs as one product."""
        (product,) = self._products
        return product.weight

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

    def keep_dense(self, dequantize: Callable[[Tiles | SideBySide], Tensor], room: int) -> int:
        """Keep a 16-bit copy of each packed matrix that fits in `room` bytes, and return the room that is left."""
        for n, (weight, bias, permutation) in enumerate(self._products):
            inputs = self._inputs if permutation is None else permutation.width
            if isinstance(weight, Tiles | SideBySide) and (size := 2 * weight.columns * inputs) <= room:
                self._products[n] = _Product(replace(weight, dense=dequantize(weight)), bias, permutation)
                room -= size
        return room

    def _base(self, ops: Ops, x: Tensor) -> Tensor:
        if len(self._products) == 1:
            weight, bias, _ = self._products[0]
            return ops.multiply(x, weight, bias)
        # This is rare: the parts want their inputs in different orders.
        each = [ops.multiply(permuted(x, permutation), weight, bias) for weight, bias, permutation in self._products]
        return torch.cat([total(part) for part in each], 1)[None]


def _columns(part: Projection, permutation: Permutation | None, multiple: int) -> Tensor:
    """Which output each column holds. Padding repeats output 0, and nothing reads it."""
    index = torch.arange(part.shape[1]) if part.order is None else part.order
    if permutation is not None:
        index = index[permutation.gather.cpu()]
    return functional.pad(index, (0, -len(index) % multiple))


def _packed(layout: WeightLayout, parts: Sequence[Prepared], widths: Sequence[int]) -> PackedWeight:
    """One weight from parts that share their input. Each run of parts of one kind is packed as one."""
    if can_join(parts):
        return layout.pack(parts)
    firsts = [n for n in range(len(parts)) if n == 0 or not can_join(parts[n - 1 : n + 1])]
    runs, starts = list(pairwise([*firsts, len(parts)])), [0, *accumulate(widths)]
    return SideBySide(
        tuple(layout.pack(parts[first:stop]) for first, stop in runs),
        tuple(slice(starts[first], starts[stop]) for first, stop in runs),
    )
