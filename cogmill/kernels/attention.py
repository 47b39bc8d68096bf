"""Attention over the paged cache. An object is made once a step and called once a layer.

Every product's shape depends only on its query's position, which keeps a row's bits the same in any batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.kernels.common import PAGE
from cogmill.kernels.layout import Order, ordered


class Attention(Protocol):
    def __call__(self, queries: Tensor, cache: Tensor, window: int | None, order: Order | None) -> Tensor:
        """[rows, heads * size] in `order`, from queries [rows, heads, size] and a cache [slots, 2, KV heads, size].

        A query sees the `window` tokens up to and including its own, or all of them.
        """


@dataclass(frozen=True)
class Span:
    """Consecutive rows that hold the positions `start` to `stop` of one prompt. `start` begins a page."""

    start: int
    stop: int
    pages: Sequence[int]


class StepAttention:
    """One query a row. `positions` is int32 [rows], and `table` int32 [rows, pages]."""

    def __init__(self, positions: Tensor, table: Tensor) -> None:
        self._positions, self._table = positions.tolist(), table

    def __call__(self, queries: Tensor, cache: Tensor, window: int | None, order: Order | None) -> Tensor:
        outs = []
        # Row by row: in a batch, PyTorch's CPU kernel rounds a row by the thread that happens to take it.
        for query, position, pages in zip(queries, self._positions, self._table, strict=True):
            oldest = _oldest(position, window)
            tokens = _gather(cache, pages[oldest // PAGE : position // PAGE + 1])
            keys, values = tokens.narrow(0, oldest % PAGE, position + 1 - oldest).permute(1, 2, 0, 3)[:, None]
            grouped = query.to(torch.float32, copy=True).unflatten(0, (1, cache.shape[2], -1))  # by their KV head
            outs.append(functional.scaled_dot_product_attention(grouped, keys, values).flatten())
        return ordered(torch.stack(outs).to(cache.dtype), order)


class PromptAttention:
    """The rows are the given spans, one after another."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans = [(span, torch.tensor(span.pages[: -(-span.stop // PAGE)], device=device)) for span in spans]

    def __call__(self, queries: Tensor, cache: Tensor, window: int | None, order: Order | None) -> Tensor:
        outs, row = [], 0
        for span, pages in self._spans:
            seen = _gather(cache, pages)
            seen[span.stop :] = 0
            positions = torch.arange(len(seen), device=cache.device)
            for start in range(span.start, span.stop, PAGE):
                count = min(PAGE, span.stop - start)
                visible = slice(_oldest(start, window) // PAGE * PAGE, start + PAGE)
                block = functional.pad(queries[row : row + count].float(), (0, 0, 0, 0, 0, PAGE - count))
                keys, values = seen[visible].permute(1, 2, 0, 3)[:, None]
                mask = _mask(positions[start : start + PAGE, None] - positions[visible], window)
                out = functional.scaled_dot_product_attention(
                    block.transpose(0, 1)[None], keys, values, mask, enable_gqa=True
                )
                outs.append(out[0, :, :count].transpose(0, 1).flatten(1))
                row += count
        return ordered(torch.cat(outs).to(cache.dtype), order)


def _oldest(position: int, window: int | None) -> int:
    return 0 if window is None else max(0, position - window + 1)


def _gather(cache: Tensor, pages: Tensor) -> Tensor:
    """A float32 copy of the given pages: [tokens, 2, KV heads, size]."""
    return cache.view(len(cache) // PAGE, -1).index_select(0, pages).view(-1, *cache.shape[1:]).float()


def _mask(age: Tensor, window: int | None) -> Tensor:
    hidden = age < 0 if window is None else (age < 0) | (age >= window)
    return torch.zeros(age.shape, device=age.device).masked_fill_(hidden, -torch.inf)
