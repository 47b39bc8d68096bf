"""From the q, k and v product to rotated queries, with the keys and values stored in the cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cogmill.kernels.common import narrow, total


@dataclass(frozen=True)
class Heads:
    queries: int  # how many query heads
    key_column: int  # where k and v start in the product; q starts at 0
    value_column: int
    gains: Tensor | None  # Qwen3: float32 [2, head size], an RMSNorm on each query head and each key head
    eps: float


def rotate(planes: Tensor, heads: Heads, turns: Tensor, slots: Tensor, cache: Tensor, *, prompt: bool) -> Tensor:
    """Returns queries [rows, heads, size].

    `turns` is float32 [rows, 2, size / 2], cosines then sines; channel i pairs with i + size / 2.
    `cache` is one layer's [slots, 2, KV heads, size], and `slots` gives each row's place in it.
    """
    y, (_, _, kv_heads, size) = total(planes), cache.shape
    rows, count, kv_width = len(y), heads.queries, kv_heads * size
    if heads.value_column != (count + kv_heads) * size:
        columns = ((0, count * size), (heads.key_column, kv_width), (heads.value_column, kv_width))
        y = torch.cat([y[:, start : start + width] for start, width in columns], 1)
    y = y[:, : count * size + 2 * kv_width].view(rows, -1, size)
    turned, values = y.split([count + kv_heads, kv_heads], 1)
    if heads.gains is not None:
        gains = torch.cat([heads.gains[:1].expand(count, -1), heads.gains[1:].expand(kv_heads, -1)])
        turned = torch.rms_norm(turned, (size,), None, heads.eps) * gains
    (first, second), (cos, sin) = turned.chunk(2, 2), turns.chunk(2, 1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], 2)
    every_head = narrow(torch.cat([turned, values], 1), cache.dtype)
    cache[slots] = every_head[:, count:].view(rows, 2, kv_heads, size)
    return every_head[:, :count]
