"""Paged flash decoding.

A row's pages are dealt out in turn to a fixed number of parts, each with a softmax of its own, and a second kernel
merges the parts. The batch decides only how many programs share those parts, which changes no sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Scoring
from cogmill.kernels.triton.common import dot, relay, rounded
from cogmill.kernels.triton.kv_cache import LARGEST_CODE, head_start, key_scale, key_to_value, page_start
from cogmill.kernels.triton.launch import Launcher

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def scored(products: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    """Scores in base 2. tanh x is 1 - 2 / (1 + e^2x)."""
    if CAP is None:
        scores = products * (SCALE * LOG2_E)
    else:
        scores = (1 - 2 / (1 + tl.exp2(products * (2 * SCALE / CAP * LOG2_E)))) * (CAP * LOG2_E)
    return scores


@triton.jit
def _page_range(position: tl.tensor, WINDOW: tl.constexpr, PAGE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    oldest = position * 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0)
    return oldest, position // PAGE + 1 - oldest // PAGE


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    Q: tl.tensor,
    CACHE: tl.tensor,
    SCALES: tl.tensor,
    POSITIONS: tl.tensor,
    TABLE: tl.tensor,
    OUT: tl.tensor,
    LSE: tl.tensor,
    table_width: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    CUTS: tl.constexpr,
    PARTS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: one row, one KV head with its GROUP query heads, and some of the parts.

    An 8-bit cache's codes go into the products as they are, and its scales onto the scores and the weights.
    Where a page of the cache would not fit in shared memory, it is taken as CUTS pages of PAGE tokens.
    """
    BQ: tl.constexpr = max(16, triton.next_power_of_2(GROUP))
    BD: tl.constexpr = max(16, triton.next_power_of_2(HEAD_DIM))
    kv_head, row = tl.program_id(0), tl.program_id(2)
    g, d, t = tl.arange(0, BQ), tl.arange(0, BD)[None, :], tl.arange(0, PAGE)
    head, live = (row * KV_HEADS + kv_head) * GROUP + g, (g[:, None] < GROUP) & (d < HEAD_DIM)
    relay(PDL)
    position = tl.load(POSITIONS + row)
    oldest, pages = _page_range(position, WINDOW, PAGE)
    q = tl.load(Q + head[:, None] * HEAD_DIM + d, mask=live, other=0.0)
    within_page = head_start(t[:, None], kv_head, KV_HEADS, HEAD_DIM, 0) + d

    for part in range(tl.program_id(1), tl.minimum(pages, PARTS), tl.num_programs(1)):
        top = tl.full((BQ,), float("-inf"), tl.float32)
        mass, acc = tl.zeros((BQ,), tl.float32), tl.zeros((BQ, BD), tl.float32)
        for page in tl.range(oldest // PAGE + part, position // PAGE + 1, PARTS, num_stages=STAGES):
            if CUTS == 1:
                held = tl.load(TABLE + row * table_width + page)
            else:
                held = tl.load(TABLE + row * table_width + page // CUTS) * CUTS + page % CUTS
            at = CACHE + page_start(held, PAGE, KV_HEADS, HEAD_DIM)
            seen = (oldest <= page * PAGE + t) & (page * PAGE + t <= position)  # never empty
            k = tl.load(at + within_page, mask=seen[:, None] & (d < HEAD_DIM), other=0.0)
            v = tl.load(
                at + within_page + key_to_value(KV_HEADS, HEAD_DIM), mask=seen[:, None] & (d < HEAD_DIM), other=0.0
            )
            products = dot(q, tl.trans(rounded(k, q.dtype)), tl.zeros((BQ, PAGE), tl.float32))
            if SCALES is not None:
                scales = SCALES + key_scale(held, t, kv_head, PAGE, KV_HEADS)
                products *= tl.load(scales, mask=seen, other=0.0)[None, :]
            scores = tl.where(seen[None, :], scored(products, SCALE, CAP), float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            shares = weights
            if SCALES is not None:  # times the value's largest channel, as its scale alone may underflow float16
                shares *= tl.load(scales + key_to_value(KV_HEADS, 1), mask=seen, other=0.0)[None, :] * LARGEST_CODE
            acc = dot(rounded(shares, q.dtype), rounded(v, q.dtype), acc * fade[:, None])
            mass, top = mass * fade + tl.sum(weights, 1), new_top
        if SCALES is not None:
            acc /= LARGEST_CODE
        tl.store(OUT + (head[:, None] * PARTS + part) * HEAD_DIM + d, acc / mass[:, None], mask=live)
        tl.store(LSE + head * PARTS + part, top + tl.log2(mass), mask=g < GROUP)


@triton.jit
def _merge(
    OUT: tl.tensor,
    LSE: tl.tensor,
    POSITIONS: tl.tensor,
    SCATTER: tl.tensor,
    SINKS: tl.tensor,
    X: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    head, row = tl.program_id(0), tl.program_id(1)
    part, d = tl.arange(0, PARTS), tl.arange(0, triton.next_power_of_2(HEAD_DIM))
    column = (
        head * HEAD_DIM + d if SCATTER is None else tl.load(SCATTER + head * HEAD_DIM + d, mask=d < HEAD_DIM, other=0)
    )
    relay(PDL)
    _, pages = _page_range(tl.load(POSITIONS + row), WINDOW, PAGE)
    at, used = (row * HEADS + head) * PARTS + part, part < pages
    lse = tl.load(LSE + at, mask=used, other=float("-inf"))
    outs = tl.load(OUT + at[:, None] * HEAD_DIM + d[None, :], mask=used[:, None] & (d[None, :] < HEAD_DIM), other=0.0)
    weights = tl.exp2(lse - tl.max(lse))
    x = X + row * WIDTH + column
    weighted, mass = tl.sum(outs * weights[:, None], 0), tl.sum(weights)
    if SINKS is not None:
        mass += tl.exp2(tl.load(SINKS + head) * LOG2_E - tl.max(lse))
    tl.store(x, rounded(weighted / mass, X.dtype.element_ty), mask=d < HEAD_DIM)


class DecodeAttention:
    def __init__(self, launch: Launcher, positions: Tensor, table: Tensor) -> None:
        self._launch, self._positions, self._table = launch, positions, table

    def __call__(self, queries: Tensor, cache: KVCache, scoring: Scoring, permutation: Permutation | None) -> Tensor:
        (rows, heads, head_dim), kv_heads = queries.shape, cache.kv_heads
        card, tuning = self._launch.card, self._launch.tuning
        # Enough parts for one long row to fill the card, and enough programs for this batch to.
        parts = min(32, max(2, triton.next_power_of_2(triton.cdiv(2 * card.multiprocessors, kv_heads))))
        programs = min(parts, triton.cdiv(tuning.attention_programs * card.multiprocessors, rows * kv_heads))
        scatter, width = (None, heads * head_dim) if permutation is None else (permutation.scatter, permutation.width)
        x = queries.new_empty(rows, width) if width == heads * head_dim else queries.new_zeros(rows, width)
        out = torch.empty(rows, heads, parts, head_dim, dtype=torch.float32, device=queries.device)
        lse, cuts = out.new_empty(rows, heads, parts), 1 if head_dim <= 256 else 4
        self._launch(
            _attend, (kv_heads, programs, rows),
            Q=queries, CACHE=cache.data, SCALES=cache.scales, POSITIONS=self._positions, TABLE=self._table, OUT=out,
            LSE=lse, table_width=self._table.stride(0), KV_HEADS=kv_heads, GROUP=heads // kv_heads, HEAD_DIM=head_dim,
            SCALE=scoring.scale, CAP=scoring.cap, WINDOW=scoring.window, PAGE=PAGE // cuts, CUTS=cuts, PARTS=parts,
            STAGES=tuning.attention_stages, num_warps=4 if head_dim <= 256 else 8,
            num_stages=3 if head_dim <= 128 else 2,
        )  # fmt: skip
        self._launch(
            _merge, (heads, rows),
            OUT=out, LSE=lse, POSITIONS=self._positions, SCATTER=scatter, SINKS=scoring.sinks, X=x,
            HEADS=heads, HEAD_DIM=head_dim, WIDTH=width, WINDOW=scoring.window, PAGE=PAGE // cuts, PARTS=parts,
        )  # fmt: skip
        return x
