"""Attention over the paged cache. An object is made once a step and called once a layer.

Every product's shape depends only on the page that its query is in, which keeps a row's bits the same in any batch.
"""

from collections import defaultdict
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


def first_page(position: int, window: int | None) -> int:
    return 0 if window is None else max(0, position - window + 1) // PAGE


@dataclass(frozen=True)
class _Group:
    """Rows that read equally many pages."""

    rows: Tensor
    pages: Tensor  # [rows * pages]
    mask: Tensor  # float32 [rows, 1, 1, tokens]: 0 or -inf
    unwritten: Tensor  # the gathered slots that lie past each row's position


class StepAttention:
    """One query a row. `positions` is int32 [rows], and `table` int32 [rows, pages]."""

    def __init__(self, positions: Tensor, table: Tensor) -> None:
        self._positions, self._table = positions, table
        self._groups: dict[int | None, list[_Group]] = {}

    def __call__(self, queries: Tensor, cache: Tensor, window: int | None, order: Order | None) -> Tensor:
        if window not in self._groups:
            self._groups[window] = self._plan(window)
        groups, (rows, _, size), kv_heads = self._groups[window], queries.shape, cache.shape[2]
        queries = queries.view(rows, kv_heads, -1, size)  # the heads that share keys act as one head's queries
        if len(groups) == 1:
            return ordered(self._attend(queries, cache, groups[0]).reshape(rows, -1), order)
        out = torch.empty_like(queries)
        for group in groups:
            out[group.rows] = self._attend(queries[group.rows], cache, group)
        return ordered(out.reshape(rows, -1), order)

    @staticmethod
    def _attend(queries: Tensor, cache: Tensor, group: _Group) -> Tensor:
        seen = _gather(cache, group.pages).index_fill_(
            0, group.unwritten, 0
        )  # leftovers may be NaN, and 0 * NaN is NaN
        keys, values = seen.view(len(queries), -1, *cache.shape[1:]).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(queries.float(), keys, values, group.mask).to(cache.dtype)

    def _plan(self, window: int | None) -> list[_Group]:
        device, members = self._table.device, defaultdict(list)
        for row, position in enumerate(self._positions.tolist()):
            first = first_page(position, window)
            members[position // PAGE + 1 - first].append((row, first))
        groups = []
        for count, pairs in members.items():
            rows, firsts = torch.tensor(pairs, device=device).T
            pages = self._table[rows[:, None], firsts[:, None] + torch.arange(count, device=device)]
            age = self._positions[rows, None] - (firsts[:, None] * PAGE + torch.arange(count * PAGE, device=device))
            groups.append(
                _Group(rows, pages.flatten(), _mask(age, window)[:, None, None], (age < 0).flatten().nonzero()[:, 0])
            )
        return groups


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
                count, visible = min(PAGE, span.stop - start), slice(first_page(start, window) * PAGE, start + PAGE)
                block = functional.pad(queries[row : row + count].float(), (0, 0, 0, 0, 0, PAGE - count))
                keys, values = seen[visible].permute(1, 2, 0, 3)[:, None]
                mask = _mask(positions[start : start + PAGE, None] - positions[visible], window)
                out = functional.scaled_dot_product_attention(
                    block.transpose(0, 1)[None], keys, values, mask, enable_gqa=True
                )
                outs.append(out[0, :, :count].transpose(0, 1).flatten(1))
                row += count
        return ordered(torch.cat(outs).to(cache.dtype), order)


def _gather(cache: Tensor, pages: Tensor) -> Tensor:
    """A float32 copy of the given pages: [tokens, 2, KV heads, size]."""
    return cache.view(len(cache) // PAGE, -1).index_select(0, pages).view(-1, *cache.shape[1:]).float()


def _mask(age: Tensor, window: int | None) -> Tensor:
    hidden = age < 0 if window is None else (age < 0) | (age >= window)
    return torch.zeros(age.shape, device=age.device).masked_fill_(hidden, -torch.inf)
