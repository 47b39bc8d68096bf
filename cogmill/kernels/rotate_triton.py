"""RoPE and the cache write. It is apart from attention so that a step may hold several tokens of one sequence."""

import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.card import card_of
from cogmill.kernels.common_triton import narrow, relay, total
from cogmill.kernels.rotate import Heads


@triton.jit
def _rotate(
    PLANES: tl.tensor,
    GAINS: tl.tensor,
    TURNS: tl.tensor,
    SLOTS: tl.tensor,
    CACHE: tl.tensor,
    Q: tl.tensor,
    plane: tl.tensor,
    eps: tl.tensor,
    COLUMNS: tl.constexpr,
    KEY_COLUMN: tl.constexpr,
    VALUE_COLUMN: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: one row, and BLOCK of its heads, counted through q, k and v."""
    HALF: tl.constexpr = SIZE // 2
    row, head = tl.program_id(1), (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    i = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    live = (head < HEADS + 2 * KV_HEADS) & (i < HALF)
    gap = tl.where(is_value, VALUE_COLUMN - (HEADS + KV_HEADS) * SIZE, tl.where(is_query, 0, KEY_COLUMN - HEADS * SIZE))
    at = PLANES + row * COLUMNS + head * SIZE + gap + i
    relay(PDL)

    first, second = total(at, plane, live, SPLITS), total(at + HALF, plane, live, SPLITS)
    a, b = first, second
    if GAINS is not None:
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + eps)
        gain = GAINS + tl.where(is_query, 0, SIZE) + i
        a, b = a * inverse * tl.load(gain, live, 0.0), b * inverse * tl.load(gain + HALF, live, 0.0)
    cos, sin = tl.load(TURNS + row * SIZE + i, i < HALF, 0.0), tl.load(TURNS + row * SIZE + HALF + i, i < HALF, 0.0)
    first = narrow(tl.where(is_value, first, a * cos - b * sin), Q.dtype.element_ty)
    second = narrow(tl.where(is_value, second, b * cos + a * sin), Q.dtype.element_ty)

    query = Q + (row * HEADS + head) * SIZE + i
    tl.store(query, first, mask=live & is_query)
    tl.store(query + HALF, second, mask=live & is_query)
    cached = CACHE + (tl.load(SLOTS + row).to(tl.int64) * (2 * KV_HEADS) + head - HEADS) * SIZE + i
    tl.store(cached, first, mask=live & ~is_query)
    tl.store(cached + HALF, second, mask=live & ~is_query)


def rotate(planes: Tensor, heads: Heads, turns: Tensor, slots: Tensor, cache: Tensor, *, prompt: bool) -> Tensor:
    (splits, rows, columns), (_, _, kv_heads, size) = planes.shape, cache.shape
    queries, block = cache.new_empty(rows, heads.queries, size), 16 if prompt else 2
    _rotate[triton.cdiv(heads.queries + 2 * kv_heads, block), rows](
        planes, heads.gains, turns, slots, cache, queries, rows * columns, heads.eps, columns, heads.key_column,
        heads.value_column, heads.queries, kv_heads, size, splits, block, **card_of(cache.device).launch,
    )  # fmt: skip
    return queries
