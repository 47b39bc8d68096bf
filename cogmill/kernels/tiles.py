"""How quantized weights lie in GPU memory.

A matrix is cut into tiles of 128 outputs, and each tile into blocks of 128 inputs, stored one after another. So one
program reads one contiguous stretch. A block holds a plane of its codes' low bits, then one of the high
bits if there are any.

A plane of p bits is int16 [128 outputs, 8 p words]. Input 32 j + c of the block (slice j, lane c) is in word
c % (8 p), from bit 4 p * (c // (8 p)) + j p. With p = 4 that is nibble j of word c. Neighbouring lanes are
neighbouring words, so one 32-bit instruction unpacks two weights, already paired as the tensor cores want them.

Scales come in int32 words, because Triton does not prefetch narrower loads:

    GPTQ   [tiles, units, 128]    float16 scale | float16 zero point << 16; a block has 1, 2 or 4 units
    EXL2   [tiles, blocks, 128]   byte j is slice j's multiple; `steps` holds what it multiplies
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import torch
from torch import Tensor

from cogmill.formats.quantized import Matrix, Outline, Quantized
from cogmill.formats.quantizers.exl2 import WIDTHS
from cogmill.kernels.layout import Aligned, align, aligned_shape, padded

TILE = 128
PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (4, 4)}  # width → (low, high)
WORDS_PER_BIT = TILE * TILE // 16  # int16 words in a block, for each bit of its width


@dataclass(frozen=True)
class Tiles:
    words: Tensor  # int16, flat
    scales: Tensor
    blocks: int  # in each tile
    bits: int  # 0 for EXL2, whose widths are in `runs`
    # EXL2 only
    steps: Tensor | None = None  # float32 [tiles, blocks, 4]
    runs: Tensor | None = None  # int32 [tiles, 8]: where the blocks of each of WIDTHS end; the tile's start; unused

    @property
    def columns(self) -> int:
        return len(self.scales) * TILE

    @property
    def units(self) -> int:
        """Scale words for each block and output."""
        return self.scales.shape[1] // self.blocks

    def split(self, count: int) -> Iterator[Self]:
        """Matrices of `count` tiles, which share this one's memory."""
        for first in range(0, len(self.scales), count):
            own = slice(first, first + count)
            if self.runs is None or self.steps is None:
                yield replace(self, words=self.words.view(len(self.scales), -1)[own].flatten(), scales=self.scales[own])
            else:
                yield replace(self, scales=self.scales[own], steps=self.steps[own], runs=self.runs[own])


@dataclass(frozen=True)
class TiledLayout:
    dtype: torch.dtype  # of the matrices that are not quantized
    column_multiple: int = TILE

    def prepare(self, matrix: Matrix) -> Aligned | Tensor:
        return align(matrix, TILE) if isinstance(matrix, Quantized) else matrix

    def pack(self, parts: Sequence[Aligned | Tensor]) -> Tiles | Tensor:
        plain = [part.to(self.dtype) for part in parts if isinstance(part, Tensor)]
        if not plain:
            return pack([part for part in parts if isinstance(part, Aligned)])
        return plain[0].contiguous() if len(plain) == 1 else torch.cat(plain)  # a tied head stays the embedding's

    def size(self, matrix: Outline) -> int:
        columns = padded(matrix.outputs, TILE)
        if not matrix.groups:
            return matrix.inputs * columns * self.dtype.itemsize
        inputs, unit = aligned_shape(matrix, TILE)
        return int(inputs * matrix.bits / 8 + inputs // (TILE if matrix.stepped else unit) * 4) * columns


def pack(parts: Sequence[Aligned]) -> Tiles:
    """One matrix from parts that `can_join`, each with whole tiles and whole blocks."""
    blocks = len(parts[0].codes) // TILE
    words, scales, steps, runs, start = [], [], [], [], 0
    for part in parts:
        tiles, codes = part.codes.shape[1] // TILE, part.codes
        widths = part.bits[:: TILE // part.unit]  # widths fall, so a block's first is its largest
        if part.multiples is None or part.steps is None:
            fields = torch.stack([part.scales, part.zeros.half()], -1)
        else:
            # A block where the width changes takes the larger one. Its narrower codes move up to the new zero point.
            lift = 2 ** (widths.repeat_interleave(4) - 1) - 2 ** (part.bits - 1)
            codes = codes + lift.repeat_interleave(32).to(codes)[:, None]
            fields = part.multiples.view(blocks, 4, -1).transpose(1, 2).contiguous()
            steps.append(part.steps.float().view(1, blocks, 4).expand(tiles, -1, -1))
            ends, size = [int((widths >= width).sum()) for width in WIDTHS], int(widths.sum())
            runs += [[*ends, start + tile * size, 0] for tile in range(tiles)]
            start += tiles * size
        scales.append(fields.view(torch.int32).view(-1, tiles, TILE).transpose(0, 1))
        by_width = [(width, len(list(run)) * TILE) for width, run in groupby(widths.tolist())]
        pieces = zip(codes.split([rows for _, rows in by_width]), by_width, strict=True)
        words.append(torch.cat([_pack_run(piece, width) for piece, (width, _) in pieces], 1).flatten())

    flat, scale_words = torch.cat(words), torch.cat(scales).contiguous()
    if not runs:
        return Tiles(flat, scale_words, blocks, int(parts[0].bits[0]))
    table = torch.tensor(runs, dtype=torch.int32, device=flat.device)
    return Tiles(flat, scale_words, blocks, 0, torch.cat(steps).contiguous(), table)


def _pack_run(codes: Tensor, bits: int) -> Tensor:
    """int16 [tiles, words] from uint8 [blocks * 128, tiles * 128]."""
    blocks, tiles, stored = len(codes) // TILE, codes.shape[1] // TILE, []
    for width, skip in zip(PLANES[bits], (0, PLANES[bits][0]), strict=True):
        if width:
            lanes = codes.reshape(blocks, 4, 4 // width, 8 * width, tiles, TILE)  # block, slice, c // 8p, word
            plane = torch.zeros(lanes[:, 0, 0].shape, dtype=torch.int16, device=codes.device)
            for j in range(4):
                for high in range(4 // width):
                    plane |= ((lanes[:, j, high] >> skip) & (2**width - 1)).short() << (4 * high + j) * width
            stored.append(plane.permute(2, 0, 3, 1).flatten(2))
    return torch.cat(stored, 2).flatten(1)
