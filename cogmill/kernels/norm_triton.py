"""RMSNorm as two wide kernels. On an H100 they take 3 µs together, where one program for a whole row takes 6."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.card import card_of
from cogmill.kernels.common_triton import narrow, relay, total
from cogmill.kernels.layout import Order


@triton.jit
def _add(
    RESIDUAL: tl.tensor,
    PLANES: tl.tensor,
    SQUARES: tl.tensor,
    plane: tl.tensor,
    columns: tl.tensor,
    HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, block = tl.program_id(1), tl.program_id(0)
    k = block * BLOCK + tl.arange(0, BLOCK)
    relay(PDL)
    h = tl.load(RESIDUAL + row * HIDDEN + k, mask=k < HIDDEN, other=0.0)
    if PLANES is not None:
        h += total(PLANES + row * columns + k, plane, k < HIDDEN, SPLITS)
        tl.store(RESIDUAL + row * HIDDEN + k, h, mask=k < HIDDEN)
    tl.store(SQUARES + row * tl.num_programs(0) + block, tl.sum(h * h))


@triton.jit
def _norm(
    RESIDUAL: tl.tensor,
    SQUARES: tl.tensor,
    GAINS: tl.tensor,
    ADAPTERS: tl.tensor,
    GATHER: tl.tensor,
    X: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    row, slot = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = slot < SLOTS
    k = slot if GATHER is None else tl.load(GATHER + slot, mask=live, other=0)
    gain = tl.load(GAINS + k, mask=live, other=0.0)
    relay(PDL)
    if ADAPTERS is not None:
        gain = tl.load(GAINS + tl.load(ADAPTERS + row) * HIDDEN + k, mask=live, other=0.0)
    block = tl.arange(0, triton.next_power_of_2(BLOCKS))
    squares = tl.load(SQUARES + row * BLOCKS + block, mask=block < BLOCKS, other=0.0)
    h = tl.load(RESIDUAL + row * HIDDEN + k, mask=live, other=0.0)
    x = h * tl.rsqrt(tl.sum(squares) / HIDDEN + eps) * gain
    tl.store(X + row * SLOTS + slot, narrow(x, X.dtype.element_ty), mask=live)


def add_norm(
    residual: Tensor,
    planes: Tensor | None,
    gains: Tensor,
    adapters: Tensor | None,
    eps: float,
    order: Order | None,
    dtype: torch.dtype,
    *,
    prompt: bool,
) -> Tensor:
    (rows, hidden), launch = residual.shape, card_of(residual.device).launch
    block, warps = (2048, 8) if prompt else (128, 4)
    splits, _, columns = (0, 0, 0) if planes is None else planes.shape
    squares = residual.new_empty(rows, triton.cdiv(hidden, block))
    _add[squares.shape[1], rows](
        residual, planes, squares, rows * columns, columns, hidden, splits, block, num_warps=warps, **launch
    )
    gather, slots = (None, hidden) if order is None else (order.gather, len(order.gather))
    x = residual.new_empty(rows, slots, dtype=dtype)
    _norm[triton.cdiv(slots, block), rows](
        residual, squares, gains, adapters if len(gains) > 1 else None, gather, x, eps, hidden, slots, block,
        num_warps=warps, **launch,
    )  # fmt: skip
    return x
