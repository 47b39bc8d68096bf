"""Attention for decode steps. It copies no keys."""

import torch
from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.layout import Permutation, permuted
from cogmill.kernels.ops import Scoring


class DecodeAttention:
    def __init__(self, positions: Tensor, table: Tensor) -> None:
        assert positions.dtype == table.dtype == torch.int32
        self._positions, self._table = positions.contiguous(), table.contiguous()

    def __call__(self, queries: Tensor, cache: KVCache, scoring: Scoring, permutation: Permutation | None) -> Tensor:
        assert queries.dtype == cache.dtype == torch.float32
        rows, heads, head_dim = queries.shape
        out = queries.new_empty(rows, heads * head_dim)
        library.call(
            "attend", queries=queries.contiguous(), cache=cache.data, scales=cache.scales, positions=self._positions,
            table=self._table, out=out, rows=rows, heads=heads, kv_heads=cache.kv_heads, size=head_dim,
            table_width=self._table.shape[1], page=PAGE, window=scoring.window, scale=float(scoring.scale),
            cap=float(scoring.cap or 0),
        )  # fmt: skip
        return permuted(out, permutation)
