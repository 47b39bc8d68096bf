"""How quantized weights lie in GPU memory.

A matrix is cut into tiles of 128 outputs, and each tile into blocks of 128 inputs, stored one after another. So one
program reads one contiguous stretch. A block holds a plane of its codes' low bits, then one of the high
bits if there are any.

A plane of p bits is int16 [128 outputs, 8 p words]. Input 32 j + c of the block (slice j, lane c) is in word
c % (8 p), from bit 4 p * (c // (8 p)) + j p. With p = 4 that is nibble j of word c. Neighbouring lanes are
neighbouring words, so one 32-bit instruction unpacks two weights, already paired as the tensor cores want them.

An FP8 block is two planes of 32 words, with slices 0 and 1 in the first and 2 and 3 in the second. An even slice's bits
lie where a float16 has them (15, and 13 to 7), so a mask unpacks it. The odd slice has its sign in bit 14 and the rest
in bits 6 to 0.

Scales come in int32 words, because Triton does not prefetch narrower loads:

    most     [tiles, units, 128]      float16 scale | float16 zero point << 16; a block has 1, 2 or 4 units
    paired   [tiles, units / 2, 128]  the float16 scales of two slices, where there are 4 units and no zero points
    EXL2     [tiles, blocks, 128]     byte j is slice j's multiple; `steps` holds what it multiplies
    blocks   [tiles, words, 128]      a block's scales, then its offsets, in fields of `scale_bits` from bit 0

In a block-quantized matrix, multiples of 8 bits are held plus 128, and `steps` is int32 [tiles, blocks / 2, 128], with
the scales' step in the low half. Where groups have 16 inputs, a kernel takes 16 lanes at a time, so a plane of 4 bits
lies as [2 halves, 128 outputs, 16 words].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self, TypeAlias

import torch
from torch import Tensor

from cogmill.formats.blocks import BlockKind, BlockQuantized
from cogmill.formats.quantized import Matrix, Outline, Quantized, fp8_values
from cogmill.formats.quantizers.exl2 import WIDTHS
from cogmill.kernels.layout import (
    Aligned,
    AlignedBlocks,
    Prepared,
    SideBySide,
    align,
    align_blocks,
    aligned_shape,
    padded,
)

TILE = 128
PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (4, 4)}  # width → (low, high)
WORDS_PER_BIT = TILE * TILE // 16  # int16 words in a block, for each bit of its width


@dataclass(frozen=True)
class Tiles:
    words: Tensor  # int16, flat
    scales: Tensor
    blocks: int  # in each tile
    bits: int  # 0 for EXL2, whose widths are in `runs`
    steps: Tensor | None = None  # EXL2's are float32 [tiles, blocks, 4]
    runs: Tensor | None = (
        None  # EXL2: int32 [tiles, 8]: where the blocks of each of WIDTHS end; the tile's start; unused
    )
    fp8: bool = False
    paired: bool = False
    kind: BlockKind | None = None  # of a block-quantized matrix
    dense: Tensor | None = None  # the same weights in 16 bits, for long prompts, where memory is spare

    @property
    def columns(self) -> int:
        return len(self.scales) * TILE

    @property
    def units(self) -> int:
        """Scale words for each block and output."""
        return self.scales.shape[1] // self.blocks

    def __getitem__(self, outputs: slice) -> Self:
        """The matrix of some whole tiles, which shares this one's memory."""
        own = slice(outputs.start // TILE, outputs.stop // TILE)
        part = replace(self, scales=self.scales[own], steps=None if self.steps is None else self.steps[own], dense=None)
        if self.runs is None:
            return replace(part, words=self.words.view(len(self.scales), -1)[own].flatten())
        return replace(part, runs=self.runs[own])

    def split(self, count: int) -> Iterator[Self]:
        """Matrices of `count` tiles."""
        return (self[first : first + count * TILE] for first in range(0, self.columns, count * TILE))


Weight: TypeAlias = Tiles | SideBySide | Tensor


@dataclass(frozen=True)
class TiledLayout:
    dtype: torch.dtype  # of the matrices that are not quantized
    column_multiple: int = TILE

    def prepare(self, matrix: Matrix) -> Prepared:
        if isinstance(matrix, BlockQuantized):
            return align_blocks(matrix, TILE)
        return align(matrix, TILE) if isinstance(matrix, Quantized) else matrix

    def pack(self, parts: Sequence[Prepared]) -> Tiles | Tensor:
        plain = [part.to(self.dtype) for part in parts if isinstance(part, Tensor)]
        if not plain:
            return pack([part for part in parts if not isinstance(part, Tensor)])
        return plain[0].contiguous() if len(plain) == 1 else torch.cat(plain)  # a tied head stays the embedding's

    def stack(self, weights: Sequence[Tiles | Tensor]) -> Tiles | Tensor:
        plain = [weight for weight in weights if isinstance(weight, Tensor)]
        return torch.cat(plain) if plain else _joined([weight for weight in weights if isinstance(weight, Tiles)])

    def size(self, matrix: Outline) -> int:
        columns = padded(matrix.outputs, TILE)
        if not matrix.groups:
            return matrix.inputs * columns * self.dtype.itemsize
        if matrix.blocks is not None:
            return int(padded(matrix.inputs, TILE) * columns * matrix.blocks.bits_per_weight / 8)
        inputs, unit = aligned_shape(matrix, TILE)
        scaled = TILE if matrix.stepped else 2 * unit if _paired(unit, symmetric=matrix.symmetric) else unit
        return int(inputs * matrix.bits / 8 + inputs // scaled * 4) * columns


def pack(parts: Sequence[Aligned | AlignedBlocks]) -> Tiles:
    """One matrix from parts that `can_join`, each with whole tiles and whole blocks."""
    return _joined([_pack_part(part) if isinstance(part, Aligned) else _pack_blocks(part.matrix) for part in parts])


def _paired(unit: int, *, symmetric: bool) -> bool:
    """With so many groups, zero points that the file does without would add a ninth to 4-bit weights."""
    return symmetric and unit == 32


def _joined(parts: Sequence[Tiles]) -> Tiles:
    words, scales = torch.cat([part.words for part in parts]), torch.cat([part.scales for part in parts])
    joined = replace(parts[0], words=words, scales=scales.contiguous())
    if steps := [part.steps for part in parts if part.steps is not None]:
        joined = replace(joined, steps=torch.cat(steps).contiguous())
    runs, start = [], 0
    for part in parts:
        if part.runs is not None:
            runs.append(part.runs.clone())
            runs[-1][:, 6] += start
            start += len(part.words) // WORDS_PER_BIT
    return replace(joined, runs=torch.cat(runs)) if runs else joined


def _pack_part(part: Aligned) -> Tiles:
    """Its scales and steps are views, which `_joined` lays out."""
    codes, (blocks, tiles) = part.codes, (size // TILE for size in part.codes.shape)
    widths = part.bits[:: TILE // part.unit]  # widths fall, so a block's first is its largest
    bits, steps, runs, paired = int(widths[0]), None, None, _paired(part.unit, symmetric=part.symmetric)
    if paired:
        fields = torch.stack([part.scales[::2], part.scales[1::2]], -1)
    elif part.multiples is None or part.steps is None:
        fields = torch.stack([part.scales, part.zeros.half()], -1)
    else:
        # A block where the width changes takes the larger one. Its narrower codes move up to the new zero point.
        lift = 2 ** (widths.repeat_interleave(4) - 1) - 2 ** (part.bits - 1)
        codes = codes + lift.repeat_interleave(32).to(codes)[:, None]
        fields = part.multiples.view(blocks, 4, -1).transpose(1, 2).contiguous()
        bits, steps = 0, part.steps.float().view(1, blocks, 4).expand(tiles, -1, -1)
        ends, size = [int((widths >= width).sum()) for width in WIDTHS], int(widths.sum())
        runs = torch.tensor([[*ends, tile * size, 0] for tile in range(tiles)], dtype=torch.int32, device=codes.device)
    if part.fp8:
        words = _pack_fp8(codes)
    else:
        by_width = [(width, len(list(run)) * TILE) for width, run in groupby(widths.tolist())]
        pieces = zip(codes.split([rows for _, rows in by_width]), by_width, strict=True)
        words = torch.cat([_pack_run(piece, width) for piece, (width, _) in pieces], 1)
    scales = fields.view(torch.int32).view(-1, tiles, TILE).transpose(0, 1)
    return Tiles(words.flatten(), scales, blocks, bits, steps, runs, part.fp8, paired)


def _pack_blocks(matrix: BlockQuantized) -> Tiles:
    """Its scales and steps are views, which `_joined` lays out."""
    kind, (tiles, blocks) = matrix.kind, (size // TILE for size in matrix.codes.shape)

    def by_tile(fields: Tensor) -> Tensor:
        return fields.contiguous().view(torch.int32).view(tiles, TILE, -1).transpose(1, 2)

    def of_blocks(values: Tensor) -> Tensor:
        if kind.scale_bits == 4:
            values = values[:, ::2] | values[:, 1::2] << 4
        elif kind.scale_bits == 8:
            values = values.view(torch.uint8) ^ 0x80
        return values.reshape(tiles * TILE, blocks, -1)

    fields = torch.cat([of_blocks(values) for values in (matrix.scales, matrix.offsets) if values is not None], 2)
    words = _pack_run(matrix.codes.T, kind.bits, in_halves=kind.group == 16)
    steps = None if matrix.steps is None else by_tile(matrix.steps)
    return Tiles(words.flatten(), by_tile(fields), blocks, kind.bits, steps, kind=kind)


def _pack_fp8(codes: Tensor) -> Tensor:
    """int16 [tiles, blocks, planes, outputs, lanes] from uint8 [blocks * 128, tiles * 128]."""
    even, odd = codes.reshape(len(codes) // TILE, 2, 2, 32, -1, TILE).unbind(2)
    words = fp8_values(even).view(torch.int16)
    words |= odd & 0x7F
    words |= (odd >> 7).short().bitwise_left_shift_(14)
    return words.permute(3, 0, 1, 4, 2)


def _pack_run(codes: Tensor, bits: int, *, in_halves: bool = False) -> Tensor:
    """int16 [tiles, words] from uint8 [blocks * 128, tiles * 128]."""
    blocks, tiles, stored = len(codes) // TILE, codes.shape[1] // TILE, []
    for width, skip in zip(PLANES[bits], (0, PLANES[bits][0]), strict=True):
        if width:
            lanes = codes.reshape(blocks, 4, 4 // width, 8 * width, tiles, TILE)  # block, slice, c // 8p, word
            plane = torch.zeros(lanes[:, 0, 0].shape, dtype=torch.int16, device=codes.device)
            for j in range(4):
                for high in range(4 // width):
                    plane |= ((lanes[:, j, high] >> skip) & (2**width - 1)).short() << (4 * high + j) * width
            halves = plane.unflatten(1, (2 if in_halves and width == 4 else 1, -1))
            stored.append(halves.permute(3, 0, 1, 4, 2).flatten(2))
    return torch.cat(stored, 2).flatten(1)
