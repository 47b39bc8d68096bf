"""Attention over the paged cache.

Every product's shape depends only on its query's position, which keeps a row's bits the same in any batch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.layout import Permutation, permuted
from cogmill.kernels.ops import Scoring, Span


class DecodeAttention:
    def __init__(self, positions: Tensor, table: Tensor) -> None:
        self._positions, self._table = positions.tolist(), table

    def __call__(self, queries: Tensor, cache: KVCache, scoring: Scoring, permutation: Permutation | None) -> Tensor:
        outs = []
        # Row by row: in a batch, PyTorch's CPU kernel rounds a row by the thread that happens to take it.
        for query, position, pages in zip(queries, self._positions, self._table, strict=True):
            oldest = _oldest(position, scoring.window)
            held = cache.read_pages(pages[oldest // PAGE : position // PAGE + 1])
            keys, values = (_heads_first(half.narrow(0, oldest % PAGE, position + 1 - oldest)) for half in held)
            grouped = query.to(torch.float32, copy=True).unflatten(0, (1, cache.kv_heads, -1))  # by their KV head
            outs.append(_attend(grouped, keys, values, None, scoring).flatten())
        return permuted(torch.stack(outs).to(cache.dtype), permutation)


class PrefillAttention:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans = [(span, torch.tensor(span.pages[: -(-span.stop // PAGE)], device=device)) for span in spans]

    def __call__(self, queries: Tensor, cache: KVCache, scoring: Scoring, permutation: Permutation | None) -> Tensor:
        outs, row = [], 0
        for span, pages in self._spans:
            # Rounded as flash attention gets an 8-bit cache. Where scores are large, that moves the weights a lot.
            keys, values = (half.to(cache.dtype).float() for half in cache.read_pages(pages))
            for half in (keys, values):
                half[span.stop :] = 0
            positions = torch.arange(len(keys), device=queries.device)
            for start in range(span.start, span.stop, PAGE):
                count = min(PAGE, span.stop - start)
                visible = slice(_oldest(start, scoring.window) // PAGE * PAGE, start + PAGE)
                block = functional.pad(queries[row : row + count].float(), (0, 0, 0, 0, 0, PAGE - count))
                mask = _mask(positions[start : start + PAGE, None] - positions[visible], scoring.window)
                out = _attend(
                    _heads_first(block), _heads_first(keys[visible]), _heads_first(values[visible]), mask, scoring
                )
                outs.append(out[0, :, :count].transpose(0, 1).flatten(1))
                row += count
        return permuted(torch.cat(outs).to(cache.dtype), permutation)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """Each is [1, heads, tokens, head_dim], and the keys may have fewer heads.

    For a prompt on a card, PyTorch would scale the operands before their product. TF32, if the process allows it, would
    then round them, which large scores cannot bear. Unscaled, they fit it exactly.
    """
    if scoring.cap is None and scoring.sinks is None and (mask is None or queries.is_cpu):
        return functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scoring.scale, enable_gqa=mask is not None
        )
    scores: Tensor = queries.unflatten(1, (keys.shape[1], -1)) @ keys[:, :, None].mT
    scores.mul_(scoring.scale / (scoring.cap or 1))
    if scoring.cap is not None:
        scores.tanh_().mul_(scoring.cap)
    if mask is not None:
        scores += mask
    if scoring.sinks is None:
        return (scores.softmax(-1) @ values[:, :, None]).flatten(1, 2)
    # A prompt's queries are [heads, tokens], and those of a decode step [KV heads, group].
    sinks = scoring.sinks.view(1, keys.shape[1], scores.shape[2], -1, 1).expand(*scores.shape[:-1], 1)
    return (torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ values[:, :, None]).flatten(1, 2)


def _oldest(position: int, window: int | None) -> int:
    return 0 if window is None else max(0, position - window + 1)


def _heads_first(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1)[None]


def _mask(age: Tensor, window: int | None) -> Tensor:
    hidden = age < 0 if window is None else (age < 0) | (age >= window)
    return torch.zeros(age.shape, device=age.device).masked_fill_(hidden, -torch.inf)
