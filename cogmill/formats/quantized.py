"""The forms that a matrix takes between its file and a backend's layout."""

import math
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.formats.blocks import BlockKind, BlockQuantized

FP8_UNIT = 256  # FP8 scales are held times this, which also keeps them clear of float16's subnormals


@dataclass(frozen=True)
class Quantized:
    """A matrix of K inputs and N outputs whose rows are stored in G consecutive groups.

    Stored row j of group g is `(codes[j] - zeros[g]) * scales[g]`, and multiplies the input `order[j]`.
    Codes take a byte each here. This form lives only while one matrix is being loaded.
    """

    codes: Tensor  # uint8 [K, N]
    scales: Tensor  # float16 [G, N]
    zeros: Tensor  # uint8 [G, N]
    bits: Tensor  # int64 [G], on the CPU
    sizes: Tensor  # int64 [G], on the CPU: the rows in each group
    order: Tensor  # int64 [K], on the CPU
    # EXL2 only. Its zero points are mid-range, and its scales are `(multiples + 1) * steps`, rounded to float16.
    multiples: Tensor | None = None  # uint8 [G, N]
    steps: Tensor | None = None  # float16 [G]
    fp8: bool = False  # a code stands for `fp8_values` of itself, and the zero points are 0
    symmetric: bool = False  # the file has no zero points, and they are all mid-range

    def columns(self, index: Tensor) -> Self:
        """The matrix made of the given output columns."""
        index = index.to(self.codes.device)
        return replace(
            self,
            codes=self.codes[:, index],
            scales=self.scales[:, index],
            zeros=self.zeros[:, index],
            multiples=None if self.multiples is None else self.multiples[:, index],
        )

    def dequantize(self) -> Tensor:
        """The weights as float16 [N, K], in natural order, like `nn.Linear.weight`."""
        group = torch.repeat_interleave(self.sizes).to(self.codes.device)
        values = fp8_values(self.codes) if self.fp8 else self.codes.half() - self.zeros[group]
        stored = values.mul_(self.scales[group])
        return stored[torch.argsort(self.order).to(stored.device)].T.contiguous()


@dataclass(frozen=True)
class Outline:
    """What is known of a matrix before its weights are read."""

    inputs: int
    outputs: int
    bits: float  # the mean width
    widest: int
    groups: int = 0  # none in a plain matrix
    stepped: bool = False  # whether it has `multiples` and `steps`
    fp8: bool = False
    symmetric: bool = False
    blocks: BlockKind | None = None  # of a `BlockQuantized` matrix; a table that only the tensors hold is left out


Matrix: TypeAlias = Quantized | BlockQuantized | Tensor  # a plain matrix is [N, K]


def block_outline(inputs: int, outputs: int, kind: BlockKind) -> Outline:
    return Outline(inputs, outputs, kind.bits, kind.bits, inputs // kind.group, blocks=kind)


def dense(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()


def shape_of(matrix: Matrix) -> tuple[int, int]:
    """A matrix's inputs and outputs."""
    if isinstance(matrix, Quantized):
        inputs, outputs = matrix.codes.shape
    else:
        outputs, inputs = (matrix if isinstance(matrix, Tensor) else matrix.codes).shape
    return inputs, outputs


def device_of(matrix: Matrix) -> torch.device:
    return (matrix if isinstance(matrix, Tensor) else matrix.codes).device


def with_outputs(matrix: Matrix, index: Tensor) -> Matrix:
    """The matrix made of the outputs in `index`, which is on the CPU."""
    if torch.equal(index, torch.arange(shape_of(matrix)[1])):
        return matrix
    return matrix[index.to(matrix.device)] if isinstance(matrix, Tensor) else matrix.columns(index)


def padded_outputs(matrix: Matrix, multiple: int) -> Matrix:
    """The matrix with a whole multiple of outputs. The padding repeats output 0, and nothing reads it."""
    _, outputs = shape_of(matrix)
    return with_outputs(matrix, functional.pad(torch.arange(outputs), (0, -outputs % multiple)))


def fp8_values(codes: Tensor) -> Tensor:
    """Turn uint8 into float16: each code's value as a float8_e4m3fn, over FP8_UNIT.

    That is the code's own bits, moved apart to make room for a fifth bit of exponent. Subnormals come out right too.
    """
    return codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Unpack int32 [R, N], whose columns are little-endian streams of bits, to uint8 [R * 32 / bits, N]."""
    period = bits // math.gcd(bits, 32)  # words after which a value starts on a word boundary again
    count = period * 32 // bits
    rows, columns = words.shape
    if rows % period:
        words = torch.cat([words, words.new_zeros(-rows % period, columns)])
    words = words.reshape(-1, period, columns)
    values = torch.empty(len(words), count, columns, dtype=torch.uint8, device=words.device)
    for j in range(count):
        word, shift = divmod(j * bits, 32)
        low = min(bits, 32 - shift)
        value = (words[:, word] >> shift) & (2**low - 1)
        if low < bits:
            value |= (words[:, word + 1] & (2 ** (bits - low) - 1)) << low
        values[:, j] = value
    return values.view(-1, columns)[: rows * 32 // bits]
