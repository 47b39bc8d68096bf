"""The MLP's activation. Its columns are already in the order that `down_proj` wants."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.card import card_of
from cogmill.kernels.common_triton import narrow, relay, total


@triton.jit
def _gate(
    PLANES: tl.tensor,
    X: tl.tensor,
    plane: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, k = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    relay(PDL)
    gates = total(PLANES + row * COLUMNS + k, plane, k < WIDTH, SPLITS)
    ups = total(PLANES + row * COLUMNS + COLUMNS // 2 + k, plane, k < WIDTH, SPLITS)
    tl.store(X + row * WIDTH + k, narrow(gates * ups / (1 + tl.exp(-gates)), X.dtype.element_ty), mask=k < WIDTH)


def gate(planes: Tensor, width: int, dtype: torch.dtype, *, prompt: bool) -> Tensor:
    splits, rows, columns = planes.shape
    x, block = planes.new_empty(rows, width, dtype=dtype), 1024 if prompt else 256
    _gate[triton.cdiv(width, block), rows](
        planes, x, rows * columns, columns, width, splits, block, **card_of(x.device).launch
    )
    return x
