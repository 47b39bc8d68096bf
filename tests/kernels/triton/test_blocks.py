"""Block-quantized matrices in the GPU's layout, against the weights that llama.cpp's package reads from them."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl
from support import ptx
from support.matrices import BLOCK_KINDS, awkward_inputs, block_quantized
from support.pocket import error

from cogmill.kernels import card
from cogmill.kernels.experts import Router, stack_experts
from cogmill.kernels.layout import SideBySide, permuted
from cogmill.kernels.reference import experts, matmul, unpack
from cogmill.kernels.reference.common import total
from cogmill.kernels.triton import dequantize
from cogmill.model.layers.linear import Linear, Projection


@pytest.fixture(params=BLOCK_KINDS)
def matrix(request, gpu, kernels):
    """The packed matrix, its input order and its exact weights."""
    source, want = block_quantized(request.param, gpu, awkward_inputs(request.param), 256)
    assert torch.equal(source.dequantize(torch.float32), want)
    prepared = kernels.layout.prepare(source)
    return kernels.layout.pack([prepared]), prepared.permutation, want


def test_packing_keeps_every_weight_to_float16(matrix, gpu, launch, monkeypatch):
    packed, _, want = matrix
    weights, inputs = unpack.dequantize(packed), want.shape[1]
    assert error(weights[:, :inputs], want) < 1e-3 and not weights[:, inputs:].any()
    assert torch.equal(unpack.dequantize(packed[128:256]), weights[128:])
    if gpu.type == "cpu":  # the products and the embedding, below, take the form that has no inline PTX
        launch = replace(launch, card=replace(card.HOST, capability=80))
        monkeypatch.setattr(tl, "inline_asm_elementwise", ptx.inline_asm_elementwise)
    assert torch.equal(dequantize.dequantize(launch, packed), weights)


def test_a_product_and_an_embedding_match_their_references(matrix, gpu, kernels):
    packed, permutation, want = matrix
    x, bias = torch.randn(3, want.shape[1], device=gpu).half(), torch.randn(len(want), device=gpu)
    got = total(kernels.decode.multiply(permuted(x, permutation), packed, bias))
    assert error(got, matmul.multiply(permuted(x, permutation), packed, bias)[0]) < 1e-5
    assert error(got, x.float() @ want.T + bias) < 1e-3
    tokens = torch.tensor([255, 0, 131], dtype=torch.int32, device=gpu)
    rows = kernels.decode.embed(packed, tokens, want.shape[1])
    assert torch.equal(rows, matmul.embed(packed, tokens, want.shape[1])) and error(rows, want[tokens]) < 1e-3


@pytest.mark.parametrize(("step", "rows"), [("decode", 2), ("prefill", 40), ("prefill", 384)])
def test_parts_of_different_kinds_fill_one_product(gpu, kernels, step, rows):
    matrices = [block_quantized(name, gpu, 512, outputs) for name, outputs in [("Q4_K", 128), ("Q6_K", 100)]]
    matrices.append((plain := torch.randn(128, 512, device=gpu).half() / 20, plain.float()))
    biases = [torch.randn(len(want)) for _, want in matrices]
    linear = Linear(kernels, [Projection(source, bias) for (source, _), bias in zip(matrices, biases, strict=True)])
    x, weights = torch.randn(rows, 512, device=gpu).half(), []
    ops = getattr(kernels, step)
    spy = replace(ops, multiply=lambda x, weight, bias: weights.append(weight) or ops.multiply(x, weight, bias))
    y = total(linear(spy, x, None))
    assert [type(weight) for weight in weights] == [SideBySide]
    for start, (_, want), bias in zip(linear.starts, matrices, biases, strict=True):
        assert error(y[:, start : start + len(want)], x.float() @ want.T + bias.to(gpu)) < 1e-3
    assert error(y, linear(replace(ops, multiply=matmul.multiply), x, None)[0]) < 1e-5


@pytest.mark.parametrize(("gate_up", "down", "inner"), [("Q4_K", "Q6_K", 256), ("MXFP4", "NVFP4", 80)])
def test_experts(gpu, kernels, gate_up, down, inner):
    def expert(n):
        shapes = [(gate_up, 256, inner + n), (gate_up, 256, inner + 8 + n), (down, inner, 256 + n)]  # each its own seed
        return [
            block_quantized(name, gpu, inputs, outputs)[0].rows(0, 256 if name == down else inner)
            for name, inputs, outputs in shapes
        ]

    stacked, router = stack_experts(kernels.layout, map(expert, range(3))), Router(2, normalize=True)
    x, logits = torch.randn(2, 256, device=gpu).half(), torch.randn(1, 2, 128, device=gpu)
    got = kernels.decode.mix(x, logits, router, stacked, None)
    assert error(total(got), total(experts.mix(x, logits, router, stacked, None))) < 1e-3


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_products_take_bfloat16_inputs(gpu, kernels, name):
    source, want = block_quantized(name, gpu, 256, 128)
    x = (1e6 * torch.randn(2, 256, device=gpu)).bfloat16()
    got = kernels.decode.multiply(x, kernels.layout.pack([kernels.layout.prepare(source)]), None)
    assert error(total(got), x.float() @ want.T) < 3e-3  # the weights are rounded to bfloat16
