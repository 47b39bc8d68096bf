"""Products with packed or plain weights.

Where the weights are integers, each group's inputs are rounded to 16 bits, and its sum is exact. Other weights are
multiplied in float32.

PyTorch's own kernels do not serve. Its 4-bit one rounds inputs, scales and outputs to bfloat16, which moves a small
model's logits by up to 1%. Its float16 one and BLAS both pick their order of summation by the number of rows, which
breaks replay. With no compiler, the weights are held in float32 and multiplied in tiles of one height.
"""

import torch
from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.cpu.layout import DEPTH, Form, Packed
from cogmill.kernels.layout import SideBySide
from cogmill.kernels.reference.common import rowwise_product

_ROUNDED_BYTES = 352  # of a `Rounded` in integer_product.h
_SPARE_ROWS = 8  # as in matmul.c


def multiply(x: Tensor, weight: Packed | SideBySide | Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Tensor):
        y = rowwise_product(x, weight)
        return (y if bias is None else y.add_(bias))[None]
    x, y, first = x.contiguous(), x.new_empty(len(x), weight.columns), 0
    for part in weight.parts if isinstance(weight, SideBySide) else [weight]:
        multiply_into(y, slice(first, first := first + part.columns), x, part, bias)
    return y[None]


def multiply_into(
    y: Tensor,
    columns: slice,
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    runs: Tensor | None = None,
    places: Tensor | None = None,
) -> None:
    """Fill some columns of `y`. With `runs` of rows, `weight` is a stack in which their experts have those `places`."""
    assert x.dtype == torch.float32 and x.shape == (len(y), weight.inputs)
    assert bias is None or (bias.dtype == torch.float32 and bias.shape[-1] == y.shape[1])
    rounded = None
    if weight.form in (Form.INTEGERS, Form.BYTE_TABLE):
        rounded = torch.empty(-(-weight.inputs // DEPTH) * len(x) + _SPARE_ROWS, _ROUNDED_BYTES, dtype=torch.uint8)
    library.call(
        "multiply", x=x, rounded=rounded, bias=bias, y=y, runs=runs, places=places, rows=len(x),
        outputs=columns.stop - columns.start, first_column=columns.start, columns=y.shape[1], **_arguments(weight),
    )  # fmt: skip


def embed(weight: Packed, tokens: Tensor, width: int) -> Tensor:
    assert tokens.dtype == torch.int32 and width == weight.inputs
    y = torch.empty(len(tokens), width)
    library.call("embed", tokens=tokens.contiguous(), y=y, rows=len(tokens), **_arguments(weight))
    return y


def _arguments(weight: Packed) -> dict[str, library.Argument]:
    """The fields of a `Matrix` in weights.h."""
    return vars(weight) | {"group": 0 if weight.scales is None else weight.inputs // weight.scales.shape[1]}
