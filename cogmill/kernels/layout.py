"""Quantized matrices with their groups lined up for a kernel, and the input order that results."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cogmill.formats.quantized import Quantized


@dataclass(frozen=True)
class Order:
    """Where a matrix wants its K inputs, among K' >= K slots. A spare slot repeats an input and has zero weights."""

    gather: Tensor  # int32 [K']: the input in each slot
    scatter: Tensor  # int32 [K]: the slot of each input

    def apply(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.gather)

    def place(self, weight: Tensor) -> Tensor:
        """A plain [..., K] matrix rearranged to take the same input."""
        placed = weight.new_zeros(*weight.shape[:-1], len(self.gather))
        placed[..., self.scatter.to(weight.device)] = weight
        return placed


def ordered(x: Tensor, order: Order | None) -> Tensor:
    return x if order is None else order.apply(x)


@dataclass(frozen=True)
class Aligned:
    """A `Quantized` matrix in which every `unit` consecutive slots share a scale and a zero point."""

    codes: Tensor  # uint8 [K', N]
    unit: int
    scales: Tensor  # float16 [K' / unit, N]
    zeros: Tensor  # uint8 [K' / unit, N]
    bits: Tensor  # int64 [K' / unit], on the CPU
    order: Order | None  # None for natural order with no spare slot
    multiples: Tensor | None  # EXL2: uint8 [K' / unit, N]
    steps: Tensor | None  # EXL2: float16 [K' / unit]


def align(matrix: Quantized, multiple: int) -> Aligned:
    """Pad each group to whole units, and K to a multiple of `multiple`. Usual shapes need no padding at all."""

    def padded_sizes(unit: int) -> Tensor:
        sizes = -(-matrix.sizes // unit) * unit
        sizes[-1] += -int(sizes.sum()) % multiple
        return sizes

    unit = 32 if matrix.steps is not None else min((128, 64, 32), key=lambda unit: int(padded_sizes(unit).sum()))
    sizes, device = padded_sizes(unit), matrix.codes.device
    group = torch.repeat_interleave(sizes)
    within = torch.arange(len(group)) - (sizes.cumsum(0) - sizes)[group]
    real = within < matrix.sizes[group]
    row = torch.where(real, (matrix.sizes.cumsum(0) - matrix.sizes)[group] + within, 0)

    codes, gather, order = matrix.codes, matrix.order[row], None
    if not real.all():
        codes = codes[row.to(device)]
        codes[(~real).to(device)] = matrix.zeros[group[~real].to(device)]
    if not torch.equal(gather, torch.arange(len(matrix.order))):
        scatter = real.nonzero()[:, 0][torch.argsort(matrix.order)]
        order = Order(gather.to(device, torch.int32), scatter.to(device, torch.int32))
    units = group[::unit].to(device)
    return Aligned(
        codes=codes,
        unit=unit,
        scales=matrix.scales[units],
        zeros=matrix.zeros[units],
        bits=matrix.bits[group[::unit]],
        order=order,
        multiples=None if matrix.multiples is None else matrix.multiples[units],
        steps=None if matrix.steps is None else matrix.steps[units],
    )


def can_join(parts: Sequence[Aligned | Tensor]) -> bool:
    """Whether matrices that read the same input can be multiplied as one."""
    return all(_alike(parts[0], part) for part in parts[1:])


def _alike(a: Aligned | Tensor, b: Aligned | Tensor) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor)
    if a.order is None or b.order is None:
        same_order = a.order is b.order
    else:
        same_order = torch.equal(a.order.gather, b.order.gather) and torch.equal(a.order.scatter, b.order.scatter)
    same_widths = a.steps is not None or torch.equal(a.bits, b.bits)  # EXL2 tiles each have widths of their own
    return same_order and a.unit == b.unit and (a.steps is None) == (b.steps is None) and same_widths
