"""Adapters inside the CUDA graph. There are programs for every adapter, and those that no row uses leave at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.card import card_of
from cogmill.kernels.ops import LoraRows, LoraStack
from cogmill.kernels.triton.common import narrow, relay, row_tile, total
from cogmill.kernels.triton.launch import launch

_SPLITS = 8  # of the inputs in a decode step, where `a` is too short to fill the card by its rows alone
_PROMPT_SPLITS = 16  # the same for every prompt, so that its length changes no sum


@triton.jit
def _rows_of(ADAPTERS: tl.tensor, rows: tl.tensor, BM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's stack entry, its rows, and which of them use that entry."""
    entry, m = tl.program_id(2), tl.program_id(1) * BM + tl.arange(0, BM)
    return entry, m[None, :], (tl.load(ADAPTERS + m, mask=m < rows, other=0) == entry + 1)[None, :]


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    X: tl.tensor,
    A: tl.tensor,
    RANKS: tl.tensor,
    ADAPTERS: tl.tensor,
    LOW: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    share: tl.tensor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    BR: tl.constexpr,
    BM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Planes of x @ a.T. One program: BR of the WIDTH rows of `a`, and `share` inputs."""
    first_rank, split = tl.program_id(0) % (WIDTH // BR) * BR, tl.program_id(0) // (WIDTH // BR)
    r, k = (first_rank + tl.arange(0, BR))[:, None], tl.arange(0, 128)
    relay(PDL)
    entry, m, mine = _rows_of(ADAPTERS, rows, BM)
    if (tl.max(mine.to(tl.int32)) > 0) & (first_rank % RANK < tl.load(RANKS + entry)):
        a = A + (entry * WIDTH + r).to(tl.int64) * inputs + k[None, :]
        acc = tl.zeros((BR, BM), tl.float32)
        for at in range(split * share, tl.minimum((split + 1) * share, inputs), 128):
            live = at + k < inputs
            x = tl.load(X + m * inputs + at + k[:, None], mask=live[:, None] & mine, other=0.0)
            acc = tl.dot(tl.load(a + at, mask=live[None, :], other=0.0), x, acc)
        tl.store(LOW + (split * rows + m) * WIDTH + r, acc, mask=mine)


@triton.jit(do_not_specialize=["splits"])
def _sum_planes(
    LOW: tl.tensor, plane: tl.tensor, splits: tl.tensor, MOST: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Into the first plane. Without this, each of `_expand`'s many programs for a prompt would read them all."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    relay(PDL)
    value = tl.load(LOW + at, mask=at < plane, other=0.0)
    for split in tl.static_range(1, MOST):
        value += tl.load(LOW + split * plane + at, mask=(at < plane) & (split < splits), other=0.0)
    tl.store(LOW + at, value, mask=at < plane)


@triton.jit(do_not_specialize=["rows"])
def _expand(
    LOW: tl.tensor,
    B: tl.tensor,
    RANKS: tl.tensor,
    DORA_SCALES: tl.tensor,
    BIASES: tl.tensor,
    ADAPTERS: tl.tensor,
    SCALES: tl.tensor,
    PLANES: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    LOW_SPLITS: tl.constexpr,
    SPLITS: tl.constexpr,
    BR: tl.constexpr,
    BM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: 64 columns, all of one part. The parts after the first start at `second` and `third`."""
    first = tl.program_id(0) * 64
    n, r = (first + tl.arange(0, 64))[:, None], tl.arange(0, BR)
    part = (first >= second).to(tl.int32) + (first >= third).to(tl.int32)
    relay(PDL)
    entry, m, mine = _rows_of(ADAPTERS, rows, BM)
    if tl.max(mine.to(tl.int32)) > 0:
        update = tl.zeros((64, BM), tl.float32)
        for at in range(0, tl.load(RANKS + entry), BR):
            b = tl.load(B + (entry * columns + n).to(tl.int64) * RANK + at + r[None, :])
            low = total(LOW + m * WIDTH + part * RANK + at + r[:, None], rows * WIDTH, mine, LOW_SPLITS)
            update = tl.dot(b, narrow(low, b.dtype), update)
        y = PLANES + m * columns + n
        if DORA_SCALES is not None:
            update += tl.load(DORA_SCALES + entry * columns + n) * total(y, rows * columns, mine, SPLITS)
        if BIASES is not None:
            update += tl.load(BIASES + entry * columns + n)
        scale = tl.load(SCALES + m, mask=mine, other=0.0)
        tl.store(y, tl.load(y, mask=mine, other=0.0) + update * scale, mask=mine)


def prefill(planes: Tensor, x: Tensor, stack: LoraStack, rows: LoraRows) -> None:
    height = 16 if len(x) <= 128 else 64
    low = _low_rank(x, stack, rows, _PROMPT_SPLITS, height)
    launch(
        _sum_planes, card_of(x.device), (triton.cdiv(low[0].numel(), 256),),
        LOW=low, plane=low[0].numel(), splits=len(low), MOST=_PROMPT_SPLITS, BLOCK=256,
    )  # fmt: skip
    _add_update(planes, low[:1], stack, rows, height)


def decode(planes: Tensor, x: Tensor, stack: LoraStack, rows: LoraRows) -> None:
    height = max(16, row_tile(card_of(x.device), len(x)))
    _add_update(planes, _low_rank(x, stack, rows, _SPLITS, height), stack, rows, height)


def _low_rank(x: Tensor, stack: LoraStack, rows: LoraRows, splits: int, height: int) -> Tensor:
    count, (entries, width, inputs), rank = len(x), stack.a.shape, stack.b.shape[2]
    share, step = triton.cdiv(inputs, 128 * splits) * 128, min(rank, 64)
    low = torch.empty(triton.cdiv(inputs, share), count, width, dtype=torch.float32, device=x.device)
    launch(
        _shrink, card_of(x.device), (width // step * len(low), triton.cdiv(count, height), entries),
        X=x, A=stack.a, RANKS=stack.ranks, ADAPTERS=rows.adapters, LOW=low, rows=count, inputs=inputs, share=share,
        RANK=rank, WIDTH=width, BR=step, BM=height,
    )  # fmt: skip
    return low


def _add_update(planes: Tensor, low: Tensor, stack: LoraStack, rows: LoraRows, height: int) -> None:
    (splits, count, columns), (entries, _, rank), (second, third) = planes.shape, stack.b.shape, stack.boundaries
    launch(
        _expand, card_of(low.device), (columns // 64, triton.cdiv(count, height), entries),
        LOW=low, B=stack.b, RANKS=stack.ranks, DORA_SCALES=stack.dora_scales, BIASES=stack.biases,
        ADAPTERS=rows.adapters, SCALES=rows.scales, PLANES=planes, rows=count, columns=columns, second=second,
        third=third, RANK=rank, WIDTH=low.shape[2], LOW_SPLITS=len(low),
        SPLITS=0 if stack.dora_scales is None else splits, BR=min(rank, 64), BM=height, num_stages=1,
    )  # fmt: skip
