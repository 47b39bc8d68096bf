"""Attention in C against its reference, and each query alone against the same query in company."""

import pytest
import torch
from support import pocket

from cogmill.kernels.cpu import attention as ours
from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Scoring, Span
from cogmill.kernels.reference import attention as reference

CPU = torch.device("cpu")
CASES = {  # heads, KV heads, head size, bits, window, cap, whether it has sinks
    "plain": (9, 3, 64, 16, None, None, False),
    "no groups": (2, 2, 128, 16, 70, None, False),
    "odd size": (7, 1, 100, 8, 200, 2.0, False),
    "tiny": (2, 1, 6, 16, None, 30.0, True),
    "huge heads": (4, 1, 512, 16, 130, None, True),
    "huge group": (53, 1, 16, 8, None, None, True),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def layer(case, lengths):
    """A cache in which whatever was not written is NaN, each sequence's pages, and the scoring."""
    heads, kv_heads, size, bits, window, cap, has_sinks = case
    counts = [-(-length // PAGE) for length in lengths]
    cache, pages = KVCache.allocate(sum(counts), kv_heads, size, torch.float32, CPU, bits), []
    cache.scales.fill_(torch.nan)
    for length, own in zip(lengths, torch.randperm(sum(counts)).split(counts), strict=True):
        slots = (own[:, None] * PAGE + torch.arange(PAGE)).flatten()[:length]
        cache.write(slots, *torch.randn(2, length, kv_heads, size))
        pages.append(own.tolist())
    return cache, pages, Scoring(size**-0.5, window, cap, 3 * torch.randn(heads) if has_sinks else None)


@each_case
def test_decoded_rows(kernels, case):
    positions = torch.tensor([0, 5, 63, 64, 69, 70, 100, 133, 389, 2200]).int()
    cache, pages, scoring = layer(case, (positions + 1).tolist())
    table = torch.tensor([own + [-1] * (35 - len(own)) for own in pages]).int()
    queries = torch.randn(len(positions), case[0], case[2])
    queries[6] *= 300  # scores in the thousands

    def attend(module, rows=slice(None)):
        return module.DecodeAttention(positions[rows], table[rows])(queries[rows], cache, scoring, None)

    assert max(map(pocket.error, attend(ours), attend(reference))) < 1e-4
    for module in (reference, ours):
        assert torch.equal(attend(module), torch.cat([attend(module, slice(n, n + 1)) for n in range(len(positions))]))


@each_case
def test_prompts_whole_and_in_chunks(kernels, case):
    cache, (long, short), scoring = layer(case, [203, 3])
    queries = torch.randn(206, case[0], case[2])
    order = Permutation(torch.randint(case[0] * case[2], (40,)).int(), torch.empty(0))

    def attend(module, spans, rows, permutation=None):
        return module.PrefillAttention(spans, CPU)(queries[rows], cache, scoring, permutation)

    both = [Span(0, 3, short), Span(0, 203, long)]
    got = attend(ours, both, slice(None))
    assert max(map(pocket.error, got, attend(reference, both, slice(None)))) < 1e-5
    assert torch.equal(attend(ours, both, slice(None), order), order.apply(got))
    for start, stop in [(0, 1), (0, 64), (64, 77), (128, 203)]:
        rows = slice(3 + start, 3 + stop)
        assert torch.equal(attend(ours, [Span(start, stop, long)], rows), got[rows])


def test_a_nan_reaches_only_the_rows_that_see_it(kernels):
    cache, (pages,), scoring = layer(CASES["plain"], [20])
    cache.write(torch.tensor([10]), torch.full((1, 3, 64), torch.nan), torch.ones(1, 3, 64))
    got = ours.PrefillAttention([Span(0, 20, pages)], CPU)(torch.randn(20, 9, 64), cache, scoring, None)
    assert got[:10].isfinite().all() and got[10:].isnan().all()
