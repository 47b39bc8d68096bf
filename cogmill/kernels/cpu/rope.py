"""RoPE and the cache write."""

from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.ops import Heads


def rotate(
    planes: Tensor, heads: Heads, cos_sin: Tensor, slots: Tensor, cache: KVCache, scales: Tensor | None = None
) -> Tensor:
    rows, columns = library.only_plane(planes)
    queries = planes.new_empty(rows, heads.queries, cache.head_dim)
    library.call(
        "rotate", y=planes, norm_weight=heads.norm_weight, cos_sin=cos_sin, slots=slots, cache=cache.data,
        scales=cache.scales, queries=queries, rows=rows, columns=columns, key_column=heads.key_column,
        value_column=heads.value_column, heads=heads.queries, head_dim=cache.head_dim, query_scales=scales,
        kv_heads=cache.kv_heads if heads.writes_cache else 0, normalizes_values=heads.normalizes_values,
        key_offset=heads.key_offset, pairs=cos_sin.shape[2], eps=heads.eps, bits=cache.bits,
    )  # fmt: skip
    return queries
