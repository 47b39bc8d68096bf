"""How weights lie in a CPU's memory. `weights.h` reads them.

A matrix is cut into tiles of 64 outputs, so one thread reads one contiguous stretch, and a vector holds the same input
of neighbouring outputs.

Integer codes are int32 [tiles, words, 64]. A line of 32 inputs has as many words as its codes have bits: a plane of
their low bits, and then a plane of the high bits if there are any. A word of a plane of p bits holds 32 / p inputs, and
its input i lies at bit 8 (i % 4) + p (i // 4). So one shift and one mask give four consecutive inputs as four bytes,
which is what the instructions for integer dot products take. Each stretch of 128 inputs has a width of its own.

FP8 is uint8 [tiles, K', 64], and plain weights are float16 or bfloat16 [tiles, K, 64].
"""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from cogmill.formats.blocks import BlockKind, BlockQuantized
from cogmill.formats.quantized import Matrix, Outline, dense
from cogmill.kernels.cpu import library
from cogmill.kernels.layout import Aligned, AlignedBlocks, Prepared, align, align_blocks, aligned_shape, padded
from cogmill.kernels.reference.common import narrow

TILE = 64
LINE = 32  # inputs whose codes fill whole words
DEPTH = 128  # inputs in a stretch
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_HUGE_PAGE = 2**21
_WEIGHTS_AT_ONCE = 2**20  # so that packing stays in the cache


class Form(IntEnum):
    """What `codes` holds."""

    FLOAT16 = 0
    BFLOAT16 = 1
    FP8 = 2
    FLOAT_TABLE = 3  # codes of 4 bits that index `table`
    INTEGERS = 4
    BYTE_TABLE = 5  # codes of 4 bits that index a `table` of integers, which are held plus `table_centre`


class Scaling(IntEnum):
    """What `scales` and `offsets` hold. Each is [tiles, groups, 64], and a weight is `value * scale - offset`."""

    UNSCALED = 0
    CENTRED = 1  # float16 scales; integers are counted from the middle of their range
    ZERO_POINTS = 2  # as CENTRED, with an offset that is an int8 times the scale
    OFFSETS = 3  # float16 scales and offsets
    MULTIPLES = 4  # int8 multiples of the first step; integers are counted from the middle too
    BYTE_PAIRS = 5  # int8 multiples of the first step and of the second
    NIBBLE_PAIRS = 6  # the same two as the low and the high half of each byte of `scales`


