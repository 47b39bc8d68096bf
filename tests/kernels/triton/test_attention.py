from dataclasses import replace
from functools import partial

import pytest
import torch
from support.pocket import error
from torch._subclasses.fake_tensor import FakeTensorMode

from cogmill.kernels.backend import reference_backend
from cogmill.kernels.comparison import Comparison
from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Scoring, Span
from cogmill.kernels.reference import attention
from cogmill.kernels.triton import flash as attention_flash

SHAPES = pytest.mark.parametrize(("heads", "kv_heads", "size"), [(2, 2, 64), (7, 1, 128), (4, 2, 100)])
WINDOWS = pytest.mark.parametrize("window", [None, 70])


def paged(lengths, kv_heads, size, device):
    """A cache of NaN with each sequence on scattered pages, the page table, and each sequence's keys and values."""
    width = -(-max(lengths) // PAGE)
    table = torch.randperm(len(lengths) * width).view(-1, width)
    cache = torch.full((table.numel() * PAGE, 2, kv_heads, size), torch.nan, dtype=torch.half)
    contents = [torch.randn(length, 2, kv_heads, size).half() for length in lengths]
    for pages, content in zip(table, contents, strict=True):
        cache[(pages[:, None] * PAGE + torch.arange(PAGE)).flatten()[: len(content)]] = content
    return KVCache(cache.to(device)), table.int().to(device), contents


def by_definition(queries, content, window, scale=None, cap=None, sinks=None):
    """The queries are those of the sequence's last positions."""
    keys, values = content.double().repeat_interleave(queries.shape[1] // content.shape[2], 2).unbind(1)
    age = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    scores = torch.einsum("qhd,khd->hqk", queries.double().cpu(), keys) * (scale or queries.shape[2] ** -0.5)
    scores = cap * (scores / cap).tanh() if cap else scores
    scores[:, (age < 0) | (age >= (window or len(keys)))] = -torch.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks.cpu()[:, None, None].expand(-1, len(queries), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(keys)], values)


@SHAPES
@WINDOWS
def test_step_attention(gpu, kernels, heads, kv_heads, size, window):
    lengths = [1, 64, 65, 100, 390]
    cache, table, contents = paged(lengths, kv_heads, size, gpu)
    queries = torch.randn(len(lengths), heads, size, device=gpu).half()
    queries[3] *= 300  # scores in the thousands
    positions = torch.tensor(lengths, device=gpu).int() - 1
    scatter = torch.randperm(heads * size + 8)[: heads * size].int().to(gpu)
    gather = torch.zeros(heads * size + 8, dtype=torch.int32, device=gpu)
    gather[scatter] = torch.arange(heads * size, device=gpu).int()
    want = torch.cat([by_definition(q[None], content, window) for q, content in zip(queries, contents, strict=True)])
    for make in (attention.DecodeAttention, kernels.decode_attention):
        attend = make(positions, table)
        assert error(attend(queries, cache, Scoring(size**-0.5, window), None), want.flatten(1)) < 1e-3
        placed = attend(queries, cache, Scoring(size**-0.5, window), Permutation(gather, scatter))
        assert error(placed[:, scatter], want.flatten(1)) < 1e-3
        assert placed.isfinite().all()


def test_a_row_has_the_same_bits_however_many_programs_share_its_parts(gpu, kernels):
    cache, table, _ = paged([300] + [3] * (7 if gpu.type == "cpu" else 255), 2, 64, gpu)
    positions = torch.tensor([299] + [2] * (len(table) - 1), device=gpu).int()
    queries = torch.randn(len(table), 4, 64, device=gpu).half()
    alone = kernels.decode_attention(positions[:1], table[:1])(queries[:1], cache, Scoring(0.125), None)
    assert torch.equal(kernels.decode_attention(positions, table)(queries, cache, Scoring(0.125), None)[:1], alone)


def flash_by_its_manual(q, k, v, packing, scale, back):
    q_starts, k_starts, most_q, most_k = packing
    assert q.shape[2] % 8 == 0 and most_q >= q_starts.diff().max() and most_k >= k_starts.diff().max()
    pairs = zip(q.split(q_starts.diff().tolist()), torch.stack([k, v], 1).split(k_starts.diff().tolist()), strict=True)
    rescale = scale * q.shape[2] ** 0.5
    return torch.cat([by_definition(own.double() * rescale, content, back + 1) for own, content in pairs]).half()


@SHAPES
@WINDOWS
def test_prompt_attention(gpu, launch, heads, kv_heads, size, window):
    ranges = [(0, 5), (128, 200), (64, 65)]
    cache, table, contents = paged([stop for _, stop in ranges], kv_heads, size, gpu)
    spans = [Span(start, stop, pages.tolist()) for (start, stop), pages in zip(ranges, table, strict=True)]
    queries = [torch.randn(stop - start, heads, size, device=gpu).half() for start, stop in ranges]
    want = torch.cat([by_definition(q, content, window) for q, content in zip(queries, contents, strict=True)])
    flashes = (
        [flash_by_its_manual] if gpu.type == "cpu" else {attention_flash.torch_flash, attention_flash.best_flash()[1]}
    )
    for attend in (
        attention.PrefillAttention(spans, gpu),
        *(attention_flash.PrefillAttention(launch, spans, gpu, f) for f in flashes),
    ):
        assert error(attend(torch.cat(queries), cache, Scoring(size**-0.5, window), None), want.flatten(1)) < 1e-3


def test_the_call_to_pytorchs_flash_kernel_fits_its_schema():
    with FakeTensorMode():
        q, kv, starts = torch.empty(9, 4, 64).half(), torch.empty(20, 2, 64).half(), torch.empty(3).int()
        assert (
            attention_flash.torch_flash(q, kv, kv, attention_flash.Packing(starts, starts, 5, 12), 0.125, -1).shape
            == q.shape
        )


def in_type(cache, table, contents, dtype, bits):
    """The same tokens in another kind of cache, whose other slots hold garbage, and what that cache makes of them."""
    other = KVCache.allocate(len(cache.data) // PAGE, cache.kv_heads, cache.head_dim, dtype, table.device, bits)
    (other.data if bits == 16 else other.scales).fill_(torch.nan)
    held = []
    for pages, content in zip(table.cpu(), contents, strict=True):
        slots = (pages[:, None] * PAGE + torch.arange(PAGE)).flatten()[: len(content)].to(table.device)
        other.write(slots, *content.to(table.device, dtype).unbind(1))
        held.append(torch.stack(other.read(slots), 1).cpu())
        assert error(held[-1], content) < 0.01
    return other, held


OTHER_KINDS = pytest.mark.parametrize(
    ("size", "dtype", "bits", "scoring"),
    [
        (256, torch.bfloat16, 16, Scoring(0.1, 70, 2.0)),
        (100, torch.float16, 16, Scoring(30.0, None, 50.0)),  # products that overflow an exponential
        (64, torch.float16, 8, Scoring(0.125)),
        (40, torch.bfloat16, 8, Scoring(0.3, 70, 3.0)),
        (512, torch.bfloat16, 8, Scoring(0.05, 40)),
        (64, torch.float16, 16, Scoring(0.125, 70, sinks=torch.tensor([3.0, -50, 0, 1, 2, 5]))),
    ],
)
ROUNDING = {torch.float16: 1e-3, torch.bfloat16: 8e-3}


def for_heads(scoring, heads, device):
    return scoring if scoring.sinks is None else replace(scoring, sinks=scoring.sinks[:heads].to(device))


@OTHER_KINDS
def test_step_attention_of_other_kinds(gpu, kernels, size, dtype, bits, scoring):
    lengths, scoring = [1, 65, 200], for_heads(scoring, 6, gpu)
    cache, table, contents = paged(lengths, 2, size, gpu)
    contents[1][:, 1] *= 1e-3  # values whose scales are below float16's normal range
    cache, contents = in_type(cache, table, contents, dtype, bits)
    queries, positions = torch.randn(3, 6, size, device=gpu).to(dtype), torch.tensor(lengths, device=gpu).int() - 1
    for make in (attention.DecodeAttention, kernels.decode_attention):
        got = make(positions, table)(queries, cache, scoring, None)
        for row, q, content in zip(got, queries, contents, strict=True):
            want = by_definition(q[None], content, scoring.window, scoring.scale, scoring.cap, scoring.sinks)
            assert error(row, want.flatten()) < ROUNDING[dtype]


@OTHER_KINDS
def test_prompt_attention_of_other_kinds(gpu, launch, size, dtype, bits, scoring):
    ranges, scoring = [(0, 5), (64, 200)], for_heads(scoring, 2, gpu)
    cache, table, contents = paged([stop for _, stop in ranges], 1, size, gpu)
    cache, contents = in_type(cache, table, contents, dtype, bits)
    spans = [Span(start, stop, pages.tolist()) for (start, stop), pages in zip(ranges, table, strict=True)]
    queries = [torch.randn(stop - start, 2, size, device=gpu).to(dtype) for start, stop in ranges]
    pairs = zip(queries, contents, strict=True)
    settings = scoring.window, scoring.scale, scoring.cap, scoring.sinks
    want = torch.cat([by_definition(q, content, *settings) for q, content in pairs])
    flash = partial(attention_flash.PrefillAttention, launch, flash=flash_by_its_manual if gpu.type == "cpu" else None)
    for make in (attention.PrefillAttention, flash):
        got = make(spans, gpu)(torch.cat(queries), cache, scoring, None)
        assert error(got, want.flatten(1)) < ROUNDING[dtype]
        if (
            scoring.cap or scoring.sinks is not None or size > 256
        ):  # a row has the same bits when the pages before it were cached
            rest = make([Span(128, 150, spans[1].pages)], gpu)(queries[1][64:86], cache, scoring, None)
            assert torch.equal(rest, got[69:91])


@pytest.mark.parametrize("dtype", ROUNDING)
def test_the_check_at_start_accepts_an_8_bit_cache_with_scores_as_large_as_qwens(gpu, launch, dtype):
    torch.manual_seed(0)
    cache, table, (content,) = paged([300], 1, 64, gpu)
    cache, _ = in_type(cache, table, [30 * content], dtype, 8)
    flash = partial(attention_flash.PrefillAttention, launch, flash=flash_by_its_manual if gpu.type == "cpu" else None)
    check = Comparison(replace(reference_backend(gpu, dtype, ""), prefill_attention=flash), compare=True)
    attend = check.backend.prefill_attention([Span(0, 300, table[0].tolist())], gpu)
    attend(30 * torch.randn(300, 2, 64, device=gpu).to(dtype), cache, Scoring(0.125), None)
    assert check.calls and not check.verdict.faults
