"""Projections that read the same input, run as one product, with every adapter's update to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.formats.peft import Pair
from cogmill.formats.quantized import Matrix, Quantized, dense
from cogmill.kernels.backend import Backend
from cogmill.kernels.common import total
from cogmill.kernels.layout import Aligned, Order, can_join, ordered
from cogmill.kernels.lora import LoraRows, LoraStack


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


class Linear:
    def __init__(self, backend: Backend, parts: Sequence[Projection], outputs: Order | None = None) -> None:
        """With `outputs`, each part's columns are put in that order, once and for all."""
        self._backend = backend
        columns = [_columns(part.shape[1], outputs, backend.column_multiple) for part in parts]
        self.starts = (0, *accumulate(map(len, columns[:-1])))
        prepared = [backend.prepare(_select(part.matrix, index)) for part, index in zip(parts, columns, strict=True)]
        biases = [
            _or_zeros(part.bias, part)[index].to(backend.device) for part, index in zip(parts, columns, strict=True)
        ]

        groups = [range(len(parts))] if can_join(prepared) else [[n] for n in range(len(parts))]
        self._products = [
            (
                backend.pack([prepared[n] for n in group]),
                torch.cat([biases[n] for n in group]) if any(parts[n].bias is not None for n in group) else None,
                _order_of(prepared[group[0]]),
            )
            for group in groups
        ]
        self.order = self._products[0][2] if len(groups) == 1 else None  # the order in which it takes its input
        self._lora = _stack(backend, parts, columns, self.starts, self.order)

    def __call__(self, x: Tensor, lora: LoraRows | None, *, prompt: bool, split: bool = True) -> Tensor:
        """Planes [splits, rows, columns], in which part n begins at `starts[n]`."""
        multiply = self._backend.multiply
        if len(self._products) == 1:
            weight, bias, _ = self._products[0]
            planes = multiply(x, weight, bias, prompt=prompt, split=split)
        else:  # rare: the parts were quantized differently
            each = [
                multiply(ordered(x, order), w, bias, prompt=prompt, split=split) for w, bias, order in self._products
            ]
            planes = torch.cat([total(part) for part in each], 1)[None]
        if lora is not None and self._lora is not None:
            self._backend.add_lora(planes, x, self._lora, lora, prompt=prompt)
        return planes


def dora_factor(weight: Tensor, pair: Pair) -> Tensor:
    """float32 [N], on the CPU: what DoRA multiplies each output by. 1 for plain LoRA."""
    if pair.magnitude is None:
        return torch.ones(len(pair.b))
    updated = torch.addmm(weight.float(), pair.b.to(weight.device), pair.a.to(weight.device))
    return pair.magnitude.div(updated.norm(dim=1).cpu())


def _columns(count: int, order: Order | None, multiple: int) -> Tensor:
    """Which output each column holds. Padding repeats output 0, and nothing reads it."""
    index = torch.arange(count) if order is None else order.gather.cpu().long()
    return functional.pad(index, (0, -len(index) % multiple))


def _select(matrix: Matrix, index: Tensor) -> Matrix:
    count = matrix.codes.shape[1] if isinstance(matrix, Quantized) else len(matrix)
    if torch.equal(index, torch.arange(count)):
        return matrix
    return matrix.columns(index) if isinstance(matrix, Quantized) else matrix[index.to(matrix.device)]


def _order_of(prepared: Aligned | Tensor) -> Order | None:
    return prepared.order if isinstance(prepared, Aligned) else None


def _or_zeros(bias: Tensor | None, part: Projection) -> Tensor:
    return torch.zeros(part.shape[1]) if bias is None else bias


def _stack(
    backend: Backend, parts: Sequence[Projection], columns: list[Tensor], starts: tuple[int, ...], order: Order | None
) -> LoraStack | None:
    """All adapters in the product's own layout: `a` takes its input order, and `b` its column order."""
    by_adapter = list(zip(*(part.changes for part in parts), strict=True))
    if not any(change.pair or change.bias is not None for changes in by_adapter for change in changes):
        return None
    ranks = [max(len(change.pair.a) if change.pair else 0 for change in changes) for changes in by_adapter]
    rank = next((size for size in (16, 32) if max(ranks) <= size), -(-max(ranks) // 64) * 64)
    count, width = len(by_adapter), sum(map(len, columns))
    a = torch.zeros(count, len(parts), rank, parts[0].shape[0], dtype=backend.dtype, device=backend.device)
    b = a.new_zeros(count, width, rank)
    gains, biases = torch.zeros(count, width), torch.zeros(count, width)

    for entry, changes in enumerate(by_adapter):
        for n, (part, change, index, start) in enumerate(zip(parts, changes, columns, starts, strict=True)):
            own, pair, base_bias = slice(start, start + len(index)), change.pair, _or_zeros(part.bias, part)
            factor, bias = torch.ones(part.shape[1]), base_bias if change.bias is None else change.bias
            if pair is not None:
                factor = factor if pair.magnitude is None else dora_factor(dense(part.matrix), pair)
                a[entry, n, : len(pair.a)] = pair.a
                b[entry, own, : len(pair.a)] = (pair.b * factor[:, None])[index]
                bias = bias + factor * _or_zeros(pair.bias, part)
            gains[entry, own] = (factor - 1)[index]
            biases[entry, own] = (bias - factor * base_bias)[
                index
            ]  # the base's bias is in the planes, and so is scaled

    return LoraStack(
        a=(a if order is None else order.place(a)).flatten(1, 2),
        b=b,
        ranks=torch.tensor(ranks, dtype=torch.int32, device=backend.device),
        starts=starts,
        gains=gains.to(backend.device) if gains.any() else None,
        biases=biases.to(backend.device) if biases.any() else None,
    )
