"""The norm, the activation, RoPE and adapters: each kernel against its reference."""

import pytest
import torch
from support import adapters
from support.pocket import error

from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Heads
from cogmill.kernels.reference import activation as gate
from cogmill.kernels.reference import lora, norm
from cogmill.kernels.reference import rope as rotate
from cogmill.kernels.reference.common import total

both_routes = pytest.mark.parametrize("step", ["decode", "prefill"])


@both_routes
@pytest.mark.parametrize("splits", [0, 3])
@pytest.mark.parametrize("permuted", [False, True])
def test_add_norm(gpu, kernels, step, splits, permuted):
    residual, weight = torch.randn(3, 200, device=gpu), torch.rand(3, 200, device=gpu)
    residual[1, 7] = 3e5  # beyond float16
    planes = torch.randn(splits, 3, 256, device=gpu) if splits else None
    gather = torch.cat([torch.randperm(200), torch.zeros(56)]).int().to(gpu)
    order = Permutation(gather, gather[:200].argsort().int()) if permuted else None
    adapters = torch.tensor([2, 0, 1], dtype=torch.int32, device=gpu) if permuted else None
    reference_residual = residual.clone()
    got = getattr(kernels, step).add_norm(residual, planes, weight, adapters, 1e-5, order, torch.half)
    want = norm.add_norm(reference_residual, planes, weight, adapters, 1e-5, order, torch.half)
    assert error(got, want) < 1e-4
    assert torch.equal(residual, reference_residual)


@both_routes
@pytest.mark.parametrize("saved", [False, True])
def test_add_norm_with_a_norm_on_the_update(gpu, kernels, step, saved):
    residual, planes = torch.randn(3, 200, device=gpu), 50 * torch.randn(2, 3, 256, device=gpu)
    adapters, update_weight = torch.tensor([2, 0, 1], device=gpu).int(), torch.rand(3 if saved else 1, 200, device=gpu)
    arguments = planes, torch.rand(1, 200, device=gpu), adapters, 1e-5, None, torch.bfloat16, update_weight
    update = torch.rms_norm(planes.sum(0)[:, :200], [200], eps=1e-5) * update_weight[adapters if saved else 0]
    ours, theirs = residual.clone(), residual.clone()
    assert error(getattr(kernels, step).add_norm(ours, *arguments), norm.add_norm(theirs, *arguments)) < 1e-3
    assert max(error(ours, residual + update), error(theirs, residual + update)) < 1e-6


@both_routes
def test_gate_with_gelu(gpu, kernels, step):
    planes = 4 * torch.randn(1, 3, 768, device=gpu)
    want = torch.nn.functional.gelu(planes[0, :, :300], approximate="tanh") * planes[0, :, 384:684]
    for op in (getattr(kernels, step).gate, gate.gate):
        assert error(op(planes, 300, torch.float32, "gelu_pytorch_tanh"), want) < 1e-6


@both_routes
def test_gate_saturates_where_float16_ends(gpu, kernels, step):
    planes = torch.randn(2, 3, 768, device=gpu)
    planes[0, 2, 0], planes[0, 2, 384], planes[0, 2, 1] = 900, -900, -900
    got, want = (op(planes, 300, torch.half) for op in (getattr(kernels, step).gate, gate.gate))
    assert error(got[:2], want[:2]) < 1e-4
    assert got[2, :2].tolist() == want[2, :2].tolist() == [-65504, 0]


@both_routes
@pytest.mark.parametrize(
    ("size", "pairs", "normed", "bits"),
    [(64, 32, False, 16), (100, 50, False, 16), (32, 16, True, 16), (100, 17, True, 16), (128, 48, False, 8)],
)
def test_rotate(gpu, kernels, step, size, pairs, normed, bits):
    weight = torch.rand(2, size, device=gpu) if normed else None
    offset = torch.randn(1, size, device=gpu)
    heads = Heads(3, key_column=384, value_column=512, norm_weight=weight, eps=1e-6, key_offset=offset)
    planes, cos_sin = torch.randn(2, 3, 640, device=gpu), torch.randn(3, 2, pairs, device=gpu)
    planes[:, 1, 512:] = 0  # a head with no largest channel
    slots = torch.tensor([70, 2, 5], dtype=torch.int32, device=gpu)
    ours, theirs = (KVCache.allocate(2, 1, size, torch.half, gpu, bits).blank() for _ in range(2))
    got = getattr(kernels, step).rotate(planes, heads, cos_sin, slots, ours)
    assert error(got, rotate.rotate(planes, heads, cos_sin, slots, theirs)) < 1e-4
    if bits == 16:
        assert error(ours.data, theirs.data) < 1e-4
    else:  # a card's division is not exact, so a tie may fall the other way
        assert error(ours.scales, theirs.scales) < 1e-4
        assert (ours.data.int() - theirs.data.int()).abs().sum() <= (3 if gpu.type == "cuda" else 0)


@both_routes
@pytest.mark.parametrize("case", adapters.CASES)
def test_add_lora(gpu, kernels, monkeypatch, step, case):
    monkeypatch.setattr(torch, "empty", lambda *shape, **kind: torch.full(shape, torch.nan, **kind))  # stale scratch
    site, rows, _ = adapters.random_pool(*case, 328, [torch.float16], gpu)
    x, base = torch.randn(7, 328, device=gpu).half(), torch.randn(2, 7, 384, device=gpu)
    add_lora = getattr(kernels, step).add_lora
    got, want = add_lora(base.clone, x, site, rows), lora.add_lora(base.clone, x, site, rows)
    assert error(total(got) - total(base), total(want) - total(base)) < 2e-4
    assert torch.equal(got[:, 1], base[:, 1])
    alone = add_lora(base[:, 4:5].clone, x[4:5].clone(), site, adapters.one_row(rows, 4))
    assert torch.equal(alone, got[:, 4:5])
