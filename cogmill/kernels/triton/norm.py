"""RMSNorm as two wide kernels. On an H100 they take 3 µs together, where one program for a whole row takes 6."""

from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.layout import Permutation
from cogmill.kernels.triton.common import narrow, relay, total
from cogmill.kernels.triton.launch import Launcher


@triton.jit
def _inverse_rms(SQUARES: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    block = tl.arange(0, triton.next_power_of_2(BLOCKS))
    squares = tl.load(SQUARES + tl.program_id(1) * BLOCKS + block, mask=block < BLOCKS, other=0.0)
    return tl.rsqrt(tl.sum(squares) / HIDDEN + eps)


@triton.jit
def _add(
    RESIDUAL: tl.tensor,
    PLANES: tl.tensor,
    SQUARES: tl.tensor,
    UPDATE_SQUARES: tl.tensor,
    UPDATE_WEIGHT: tl.tensor,
    ADAPTERS: tl.tensor,
    eps: tl.tensor,
    plane: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With no RESIDUAL, it only sums the update's squares, for a second launch that normalizes the update."""
    row, block = tl.program_id(1), tl.program_id(0)
    k = block * BLOCK + tl.arange(0, BLOCK)
    relay(PDL)
    if RESIDUAL is None:
        h = total(PLANES + row * columns + k, plane, k < HIDDEN, SPLITS)
    else:
        h = tl.load(RESIDUAL + row * HIDDEN + k, mask=k < HIDDEN, other=0.0)
        if PLANES is not None:
            update = total(PLANES + row * columns + k, plane, k < HIDDEN, SPLITS)
            if UPDATE_WEIGHT is not None:
                own = UPDATE_WEIGHT if ADAPTERS is None else UPDATE_WEIGHT + tl.load(ADAPTERS + row) * HIDDEN
                update *= _inverse_rms(UPDATE_SQUARES, eps, HIDDEN, BLOCK) * tl.load(own + k, k < HIDDEN, 0.0)
            h += update
            if scale is not None:
                h *= scale
            tl.store(RESIDUAL + row * HIDDEN + k, h, mask=k < HIDDEN)
    tl.store(SQUARES + row * tl.num_programs(0) + block, tl.sum(h * h))


@triton.jit
def _norm(
    RESIDUAL: tl.tensor,
    SQUARES: tl.tensor,
    WEIGHT: tl.tensor,
    ADAPTERS: tl.tensor,
    GATHER: tl.tensor,
    X: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    k = column if GATHER is None else tl.load(GATHER + column, mask=live, other=0)
    if WEIGHT is not None:
        weight = tl.load(WEIGHT + k, mask=live, other=0.0)
    relay(PDL)
    if ADAPTERS is not None:
        weight = tl.load(WEIGHT + tl.load(ADAPTERS + row) * HIDDEN + k, mask=live, other=0.0)
    x = tl.load(RESIDUAL + row * HIDDEN + k, mask=live, other=0.0)
    if WEIGHT is not None:
        x = x * _inverse_rms(SQUARES, eps, HIDDEN, BLOCK) * weight
    tl.store(X + row * WIDTH + column, narrow(x, X.dtype.element_ty), mask=live)


@dataclass(frozen=True)
class AddNorm:
    launch: Launcher
    block: int
    warps: int

    def __call__(
        self,
        residual: Tensor,
        planes: Tensor | None,
        weight: Tensor | None,
        adapters: Tensor | None,
        eps: float,
        permutation: Permutation | None,
        dtype: torch.dtype,
        update_weight: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        rows, hidden = residual.shape
        splits, _, columns = (0, 0, 0) if planes is None else planes.shape

        def add(to: Tensor | None, update_squares: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
            squares = residual.new_empty(rows, triton.cdiv(hidden, self.block))
            self.launch(
                _add, (squares.shape[1], rows),
                RESIDUAL=to, PLANES=planes, SQUARES=squares, UPDATE_SQUARES=update_squares, UPDATE_WEIGHT=factors,
                ADAPTERS=adapters if factors is not None and len(factors) > 1 else None,
                eps=None if factors is None else eps, plane=rows * columns, columns=columns,
                scale=None if to is None else scale, HIDDEN=hidden, SPLITS=splits, BLOCK=self.block,
                num_warps=self.warps,
            )  # fmt: skip
            return squares

        squares = add(residual) if update_weight is None else add(residual, add(None), update_weight)
        gather, width = (None, hidden) if permutation is None else (permutation.gather, permutation.width)
        x = residual.new_empty(rows, width, dtype=dtype)
        self.launch(
            _norm, (triton.cdiv(width, self.block), rows),
            RESIDUAL=residual, SQUARES=squares, WEIGHT=weight,
            ADAPTERS=adapters if weight is not None and len(weight) > 1 else None,
            GATHER=gather, X=x, eps=eps, HIDDEN=hidden, WIDTH=width, BLOCK=self.block, num_warps=self.warps,
        )  # fmt: skip
        return x


prefill, decode = partial(AddNorm, block=2048, warps=8), partial(AddNorm, block=128, warps=4)
