"""The norm, the activation, RoPE and adapters: each kernel aweightt its reference."""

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
from cogmill.kernels.triton import activation as gate_triton
from cogmill.kernels.triton import lora as lora_triton
from cogmill.kernels.triton import norm as norm_triton
from cogmill.kernels.triton import rope as rotate_triton

both_routes = pytest.mark.parametrize("step", ["decode", "prefill"])


@both_routes
@pytest.mark.parametrize("splits", [0, 3])
@pytest.mark.parametrize("permuted", [False, True])
def test_add_norm(gpu, step, splits, permuted):
    residual, weight = torch.randn(3, 200, device=gpu), torch.rand(3, 200, device=gpu)
    residual[1, 7] = 3e5  # beyond float16
    planes = torch.randn(splits, 3, 256, device=gpu) if splits else None
    gather = torch.cat([torch.randperm(200), torch.zeros(56)]).int().to(gpu)
    order = Permutation(gather, gather[:200].argsort().int()) if permuted else None
    adapters = torch.tensor([2, 0, 1], dtype=torch.int32, device=gpu) if permuted else None
    reference_residual = residual.clone()
    got = getattr(norm_triton, step)(residual, planes, weight, adapters, 1e-5, order, torch.half)
    want = norm.add_norm(reference_residual, planes, weight, adapters, 1e-5, order, torch.half)
    assert error(got, want) < 1e-4
    assert torch.equal(residual, reference_residual)


@both_routes
def test_gate_saturates_where_float16_ends(gpu, step):
    planes = torch.randn(2, 3, 768, device=gpu)
    planes[0, 2, 0], planes[0, 2, 384], planes[0, 2, 1] = 900, -900, -900
    got, want = (op(planes, 300, torch.half) for op in (getattr(gate_triton, step), gate.gate))
    assert error(got[:2], want[:2]) < 1e-4
    assert got[2, :2].tolist() == want[2, :2].tolist() == [-65504, 0]


@both_routes
@pytest.mark.parametrize(("size", "normed"), [(64, False), (100, False), (32, True)])
def test_rotate(gpu, step, size, normed):
    weight = torch.rand(2, size, device=gpu) if normed else None
    heads = Heads(3, key_column=384, value_column=512, norm_weight=weight, eps=1e-6)
    planes, cos_sin = torch.randn(2, 3, 640, device=gpu), torch.randn(3, 2, size // 2, device=gpu)
    slots = torch.tensor([70, 2, 5], dtype=torch.int32, device=gpu)
    caches = [torch.ones(128, 2, 1, size, dtype=torch.half, device=gpu) for _ in range(2)]
    got = getattr(rotate_triton, step)(planes, heads, cos_sin, slots, KVCache(caches[0]))
    assert error(got, rotate.rotate(planes, heads, cos_sin, slots, KVCache(caches[1]))) < 1e-4
    assert error(caches[0], caches[1]) < 1e-4


@both_routes
@pytest.mark.parametrize("case", adapters.CASES)
def test_add_lora(gpu, step, case):
    site, rows, _ = adapters.random_pool(*case, 328, [torch.float16], gpu)
    x, base = torch.randn(7, 328, device=gpu).half(), torch.randn(2, 7, 384, device=gpu)
    got, want, alone = base.clone(), base.clone(), base[:, 4:5].clone()
    getattr(lora_triton, step)(got, x, site, rows)
    lora.add_lora(want, x, site, rows)
    assert error(total(got) - total(base), total(want) - total(base)) < 2e-4
    assert torch.equal(got[:, 1], base[:, 1])
    getattr(lora_triton, step)(alone, x[4:5].clone(), site, adapters.one_row(rows, 4))
    assert torch.equal(alone, got[:, 4:5])