@dataclass(frozen=True)
class Packed:
    form: Form
    inputs: int
    codes: Tensor
    scaling: Scaling = Scaling.UNSCALED
    scales: Tensor | None = None
    offsets: Tensor | None = None
    steps: Tensor | None = None  # float16 [tiles, K / 256, 2, 64]
    starts: Tensor | None = None  # int32 [stretches + 1]: the words before each stretch of integer codes
    table: Tensor | None = None  # float32 or uint8 [16]
    table_centre: int = 0

    @property
    def columns(self) -> int:
        return self.codes.shape[0] * TILE

    def tiled(self) -> dict[str, Tensor]:
        """The tensors whose first axis is the tiles, by name."""
        each = {"codes": self.codes, "scales": self.scales, "offsets": self.offsets, "steps": self.steps}
        return {name: tensor for name, tensor in each.items() if tensor is not None}

    def __getitem__(self, outputs: slice) -> "Packed":
        """The matrix of some whole tiles, which shares this one's memory."""
        own = slice(outputs.start // TILE, outputs.stop // TILE)
        changes: dict[str, Any] = {name: tensor[own] for name, tensor in self.tiled().items()}
        return replace(self, **changes)


class PackedLayout:
    """With no compiler, the weights are plain float32 matrices instead."""

    column_multiple = TILE

    def prepare(self, matrix: Matrix) -> Prepared:
        if isinstance(matrix, Tensor) or library.library() is None:
            return dense(matrix)
        if isinstance(matrix, BlockQuantized):
            return align_blocks(matrix, LINE)
        aligned = align(replace(matrix, multiples=None, steps=None), LINE)
        return aligned if matrix.steps is None else _one_width_a_stretch(aligned)

    def pack(self, parts: Sequence[Prepared]) -> Packed | Tensor:
        if not (plain := [part for part in parts if isinstance(part, Tensor)]):
            return _joined([_pack_quantized(part) for part in parts if not isinstance(part, Tensor)])
        weight = plain[0] if len(plain) == 1 else torch.cat(plain)
        if library.library() is None:
            return weight.float()
        if weight.dtype == torch.bfloat16:
            return _joined([Packed(Form.BFLOAT16, weight.shape[1], _by_tile(weight))])
        return _joined([Packed(Form.FLOAT16, weight.shape[1], _by_tile(narrow(weight, torch.float16)))])

    def stack(self, weights: Sequence[Packed | Tensor]) -> Packed | Tensor:
        if packed := [weight for weight in weights if isinstance(weight, Packed)]:
            return _joined(packed)
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])

    def size(self, matrix: Outline) -> int:
        columns = padded(matrix.outputs, TILE)
        if library.library() is None or not matrix.groups:
            return matrix.inputs * columns * (4 if library.library() is None else 2)
        if matrix.blocks is not None:
            return int(padded(matrix.inputs, LINE) * columns * matrix.blocks.bits_per_weight / 8)
        inputs, unit = aligned_shape(matrix, LINE)
        if matrix.stepped:  # EXL2, whose groups are often larger than its smallest unit
            unit = 1 << (matrix.inputs // matrix.groups).bit_length() - 1
        in_unit = 2 if matrix.fp8 or matrix.symmetric or matrix.stepped else 3
        return int(inputs * matrix.bits / 8 + inputs // unit * in_unit) * columns


def _one_width_a_stretch(matrix: Aligned) -> Aligned:
    """Where an EXL2 matrix changes width within a stretch, the narrower codes move to the middle of the wider range."""
    bits = torch.cat([own.max().expand_as(own) for own in matrix.bits.split(DEPTH // matrix.unit)])
    moves = (2 ** (bits - 1) - 2 ** (matrix.bits - 1)).to(torch.uint8).repeat_interleave(matrix.unit)
    return replace(matrix, codes=matrix.codes + moves[:, None], bits=bits, symmetric=True)


def _joined(parts: Sequence[Packed]) -> Packed:
    changes: dict[str, Any] = {name: _in_a_row([part.tiled()[name] for part in parts]) for name in parts[0].tiled()}
    return replace(parts[0], **changes)


def _in_a_row(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, into huge pages where they fit. They are read 7% faster, and leave no holes in the heap."""
    if (size := sum(part.nbytes for part in parts)) < _HUGE_PAGE:
        return parts[0] if len(parts) == 1 else torch.cat(list(parts))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel that has none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.cat(list(parts), out=torch.frombuffer(memory, dtype=parts[0].dtype).view(-1, *parts[0].shape[1:]))


def _by_tile(values: Tensor) -> Tensor:
    """Lay [outputs, ...] out as [tiles, ..., 64]."""
    tiles: Tensor = values.unflatten(0, (-1, TILE))
    return tiles.movedim(1, -1).contiguous()


def _pack_quantized(part: Aligned | AlignedBlocks) -> Packed:
    if isinstance(part, AlignedBlocks):
        return _pack_blocks(part.matrix)
    inputs, scales = len(part.codes), _by_tile(part.scales.T)
    if part.fp8:
        return Packed(Form.FP8, inputs, _by_tile(part.codes.T), Scaling.CENTRED, scales)
    codes, starts = _pack_codes(part.codes.T, part.bits.repeat_interleave(part.unit // LINE).tolist())
    if part.symmetric:
        return Packed(Form.INTEGERS, inputs, codes, Scaling.CENTRED, scales, starts=starts)
    above_middle = part.zeros.short() - 2 ** (part.bits[:, None] - 1)
    offsets = _by_tile(above_middle.T.to(torch.int8))
    return Packed(Form.INTEGERS, inputs, codes, Scaling.ZERO_POINTS, scales, offsets, starts=starts)


def _pack_blocks(matrix: BlockQuantized) -> Packed:
    kind, scales, offsets = matrix.kind, matrix.scales, matrix.offsets
    if kind.scale_bits == 4 and offsets is not None:
        scales, offsets = scales | offsets << 4, None
    inputs = matrix.codes.shape[1]
    codes, starts = _pack_codes(matrix.codes, [kind.bits] * (inputs // LINE))
    packed = Packed(
        form=Form.INTEGERS,
        inputs=inputs,
        codes=codes,
        scaling=_scaling(kind),
        scales=_by_tile(scales),
        offsets=None if offsets is None else _by_tile(offsets),
        steps=None if matrix.steps is None else _by_tile(matrix.steps),
        starts=starts,
    )
    if not kind.table:
        return packed
    table = torch.tensor(kind.table, dtype=torch.float32)
    centre = -int(table.min())
    if torch.equal((as_bytes := (table + centre).to(torch.uint8)).float(), table + centre):
        return replace(packed, form=Form.BYTE_TABLE, table=as_bytes, table_centre=centre)
    return replace(packed, form=Form.FLOAT_TABLE, table=table)


def _scaling(kind: BlockKind) -> Scaling:
    if kind.offsets:
        return {16: Scaling.OFFSETS, 8: Scaling.BYTE_PAIRS, 4: Scaling.NIBBLE_PAIRS}[kind.scale_bits]
    return {16: Scaling.CENTRED, 8: Scaling.MULTIPLES}[kind.scale_bits]


def _pack_codes(codes: Tensor, widths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The words of uint8 [outputs, inputs], whose lines have the given widths, and where each stretch starts."""
    before, line = [0, *accumulate(widths)], 0
    words = codes.new_empty(len(codes) // TILE, before[-1], TILE, dtype=torch.int32)
    for bits, run in groupby(widths):
        stop = line + len(list(run))
        own = words[:, before[line] : before[stop]].view(len(words), -1, bits, TILE)
        _fill_planes(own, codes[:, line * LINE : stop * LINE])
        line = stop
    return words, torch.tensor([*before[: -1 : DEPTH // LINE], before[-1]], dtype=torch.int32)


def _fill_planes(words: Tensor, codes: Tensor) -> None:
    """`words` is [tiles, lines, bits, 64]."""
    bits, inputs = words.shape[2], codes.shape[1]
    tiles = max(1, _WEIGHTS_AT_ONCE // (TILE * inputs))
    for source, target in zip(codes.split(tiles * TILE), words.split(tiles), strict=True):
        fours, skip = source.contiguous().view(torch.int32), 0  # four inputs each, as bytes
        for width in PLANES[bits]:
            fields = fours if width == bits else (fours >> skip) & (0x01010101 * (2**width - 1))
            fields = fields.view(len(target), TILE, inputs // LINE, width, 8 // width)
            plane = fields[..., 0]
            for n in range(1, 8 // width):
                plane = plane | fields[..., n] << n * width
            target[:, :, skip : skip + width] = plane.movedim(1, -1)
            skip += width
