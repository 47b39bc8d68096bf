"""Addresses in the KV cache, whose layout `kernels/kv_cache.py` gives."""

import triton
import triton.language as tl

from cogmill.kernels import kv_cache

LARGEST_CODE = tl.constexpr(kv_cache.LARGEST_CODE)


@triton.jit
def page_start(page: tl.tensor, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tensor:
    return page.to(tl.int64) * (PAGE * 2 * KV_HEADS * HEAD_DIM)


@triton.jit
def head_start(
    slot: tl.tensor, head: tl.tensor, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, FIRST: tl.constexpr
) -> tl.tensor:
    """`head` counts from FIRST, through the keys' heads and on through the values'."""
    return (slot * (2 * KV_HEADS) + head - FIRST) * HEAD_DIM


@triton.constexpr_function
def key_to_value(kv_heads: int, head_dim: int) -> int:
    return kv_heads * head_dim


@triton.jit
def key_scale(page: tl.tensor, t: tl.tensor, head: tl.tensor, PAGE: tl.constexpr, KV_HEADS: tl.constexpr) -> tl.tensor:
    """Among an 8-bit cache's scales, which lie as heads of one channel would."""
    return page_start(page, PAGE, KV_HEADS, 1) + head_start(t, head, KV_HEADS, 1, 0)


@triton.jit
def encode(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the low bits."""
    return (x / tl.maximum(scale, 1e-37) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
