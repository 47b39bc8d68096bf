"""Pieces that several operations share."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

HALF_MAX = 65504.0
_ROW_TILE = 16


def total(planes: Tensor) -> Tensor:
    return planes[0] if len(planes) == 1 else reduce(torch.add, planes)


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """float32 to the working type. What float16 cannot hold saturates, since one infinity ruins a whole row."""
    return x if x.dtype == dtype else (x.clamp(-HALF_MAX, HALF_MAX) if dtype == torch.float16 else x).to(dtype)


def rowwise_product(x: Tensor, weight: Tensor) -> Tensor:
    """float32 `x @ weight.T`, in tiles of one height: BLAS picks its order of summation by the number of rows."""
    rows, transposed = len(x), weight.float().T
    x = functional.pad(x.float(), (0, 0, 0, -rows % _ROW_TILE))
    if rows <= _ROW_TILE:
        return (x @ transposed)[:rows]
    return torch.cat([tile @ transposed for tile in x.split(_ROW_TILE)])[:rows]
