"""How weights lie in a CPU's memory. `weights.h` reads them.

A matrix is cut into tiles of 64 outputs, so one thread reads one contiguous stretch, and a vector holds the same input
of neighbouring outputs.

Integer codes are int32 [tiles, K' / 32, bits, 64]. The `bits` words of 32 inputs are a plane of their low bits, and
then a plane of the high bits if there are any. A word of a plane of p bits holds 32 / p inputs, and its input i lies at
bit 8 (i % 4) + p (i // 4). So one shift and one mask give four consecutive inputs as four bytes, which is what the
instructions for integer dot products take.

FP8 is uint8 [tiles, K', 64], and plain weights are float16 or bfloat16 [tiles, K, 64].
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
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
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_WEIGHTS_AT_ONCE = 2**20  # so that packing stays in the cache


class Form(IntEnum):
    """What `codes` holds."""

    FLOAT16 = 0
    BFLOAT16 = 1
    FP8 = 2
    ONE_PLANE = 3
    TWO_PLANES = 4
    TABLE = 5  # one plane of 4 bits, whose codes index `table`


class Scaling(IntEnum):
    """What `scales` and `offsets` hold. Each is [tiles, groups, 64], and a weight is `value * scale - offset`."""

    UNSCALED = 0
    CENTRED = 1  # float16 scales; the offset is `centre * scale`
    ZERO_POINTS = 2  # float16 scales; the offset is a uint8 times the scale
    OFFSETS = 3  # float16 scales and offsets
    MULTIPLES = 4  # int8 multiples of the first step; the offset is `centre * scale`
    BYTE_PAIRS = 5  # int8 multiples of the first step and of the second
    NIBBLE_PAIRS = 6  # the same two as the low and the high half of each byte of `scales`


@dataclass(frozen=True)
class Packed:
    form: Form
    bits: int
    codes: Tensor
    scaling: Scaling = Scaling.UNSCALED
    scales: Tensor | None = None
    offsets: Tensor | None = None
    steps: Tensor | None = None  # float16 [tiles, K / 256, 2, 64]
    centre: int = 0
    table: Tensor | None = None  # float32 [16]

    @property
    def inputs(self) -> int:
        return self.codes.shape[1] * (LINE if self.codes.dim() == 4 else 1)

    @property
    def columns(self) -> int:
        return self.codes.shape[0] * TILE

    def tiled(self) -> dict[str, Tensor]:
        """The tensors whose first axis is the tiles, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor) and name != "table"}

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
        return _in_one_width(align(matrix, LINE))

    def pack(self, parts: Sequence[Prepared]) -> Packed | Tensor:
        if not (plain := [part for part in parts if isinstance(part, Tensor)]):
            return _joined([_pack_quantized(part) for part in parts if not isinstance(part, Tensor)])
        weight = plain[0] if len(plain) == 1 else torch.cat(plain)
        if library.library() is None:
            return weight.float()
        if weight.dtype == torch.bfloat16:
            return Packed(Form.BFLOAT16, 16, _by_tile(weight))
        return Packed(Form.FLOAT16, 16, _by_tile(narrow(weight, torch.float16)))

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
        in_unit = 2 if matrix.fp8 or matrix.symmetric else 3
        return (inputs * matrix.widest // 8 + inputs // unit * in_unit) * columns


def _in_one_width(matrix: Aligned) -> Aligned:
    """All groups of an EXL2 matrix take the width of its widest."""
    return replace(matrix, bits=torch.full_like(matrix.bits, int(matrix.bits.max())), multiples=None, steps=None)


def _joined(parts: Sequence[Packed]) -> Packed:
    if len(parts) == 1:
        return parts[0]
    changes: dict[str, Any] = {name: torch.cat([part.tiled()[name] for part in parts]) for name in parts[0].tiled()}
    return replace(parts[0], **changes)


def _by_tile(values: Tensor) -> Tensor:
    """Lay [outputs, ...] out as [tiles, ..., 64]."""
    tiles: Tensor = values.unflatten(0, (-1, TILE))
    return tiles.movedim(1, -1).contiguous()


def _pack_quantized(part: Aligned | AlignedBlocks) -> Packed:
    if isinstance(part, AlignedBlocks):
        return _pack_blocks(part.matrix)
    bits, scales = int(part.bits[0]), _by_tile(part.scales.T)
    if part.fp8:
        return Packed(Form.FP8, bits, _by_tile(part.codes.T), Scaling.CENTRED, scales)
    form, codes = _form(bits), _pack_codes(part.codes.T, bits)
    if part.symmetric:
        return Packed(form, bits, codes, Scaling.CENTRED, scales, centre=2 ** (bits - 1))
    return Packed(form, bits, codes, Scaling.ZERO_POINTS, scales, _by_tile(part.zeros.T))


def _pack_blocks(matrix: BlockQuantized) -> Packed:
    kind, scales, offsets = matrix.kind, matrix.scales, matrix.offsets
    if kind.scale_bits == 4 and offsets is not None:
        scales, offsets = scales | offsets << 4, None
    return Packed(
        form=Form.TABLE if kind.table else _form(kind.bits),
        bits=kind.bits,
        codes=_pack_codes(matrix.codes, kind.bits),
        scaling=_scaling(kind),
        scales=_by_tile(scales),
        offsets=None if offsets is None else _by_tile(offsets),
        steps=None if matrix.steps is None else _by_tile(matrix.steps),
        centre=kind.centre,
        table=torch.tensor(kind.table, dtype=torch.float32) if kind.table else None,
    )


def _form(bits: int) -> Form:
    return Form.ONE_PLANE if len(PLANES[bits]) == 1 else Form.TWO_PLANES


def _scaling(kind: BlockKind) -> Scaling:
    if kind.offsets:
        return {16: Scaling.OFFSETS, 8: Scaling.BYTE_PAIRS, 4: Scaling.NIBBLE_PAIRS}[kind.scale_bits]
    return {16: Scaling.CENTRED, 8: Scaling.MULTIPLES}[kind.scale_bits]


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 [outputs, inputs] into planes."""
    outputs, inputs = codes.shape
    words = codes.new_empty(outputs // TILE, inputs // LINE, bits, TILE, dtype=torch.int32)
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
    return words
