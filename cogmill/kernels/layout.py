"""Quantized matrices with their groups lined up for a kernel, and the input order that results."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.formats.blocks import BlockQuantized
from cogmill.formats.quantized import Matrix, Outline, Quantized


@dataclass(frozen=True)
class Permutation:
    """Where a matrix wants its K inputs, among K' >= K. The padding repeats an input, and has zero weights."""

    gather: Tensor  # int32 [K']: the input at each place
    scatter: Tensor  # int32 [K]: the place of each input

    @property
    def width(self) -> int:
        return self.gather.shape[0]

    def apply(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.gather)

    def place(self, weight: Tensor) -> Tensor:
        """A plain [..., K] matrix rearranged to take the same input."""
        placed = weight.new_zeros(*weight.shape[:-1], self.width)
        placed[..., self.scatter.to(weight.device)] = weight
        return placed


def permuted(x: Tensor, permutation: Permutation | None) -> Tensor:
    return x if permutation is None else permutation.apply(x)


@dataclass(frozen=True)
class Aligned:
    """A `Quantized` matrix in which every `unit` consecutive inputs share a scale and a zero point."""

    codes: Tensor  # uint8 [K', N]
    unit: int
    scales: Tensor  # float16 [K' / unit, N]
    zeros: Tensor  # uint8 [K' / unit, N]
    bits: Tensor  # int64 [K' / unit], on the CPU
    permutation: Permutation | None  # None for natural order with no padding
    multiples: Tensor | None  # EXL2: uint8 [K' / unit, N]
    steps: Tensor | None  # EXL2: float16 [K' / unit]
    fp8: bool
    symmetric: bool

    @property
    def kind(self) -> Hashable:
        """What matrices have in common if one kernel reads them. EXL2 tiles each have widths of their own."""
        widths = tuple(self.bits.tolist()) if self.steps is None else None
        return len(self.codes), self.unit, widths, self.fp8, self.symmetric


@dataclass(frozen=True)
class AlignedBlocks:
    """A `BlockQuantized` matrix with as many inputs as a kernel takes. Any padding is groups with a scale of 0."""

    matrix: BlockQuantized
    permutation: Permutation | None  # None where there is no padding

    @property
    def kind(self) -> Hashable:
        return self.matrix.codes.shape[1], self.matrix.kind


Prepared: TypeAlias = Aligned | AlignedBlocks | Tensor


@dataclass(frozen=True)
class SideBySide:
    """Packed weights of different kinds that take the same input, and fill the columns of one product.

    GGUF files often give v more bits than q and k.
    """

    parts: tuple[Any, ...]
    spans: tuple[slice, ...]  # the columns of each part
    dense: Tensor | None = None  # as in `Tiles`

    @property
    def columns(self) -> int:
        return int(self.spans[-1].stop)


class WeightLayout(Protocol):
    """How a backend holds matrices."""

    @property
    def column_multiple(self) -> int:
        """`prepare` takes matrices with a multiple of this many outputs."""

    def prepare(self, matrix: Matrix) -> Prepared: ...

    def pack(self, parts: Sequence[Prepared]) -> object:
        """The weight that `multiply` takes, from parts that `can_join`."""

    def stack(self, weights: Sequence[Any]) -> object:
        """One weight with the outputs of several of one kind. Sliced by outputs, it gives each of them back."""

    def size(self, matrix: Outline) -> int:
        """The bytes that `pack` will take for it."""


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _padded_groups(sizes: Tensor, multiple: int, *, stepped: bool) -> tuple[Tensor, int]:
    """Each group's rows once it is whole units and K a multiple of `multiple`, and the unit that wastes least."""

    def with_unit(unit: int) -> tuple[Tensor, int]:
        whole = -(-sizes // unit) * unit
        whole[-1] += -int(whole.sum()) % multiple
        return whole, unit

    return min(map(with_unit, (32,) if stepped else (128, 64, 32)), key=lambda choice: int(choice[0].sum()))


def aligned_shape(matrix: Outline, multiple: int) -> tuple[int, int]:
    """K' and the unit that `align` gives, if the groups have the sizes that quantizers use."""
    size = 32 if matrix.stepped else 1 << (-(-matrix.inputs // matrix.groups) - 1).bit_length()
    sizes, unit = _padded_groups(torch.bincount(torch.arange(matrix.inputs) // size), multiple, stepped=matrix.stepped)
    return int(sizes.sum()), unit


def align(matrix: Quantized, multiple: int) -> Aligned:
    """Pad each group to whole units, and K to a multiple of `multiple`. Usual shapes need no padding at all."""
    sizes, unit = _padded_groups(matrix.sizes, multiple, stepped=matrix.steps is not None)
    group, device = torch.repeat_interleave(sizes), matrix.codes.device
    within = torch.arange(len(group)) - (sizes.cumsum(0) - sizes)[group]
    real = within < matrix.sizes[group]
    row = torch.where(real, (matrix.sizes.cumsum(0) - matrix.sizes)[group] + within, 0)

    codes, gather, permutation = matrix.codes, matrix.order[row], None
    if not real.all():
        codes = codes[row.to(device)]
        codes[(~real).to(device)] = matrix.zeros[group[~real].to(device)]
    if not torch.equal(gather, torch.arange(len(matrix.order))):
        scatter = real.nonzero()[:, 0][torch.argsort(matrix.order)]
        permutation = Permutation(gather.to(device, torch.int32), scatter.to(device, torch.int32))
    units = group[::unit].to(device)
    return Aligned(
        codes=codes,
        unit=unit,
        scales=matrix.scales[units],
        zeros=matrix.zeros[units],
        bits=matrix.bits[group[::unit]],
        permutation=permutation,
        multiples=None if matrix.multiples is None else matrix.multiples[units],
        steps=None if matrix.steps is None else matrix.steps[units],
        fp8=matrix.fp8,
        symmetric=matrix.symmetric,
    )


def align_blocks(matrix: BlockQuantized, multiple: int) -> AlignedBlocks:
    """Pad K to a multiple of `multiple`. A matrix with super-blocks never needs that."""
    inputs, device = matrix.codes.shape[1], matrix.codes.device
    if not (spare := -inputs % multiple):
        return AlignedBlocks(matrix, None)
    groups = (0, spare // matrix.kind.group)
    whole = replace(
        matrix,
        codes=functional.pad(matrix.codes, (0, spare)),
        scales=functional.pad(matrix.scales, groups),
        offsets=None if matrix.offsets is None else functional.pad(matrix.offsets, groups),
    )
    places = torch.arange(inputs, dtype=torch.int32, device=device)
    return AlignedBlocks(whole, Permutation(functional.pad(places, (0, spare)), places))


def permutation_of(part: Prepared) -> Permutation | None:
    return None if isinstance(part, Tensor) else part.permutation


def share_inputs(parts: Sequence[Prepared]) -> bool:
    """Whether matrices that read the same input all want it in the same order."""
    first, *others = map(permutation_of, parts)
    return all(_same_order(first, other) for other in others)


def can_join(parts: Sequence[Prepared]) -> bool:
    """Whether matrices that read the same input can be packed as one."""
    kinds = {None if isinstance(part, Tensor) else part.kind for part in parts}
    return len(kinds) == 1 and share_inputs(parts)


def _same_order(a: Permutation | None, b: Permutation | None) -> bool:
    if a is None or b is None:
        return a is b
    return torch.equal(a.gather, b.gather) and torch.equal(a.scatter, b.scatter)
