"""RoPE and the cache write. It is apart from attention so that a step may hold several tokens of one sequence."""

from dataclasses import dataclass
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.ops import Heads
from cogmill.kernels.triton.common import narrow, relay, total
from cogmill.kernels.triton.kv_cache import LARGEST_CODE, encode, head_start
from cogmill.kernels.triton.launch import Launcher


@triton.jit
def _rotate(
    PLANES: tl.tensor,
    NORM_WEIGHT: tl.tensor,
    KEY_OFFSET: tl.tensor,
    COS_SIN: tl.tensor,
    QUERY_SCALES: tl.tensor,
    SLOTS: tl.tensor,
    CACHE: tl.tensor,
    SCALES: tl.tensor,
    Q: tl.tensor,
    plane: tl.tensor,
    eps: tl.tensor,
    COLUMNS: tl.constexpr,
    KEY_COLUMN: tl.constexpr,
    VALUE_COLUMN: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    NORMALIZES_VALUES: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: one row, and BLOCK of its heads, counted through q, k and v.

    A head is held as two halves: channel i, and the one that lies `apart` from it. Past the PAIRS that turn, the other
    channels are paired off too, and turned by no angle.
    """
    HALF: tl.constexpr = HEAD_DIM // 2
    row, head = tl.program_id(1), (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    i = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    apart = HALF
    channel = i
    if PAIRS < HALF:
        channel, apart = tl.where(i < PAIRS, i, i + PAIRS), tl.where(i < PAIRS, PAIRS, HALF - PAIRS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    live = (head < HEADS + 2 * KV_HEADS) & (i < HALF)
    gap = tl.where(
        is_value, VALUE_COLUMN - (HEADS + KV_HEADS) * HEAD_DIM, tl.where(is_query, 0, KEY_COLUMN - HEADS * HEAD_DIM)
    )
    at = PLANES + row * COLUMNS + head * HEAD_DIM + gap + channel
    relay(PDL)

    first, second = total(at, plane, live, SPLITS), total(at + apart, plane, live, SPLITS)
    a, b = first, second
    if NORM_WEIGHT is not None:
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / HEAD_DIM + eps)
        weight = NORM_WEIGHT + tl.where(is_query, 0, HEAD_DIM) + channel
        a, b = a * inverse * tl.load(weight, live, 0.0), b * inverse * tl.load(weight + apart, live, 0.0)
    if NORMALIZES_VALUES:
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / HEAD_DIM + eps)
        first, second = first * inverse, second * inverse  # only the values' heads keep these
    if QUERY_SCALES is not None:
        factor = tl.where(is_query, tl.load(QUERY_SCALES + row), 1.0)
        a, b = a * factor, b * factor
    cos = tl.load(COS_SIN + row * (2 * PAIRS) + i, i < PAIRS, 1.0)
    sin = tl.load(COS_SIN + row * (2 * PAIRS) + PAIRS + i, i < PAIRS, 0.0)
    first, second = tl.where(is_value, first, a * cos - b * sin), tl.where(is_value, second, b * cos + a * sin)
    if KEY_OFFSET is not None:
        offset, is_key = KEY_OFFSET + (head - HEADS) * HEAD_DIM + channel, live & ~is_query & ~is_value
        first, second = first - tl.load(offset, is_key, 0.0), second - tl.load(offset + apart, is_key, 0.0)
    first, second = narrow(first, Q.dtype.element_ty), narrow(second, Q.dtype.element_ty)

    query = Q + (row * HEADS + head) * HEAD_DIM + channel
    tl.store(query, first, mask=live & is_query)
    tl.store(query + apart, second, mask=live & is_query)
    slot = tl.load(SLOTS + row).to(tl.int64)
    cached = CACHE + head_start(slot, head, KV_HEADS, HEAD_DIM, HEADS) + channel
    if SCALES is not None:
        a, b = first.to(tl.float32), second.to(tl.float32)
        scale = tl.max(tl.maximum(tl.abs(a), tl.abs(b)), 1, keep_dims=True) / LARGEST_CODE
        stored = (head < HEADS + 2 * KV_HEADS) & ~is_query
        tl.store(SCALES + head_start(slot, head, KV_HEADS, 1, HEADS), scale, mask=stored)
        first, second = encode(a, scale), encode(b, scale)
    tl.store(cached, first, mask=live & ~is_query)
    tl.store(cached + apart, second, mask=live & ~is_query)


@dataclass(frozen=True)
class Rotate:
    launch: Launcher
    block: int  # heads in a program

    def __call__(
        self, planes: Tensor, heads: Heads, cos_sin: Tensor, slots: Tensor, cache: KVCache, scales: Tensor | None = None
    ) -> Tensor:
        splits, rows, columns = planes.shape
        kv_heads = cache.kv_heads if heads.writes_cache else 0
        queries = planes.new_empty(rows, heads.queries, cache.head_dim, dtype=cache.dtype)
        self.launch(
            _rotate, (triton.cdiv(heads.queries + 2 * kv_heads, self.block), rows),
            PLANES=planes, NORM_WEIGHT=heads.norm_weight, COS_SIN=cos_sin, SLOTS=slots, CACHE=cache.data,
            SCALES=cache.scales, Q=queries, plane=rows * columns, eps=heads.eps, COLUMNS=columns,
            KEY_COLUMN=heads.key_column, VALUE_COLUMN=heads.value_column, HEADS=heads.queries, KV_HEADS=kv_heads,
            KEY_OFFSET=None if cache.scales is None else heads.key_offset,
            QUERY_SCALES=scales, NORMALIZES_VALUES=heads.normalizes_values,
            HEAD_DIM=cache.head_dim, PAIRS=cos_sin.shape[2], SPLITS=splits, BLOCK=self.block,
        )  # fmt: skip
        return queries


prefill, decode = partial(Rotate, block=16), partial(Rotate, block=2)
