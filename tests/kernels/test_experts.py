"""Mixtures of experts on each backend, against plain arithmetic in float64."""

import pytest
import torch
from support.mixtures import KINDS, expected, mixture, step
from support.pocket import error

from cogmill.kernels.backend import cpu_backend, reference_backend
from cogmill.kernels.cpu import library
from cogmill.kernels.experts import Router, stack_experts
from cogmill.kernels.tiles import TiledLayout


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["reference", "cpu", "no compiler"])
def test_a_mixture_gives_its_experts_weighted_sum_whatever_the_batch(tmp_path, monkeypatch, kind, backend):
    if backend == "no compiler":
        monkeypatch.setattr(library, "library", lambda: None)
    own = reference_backend(torch.device("cpu"), torch.half, "") if backend == "reference" else cpu_backend()
    layout, mix, dtype = own.layout, own.decode.mix, own.dtype
    matrices = mixture(tmp_path, torch.device("cpu"), kind)
    experts = stack_experts(layout, matrices)
    for router in (Router(2, normalize=True), Router(3, normalize=False, shared_column=64)):
        x, logits, shared = step(21, experts, dtype)
        if backend == "cpu":  # whose products are one plane
            logits, shared = logits.sum(0, keepdim=True), shared.sum(0, keepdim=True)
        got = mix(x, logits, router, experts, shared)
        assert error(got[0, :, : x.shape[1]], expected(x, logits, router, matrices, shared)) < 1e-3
        for rows in (slice(0, 1), slice(7, 12), slice(20, 21)):
            assert torch.equal(mix(x[rows], logits[:, rows], router, experts, shared[:, rows]), got[:, rows])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "every expert different"])
def test_experts_that_were_quantized_alike_take_one_launch(tmp_path, kind):
    experts = stack_experts(TiledLayout(torch.half), mixture(tmp_path, torch.device("cpu"), kind))
    assert len(experts.gate_up.stacks) == len(experts.down.stacks) == 1
