"""Products with packed or plain weights.

PyTorch's own kernels do not serve. Its 4-bit one rounds inputs, scales and outputs to bfloat16, which moves a small
model's logits by up to 1%. Its float16 one and BLAS both pick their order of summation by the number of rows, which
breaks replay. With no compiler, the weights are held in float32 and multiplied in tiles of one height.
"""

import torch
from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.cpu.layout import Packed
from cogmill.kernels.layout import SideBySide
from cogmill.kernels.reference.common import rowwise_product


def multiply(x: Tensor, weight: Packed | SideBySide | Tensor, bias: Tensor | None) -> Tensor:
    x = x.contiguous()
    if isinstance(weight, SideBySide):
        y = torch.cat([_product(x, part) for part in weight.parts], 1)
    else:
        y = _product(x, weight)
    return (y if bias is None else y.add_(bias))[None]


def embed(weight: Packed, tokens: Tensor, width: int) -> Tensor:
    assert tokens.dtype == torch.int32 and width == weight.inputs
    y = torch.empty(len(tokens), width)
    library.call("embed", tokens=tokens.contiguous(), y=y, rows=len(tokens), **_arguments(weight))
    return y


def _product(x: Tensor, weight: Packed | Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return rowwise_product(x, weight)
    (rows, inputs), outputs, arguments = x.shape, weight.columns, _arguments(weight)
    assert x.dtype == torch.float32 and inputs == arguments["inputs"]
    y = x.new_empty(rows, outputs)
    library.call("multiply", x=x, y=y, rows=rows, outputs=outputs, **arguments)
    return y


def _arguments(weight: Packed) -> dict[str, Tensor | int | None]:
    """The fields of a `Matrix` in weights.h."""
    inputs = weight.inputs
    return vars(weight) | {"inputs": inputs, "group": 0 if weight.scales is None else inputs // weight.scales.shape[1]}
