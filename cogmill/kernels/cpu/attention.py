"""Attention for prompts and for decode steps. It copies no keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.kv_cache import PAGE, HeadMajorCache, KVCache
from cogmill.kernels.layout import Permutation, padded
from cogmill.kernels.ops import Scoring, Span

_SPLITS = 16  # the most tasks that share one decoded row's context


class DecodeAttention:
    def __init__(self, positions: Tensor, table: Tensor) -> None:
        assert positions.dtype == table.dtype == torch.int32
        self._positions, self._table = positions.contiguous(), table.contiguous()

    def __call__(self, queries: Tensor, cache: KVCache, scoring: Scoring, permutation: Permutation | None) -> Tensor:
        rows, heads, head_dim = queries.shape
        out = queries.new_empty(rows, heads * head_dim)
        partials = queries.new_empty(rows, heads, _SPLITS, 16 + padded(head_dim, 16))  # each a `Partial`
        library.call(
            "attend_tokens", positions=self._positions, table=self._table, table_width=self._table.shape[1],
            partials=partials, out=out, rows=rows, **_layer(queries, cache, scoring),
        )  # fmt: skip
        return _permuted(out, permutation)


class PrefillAttention:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        positions, blocks, table, table_starts = list[int](), list[int](), list[int](), list[int]()
        for span in spans:
            first_rows = range(len(positions), len(positions) + span.stop - span.start, PAGE)
            blocks += first_rows
            table_starts += [len(table)] * len(first_rows)
            positions += range(span.start, span.stop)
            table += span.pages
        blocks.append(len(positions))
        lists = {"positions": positions, "blocks": blocks, "table": table, "table_starts": table_starts}
        self._rows = {name: torch.tensor(values, dtype=torch.int32) for name, values in lists.items()}
        self._block_count = len(table_starts)

    def __call__(self, queries: Tensor, cache: KVCache, scoring: Scoring, permutation: Permutation | None) -> Tensor:
        rows, heads, head_dim = queries.shape
        out = queries.new_empty(rows, heads * head_dim)
        library.call(
            "attend_prompts", out=out, block_count=self._block_count, **self._rows, **_layer(queries, cache, scoring)
        )
        return _permuted(out, permutation)


def _layer(queries: Tensor, cache: KVCache, scoring: Scoring) -> dict[str, library.Argument]:
    assert queries.dtype == torch.float32 and isinstance(cache, HeadMajorCache)
    return {
        "queries": queries.contiguous(),
        "heads": queries.shape[1],
        "cache": cache.data,
        "scales": cache.scales,
        "bits": cache.bits,
        "kv_heads": cache.kv_heads,
        "head_dim": cache.head_dim,
        "scale": scoring.scale,
        "window": scoring.window,
        "cap": scoring.cap,
        "sinks": scoring.sinks,
    }


def _permuted(x: Tensor, permutation: Permutation | None) -> Tensor:
    if permutation is None:
        return x
    (rows, columns), out = x.shape, x.new_empty(len(x), permutation.width)
    library.call("permute", x=x, gather=permutation.gather, out=out, rows=rows, columns=columns, width=out.shape[1])
    return out
