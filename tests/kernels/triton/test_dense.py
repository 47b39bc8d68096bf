"""A long prompt's products, and the launch settings that must leave every bit as it is."""

from dataclasses import replace

import pytest
import torch
from support.matrices import ALL_WIDTHS, quantized
from support.pocket import error

from cogmill.kernels import tiles
from cogmill.kernels.backend import triton_backend
from cogmill.kernels.card import Card
from cogmill.kernels.layout import align
from cogmill.kernels.reference import matmul
from cogmill.kernels.triton import dense
from cogmill.kernels.tuning import Tile, Tuning


def prefill(gpu, **settings):
    return triton_backend(gpu, torch.half, Tuning(dense_rows=8, **settings)).prefill


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
@pytest.mark.parametrize("inputs", [128, 72])
@pytest.mark.parametrize("by_tma", [False, True])
def test_the_gate_in_a_product_has_the_bits_of_the_two_apart(gpu, launch, activation, inputs, by_tma):
    if by_tma and 0 < launch.card.capability < 90:
        pytest.skip("this card has no TMA")
    x, weight = (torch.randn(rows, inputs, device=gpu).half() / 2 for rows in (130, 512))
    if gpu.type == "cpu":  # where BLAS orders a tile's sums by its shape, so they must be exact
        x, weight = (each.mul(16).round().div(16) for each in (x, weight))
    bias, ops = torch.randn(512, device=gpu), prefill(gpu, tensor_memory_access=by_tma)
    planes, fused = ops.multiply(x, weight, bias), ops.multiply_and_gate(x, weight, bias, 200, activation)
    assert error(planes, matmul.multiply(x, weight, bias)) < 1e-5
    assert error(fused, matmul.multiply_and_gate(x, weight, bias, 200, activation)) < 1e-4
    assert torch.equal(fused, ops.gate(planes, 200, torch.half, activation))


@pytest.mark.parametrize("kind", [(4, 128, False), ALL_WIDTHS], ids=str)
def test_a_kept_copy_takes_the_place_of_the_packed_words(tmp_path, gpu, kernels, kind):
    packed = tiles.pack([align(quantized(tmp_path, gpu, 256, kind, outputs=256), tiles.TILE)])
    kept = replace(packed, dense=kernels.dequantize(packed), words=torch.zeros_like(packed.words))
    x, ops = torch.randn(9, 256, device=gpu).half(), prefill(gpu, kept_rows=4)
    assert torch.equal(ops.multiply(x, kept, None), ops.multiply(x, packed, None))
    assert error(ops.multiply(x[:4], kept, None), ops.multiply(x[:4], packed, None)) < 1e-6
    assert error(ops.multiply(x[:3], kept, None), ops.multiply(x[:3], packed, None)) > 0.5


def test_a_grid_that_is_smaller_than_the_card_takes_smaller_tiles(launch):
    h100 = replace(launch, card=Card(132, 227 * 1024, 90))
    assert dense.tile_for(h100, 512, 3584) == Tile(128, 128)  # Qwen's o and down, beside a running stream
    assert dense.tile_for(h100, 2048, 3584).height == 256
