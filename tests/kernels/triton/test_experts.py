from dataclasses import replace

import pytest
import torch
from support import recorded_graphs
from support.mixtures import COUNT, KINDS, adapters_for, mixture, step
from support.pocket import error

from cogmill.kernels.backend import triton_backend
from cogmill.kernels.experts import Router, stack_experts
from cogmill.kernels.reference import experts as reference
from cogmill.kernels.reference.lora import add_expert_lora
from cogmill.kernels.tiles import TiledLayout
from cogmill.kernels.triton.routing import route

WITH_SHARED = Router(2, normalize=False, shared_column=64)


@pytest.fixture(autouse=True)
def _spoilt_buffers(monkeypatch):
    """A value that is read before it is written ruins the result."""

    def spoilt(tensor, *shape, dtype=None, device=None):
        dtype = dtype or tensor.dtype
        return tensor.new_full(shape, torch.nan if dtype.is_floating_point else 127, dtype=dtype, device=device)

    monkeypatch.setattr(torch.Tensor, "new_empty", spoilt)


@pytest.mark.parametrize(
    ("rows", "count", "top_k", "height", "normalize"),
    [(1, 128, 8, 8, True), (25, 12, 6, 8, False), (70, 2, 2, 64, True)],
)
def test_every_choice_is_in_one_tile_of_its_expert(gpu, launch, rows, count, top_k, height, normalize):
    logits, router = torch.randn(2, rows, 256, device=gpu).round(decimals=1), Router(top_k, normalize)  # with ties
    routes = route(launch, logits, router, count, height, block=128)
    chosen, weights = reference.route(logits.sum(0)[:, :count], router)
    assert torch.equal(routes.chosen.long(), chosen) and error(routes.weights, weights) < 1e-6
    tiles = zip(routes.tiles.owners.tolist(), routes.tiles.pairs.tolist(), strict=True)
    placed = [(pair, owner) for owner, pairs in tiles if owner != -1 for pair in pairs if pair != -1]
    assert sorted(placed) == list(enumerate(chosen.flatten().tolist()))
    assert (routes.tiles.owners >= 0).sum() == (-(-chosen.flatten().bincount() // height)).sum()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_finite_still_choose_real_experts(gpu, launch):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf], device=gpu)[None, :, None].repeat(1, 1, 128)
    assert route(launch, logits, Router(3, normalize=True), 5, 8, block=128).chosen.tolist() == [[0, 1, 2]] * 3


@pytest.mark.parametrize(
    ("name", "rows", "kind"), [*(("decode", 1, kind) for kind in KINDS), ("prefill", COUNT, "every expert different")]
)
def test_a_mixture_matches_its_reference(tmp_path, gpu, kernels, name, rows, kind):
    experts = stack_experts(TiledLayout(torch.half), mixture(tmp_path, gpu, kind))
    x, logits, shared = step(rows + 1, experts, torch.half)
    logits[0, 1:, :COUNT] += 9 * torch.eye(COUNT, device=gpu)[-rows:]  # a prompt takes every expert
    arguments = x[1:], logits[:, 1:].contiguous(), WITH_SHARED, experts, shared[:, 1:].contiguous()
    assert error(getattr(kernels, name).mix(*arguments), reference.mix(*arguments)) < 1e-3


@pytest.mark.parametrize("kind", ["plain", "4-bit"])
def test_an_expert_with_more_rows_than_a_tile_holds(tmp_path, gpu, kernels, kind):
    experts = stack_experts(TiledLayout(torch.bfloat16), mixture(tmp_path, gpu, kind))
    x, logits, _ = step(11, experts, torch.bfloat16)
    logits[:, :, 3] = 9
    arguments = x, logits, Router(1, normalize=True), experts, None
    assert error(kernels.decode.mix(*arguments), reference.mix(*arguments)) < 5e-3


@pytest.mark.parametrize(("name", "rows", "kind"), [("decode", 3, "act-order"), ("prefill", 4, "plain")])
def test_adapters_on_experts_match_their_reference(tmp_path, gpu, kernels, name, rows, kind):
    """The rows take no adapter, one with DoRA, one without, and one that leaves the experts alone."""
    experts = stack_experts(TiledLayout(torch.half), mixture(tmp_path, gpu, kind))
    (x, logits, _), router, ops = step(rows, experts, torch.half), Router(2, normalize=True), getattr(kernels, name)
    got = ops.mix(x, logits, router, experts, None, adapters_for(experts, rows, ops.add_expert_lora))
    want = reference.mix(x, logits, router, experts, None, adapters_for(experts, rows, add_expert_lora))
    plain = reference.mix(x, logits, router, experts, None)
    assert error(got, want) < 1e-3 and [torch.equal(want[0, n], plain[0, n]) for n in range(3)] == [True, False, False]


def test_a_step_uses_nothing_of_the_other_experts(tmp_path, gpu, kernels):
    matrices = mixture(tmp_path, gpu, "fp8")
    spoilt = [[replace(matrix, scales=matrix.scales * torch.nan) for matrix in expert] for expert in matrices]
    whole, part = (stack_experts(TiledLayout(torch.half), each) for each in (matrices, [*matrices[:2], *spoilt[2:]]))
    x, logits, _ = step(1, whole, torch.half)  # which takes the first two
    want, got = (kernels.decode.mix(x, logits, Router(2, normalize=True), experts, None) for experts in (whole, part))
    assert torch.equal(got, want) and whole.count == COUNT


def test_a_graph_routes_anew_at_each_replay(tmp_path, gpu, kernels, monkeypatch):
    if gpu.type == "cpu":
        recorded_graphs.install(monkeypatch)
    experts = stack_experts(TiledLayout(torch.half), mixture(tmp_path, gpu, "plain"))
    (x, logits, _), router = step(1, experts, torch.half), Router(1, normalize=True)
    first, graph = kernels.decode.mix(x, logits, router, experts, None), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kernels.decode.mix(x, logits, router, experts, None)
    logits[:, :, COUNT - 1] = 9
    graph.replay()
    assert torch.equal(y, kernels.decode.mix(x, logits, router, experts, None)) and error(y, first) > 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["decode", "prefill"])
def test_a_row_has_the_same_bits_in_any_batch(tmp_path, kind, name):
    mix = getattr(triton_backend(torch.device("cuda", 0), torch.half), name).mix
    experts = stack_experts(TiledLayout(torch.half), mixture(tmp_path, torch.device("cuda"), kind))
    x, logits, shared = step(500, experts, torch.half)
    want = mix(x, logits, WITH_SHARED, experts, shared)
    for count in (1, 9, 17, 33, 200):
        planes = (each[:, -count:].contiguous() for each in (logits, shared))
        assert torch.equal(mix(x[-count:], next(planes), WITH_SHARED, experts, next(planes)), want[:, -count:])
