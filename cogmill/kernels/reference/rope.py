"""From the q, k and v product to rotated queries, with the keys and values stored in the cache."""

import torch
from torch import Tensor

from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.ops import Heads
from cogmill.kernels.reference.common import narrow, total


def rotate(
    planes: Tensor, heads: Heads, cos_sin: Tensor, slots: Tensor, cache: KVCache, scales: Tensor | None = None
) -> Tensor:
    y, (cos, sin) = total(planes), cos_sin.chunk(2, 1)

    def heads_at(column: int, count: int) -> Tensor:
        return y[:, column : column + count * cache.head_dim].view(len(y), count, -1)

    def rotated(x: Tensor, which: int) -> Tensor:
        if heads.norm_weight is not None:
            x = torch.rms_norm(x, (cache.head_dim,), None, heads.eps) * heads.norm_weight[which]
        first, second, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2)

    if heads.writes_cache:
        keys = rotated(heads_at(heads.key_column, cache.kv_heads), 1)
        values = heads_at(heads.value_column, cache.kv_heads)
        if heads.normalizes_values:
            values = torch.rms_norm(values, (cache.head_dim,), None, heads.eps)
        if cache.scales is not None and heads.key_offset is not None:
            keys -= heads.key_offset
        cache.write(slots, narrow(keys, cache.dtype), narrow(values, cache.dtype))
    queries = rotated(heads_at(0, heads.queries), 0)
    return narrow(queries if scales is None else queries * scales[:, None, None], cache.dtype)
