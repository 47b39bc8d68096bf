"""Products with packed or plain weights.

PyTorch's own kernels do not serve. Its 4-bit one rounds inputs, scales and outputs to bfloat16, which moves a small
model's logits by up to 1%. Its float16 one and BLAS both pick their order of summation by the number of rows, which
breaks replay. With no compiler, the weights are held in float32 and multiplied in tiles of one height.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cogmill.formats.quantized import Matrix, Outline, Quantized, dense
from cogmill.kernels.cpu import library
from cogmill.kernels.layout import Aligned, align, aligned_shape, padded
from cogmill.kernels.reference.common import narrow, rowwise_product

TILE = 64
_INPUT_MULTIPLE = 32
_KINDS = {torch.int32: 0, torch.float16: 1, torch.bfloat16: 2, torch.uint8: 3}


@dataclass(frozen=True)
class Packed:
    """Tiles of 64 outputs. Widths up to 4 bits are nibbles, FP8 stays bytes, and all other weights take 16 bits.

               codes                                                      scales, in float32
    nibbles    int32 [tiles, K' / 8, 64]; nibble j is input 8 k + j       [tiles, units, 2, 64]: code * first + second
    FP8        uint8 [tiles, K', 64]                                      [tiles, units, 1, 64]
    16 bits    float16 or bfloat16 [tiles, K, 64]
    """

    codes: Tensor
    scales: Tensor | None = None

    def __getitem__(self, outputs: slice) -> "Packed":
        """The matrix of some whole tiles, which shares this one's memory."""
        own = slice(outputs.start // TILE, outputs.stop // TILE)
        return Packed(self.codes[own], None if self.scales is None else self.scales[own])


class PackedLayout:
    column_multiple = TILE

    def prepare(self, matrix: Matrix) -> Aligned | Tensor:
        if isinstance(matrix, Quantized) and _stays_packed(int(matrix.bits.max()), fp8=matrix.fp8):
            return align(matrix, _INPUT_MULTIPLE)
        return dense(matrix)

    def pack(self, parts: Sequence[Aligned | Tensor]) -> Packed | Tensor:
        if aligned := [part for part in parts if isinstance(part, Aligned)]:
            return _pack_fp8(aligned) if aligned[0].fp8 else _pack_nibbles(aligned)
        weight = torch.cat([part for part in parts if isinstance(part, Tensor)])
        if library.library() is None:
            return weight.float()
        weight = weight if weight.dtype == torch.bfloat16 else narrow(weight, torch.float16)
        return Packed(weight.unflatten(0, (-1, TILE)).transpose(1, 2).contiguous())

    def stack(self, weights: Sequence[Packed | Tensor]) -> Packed | Tensor:
        if not (packed := [weight for weight in weights if isinstance(weight, Packed)]):
            return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
        scales = [weight.scales for weight in packed if weight.scales is not None]
        return Packed(torch.cat([weight.codes for weight in packed]), torch.cat(scales) if scales else None)

    def size(self, matrix: Outline) -> int:
        columns = padded(matrix.outputs, TILE)
        if matrix.groups and _stays_packed(matrix.widest, fp8=matrix.fp8):
            inputs, unit = aligned_shape(matrix, _INPUT_MULTIPLE)
            return (inputs + inputs // unit * 4 if matrix.fp8 else inputs // 2 + inputs // unit * 8) * columns
        return matrix.inputs * columns * (4 if library.library() is None else 2)


def _stays_packed(widest: int, *, fp8: bool) -> bool:
    return (widest <= 4 or fp8) and library.library() is not None


def _pack_fp8(parts: Sequence[Aligned]) -> Packed:
    def by_tile(rows: list[Tensor]) -> Tensor:
        return torch.unflatten(torch.cat(rows, 1), 1, (-1, TILE)).transpose(0, 1).contiguous()

    return Packed(by_tile([part.codes for part in parts]), by_tile([part.scales for part in parts]).float()[:, :, None])


def _pack_nibbles(parts: Sequence[Aligned]) -> Packed:
    codes = torch.cat([part.codes for part in parts], 1)
    nibbles = codes.view(len(codes) // 8, 8, -1, TILE)
    words = nibbles[:, 0].int()
    for j in range(1, 8):
        words |= nibbles[:, j].int() << 4 * j
    scales = torch.cat([part.scales for part in parts], 1).float()
    pairs = torch.stack([scales, -scales * torch.cat([part.zeros for part in parts], 1)], 1)
    return Packed(words.transpose(0, 1).contiguous(), pairs.unflatten(2, (-1, TILE)).permute(2, 0, 1, 3).contiguous())


def multiply(x: Tensor, weight: Packed | Tensor, bias: Tensor | None) -> Tensor:
    y = rowwise_product(x, weight) if isinstance(weight, Tensor) else _multiply_packed(x.contiguous(), weight)
    return (y if bias is None else y.add_(bias))[None]


def _multiply_packed(x: Tensor, weight: Packed) -> Tensor:
    (rows, inputs), (tiles, lines, _), scales = x.shape, weight.codes.shape, weight.scales
    assert x.dtype == torch.float32 and inputs == (8 * lines if weight.codes.dtype == torch.int32 else lines)
    y, unit = x.new_empty(rows, tiles * TILE), inputs if scales is None else inputs // scales.shape[1]
    library.call(
        "multiply", x=x, codes=weight.codes, scales=scales, y=y, kind=_KINDS[weight.codes.dtype], rows=rows,
        inputs=inputs, outputs=tiles * TILE, unit=unit,
    )  # fmt: skip
    return y
