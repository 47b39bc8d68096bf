from dataclasses import replace
from functools import partial

import pytest
import torch
import triton.language as tl
from support import ptx
from support.matrices import ALL_WIDTHS, SYMMETRIC, quantized
from support.pocket import error

from cogmill.kernels import card, tiles
from cogmill.kernels.backend import triton_backend
from cogmill.kernels.layout import align, can_join, permuted
from cogmill.kernels.reference import matmul, unpack
from cogmill.kernels.reference.common import total
from cogmill.kernels.triton import dequantize as unpack_triton
from cogmill.kernels.triton import matmul as matmul_triton
from cogmill.model import graphs

MATRICES = {  # inputs, and the kind that `quantized` takes
    "4-bit g128": (896, (4, 128, True)),
    "4-bit g32": (256, (4, 32, False)),
    "4-bit g64, short last block": (576, (4, 64, True)),
    "4-bit g16": (128, (4, 16, True)),
    "4-bit g48, short last group": (200, (4, 48, True)),
    "4-bit no groups": (384, (4, 384, False)),
    "2-bit g64": (256, (2, 64, True)),
    "3-bit g128": (512, (3, 128, True)),
    "8-bit g32": (256, (8, 32, True)),
    "exl2, every width": (1056, ALL_WIDTHS),
    "exl2, one width": (256, [(5, 64, 1.0)]),
    SYMMETRIC: (224, SYMMETRIC),
    "fp8": (256, 128),
    "fp8 in blocks of 48": (90, 48),
}


@pytest.fixture(params=MATRICES)
def matrix(request, tmp_path, gpu):
    """The packed matrix, its input order, and the weights that it should hold, in that order."""
    source = quantized(tmp_path, gpu, *MATRICES[request.param])
    aligned = align(source, tiles.TILE)
    weight = source.dequantize()
    return (
        tiles.pack([aligned]),
        aligned.permutation,
        weight if aligned.permutation is None else aligned.permutation.place(weight),
    )


def test_packing_keeps_every_weight(matrix, gpu, launch):
    packed, _, weight = matrix
    assert torch.equal(unpack.dequantize(packed), weight)
    assert torch.equal(unpack_triton.dequantize(launch, packed), weight)


def test_a_matrix_splits_into_whole_tiles(matrix):
    packed, _, weight = matrix
    assert torch.equal(torch.cat([unpack.dequantize(part) for part in packed.split(1)]), weight)


def test_inline_ptx_unpacks_every_width(matrix, gpu, launch, monkeypatch):
    if gpu.type == "cpu":
        launch = replace(launch, card=replace(card.HOST, capability=80))
        monkeypatch.setattr(tl, "inline_asm_elementwise", ptx.inline_asm_elementwise)
    assert launch.card.ptx
    assert torch.equal(unpack_triton.dequantize(launch, matrix[0]), matrix[2])


@pytest.mark.parametrize(("rows", "step"), [(1, "decode"), (19, "decode"), (5, "prefill"), (70, "prefill")])
def test_packed_product_matches_its_reference(matrix, gpu, launch, rows, step):
    packed, _, weight = matrix
    x, bias = torch.randn(rows, weight.shape[1], device=gpu).half(), torch.randn(len(weight), device=gpu)
    x[:, 5] = 3e4  # as large as the inputs of real models' down_proj
    want = matmul.multiply(x, packed, bias)
    assert error(want[0], x.double() @ weight.double().T + bias) < 1e-6
    assert error(total(getattr(matmul_triton, step)(launch, x, packed, bias)), want[0]) < 5e-4


@pytest.mark.parametrize("kind", [*((bits, 128, False) for bits in (2, 3, 4, 8)), 128], ids=str)
@pytest.mark.parametrize("inline", [False, True])
def test_a_step_in_bfloat16_rounds_no_weight(tmp_path, gpu, launch, monkeypatch, kind, inline):
    if inline and gpu.type == "cpu":
        launch = replace(launch, card=replace(card.HOST, capability=80))
        monkeypatch.setattr(tl, "inline_asm_elementwise", ptx.inline_asm_elementwise)
    source = quantized(tmp_path, gpu, 128, kind, outputs=128)
    source, x = replace(source, scales=torch.ones_like(source.scales)), torch.randn(2, 128, device=gpu).bfloat16()
    got = matmul_triton.decode(launch, x, tiles.pack([align(source, tiles.TILE)]), None)
    assert error(got[0], x.double() @ source.dequantize().double().T) < 1e-5


@pytest.mark.parametrize("kind", [(4, 128, False), (8, 32, True), ALL_WIDTHS, 128, None], ids=str)
def test_products_take_bfloat16_inputs_that_float16_cannot_hold(tmp_path, gpu, launch, kind):
    weight = torch.randn(128, 256, device=gpu).bfloat16()
    if kind is not None:
        weight = tiles.pack([align(quantized(tmp_path, gpu, 256, kind, outputs=128), tiles.TILE)])
    x = (1e6 * torch.randn(launch.tuning.dense_rows, 256, device=gpu)).bfloat16()
    want, long = matmul.multiply(x, weight, None)[0], matmul_triton.prefill(launch, x, weight, None)[0]
    assert error(long, want) < 3e-3  # the weights are rounded to bfloat16
    assert error(total(matmul_triton.decode(launch, x[:3], weight, None)), want[:3]) < 3e-3
    assert error(matmul_triton.prefill(launch, x[:3], weight, None)[0], long[:3]) < 1e-6


@pytest.mark.parametrize(("rows", "step"), [(1, "decode"), (70, "decode"), (33, "prefill"), (400, "prefill")])
@pytest.mark.parametrize("inputs", [512, 200])
def test_plain_product_matches_its_reference(gpu, launch, rows, step, inputs):
    x, weight = torch.randn(rows, inputs, device=gpu).half(), torch.randn(128, inputs, device=gpu).half()
    bias = torch.randn(128, device=gpu)
    got = total(getattr(matmul_triton, step)(launch, x, weight, bias))
    assert error(got, matmul.multiply(x, weight, bias)[0]) < 1e-5


def test_a_step_splits_its_inputs_and_the_head_does_not(tmp_path, gpu, launch):
    packed = tiles.pack([align(quantized(tmp_path, gpu, 896, (4, 128, False)), tiles.TILE)])
    x = torch.randn(2, 896, device=gpu).half()
    assert len(matmul_triton.decode(launch, x, packed, None)) == 3
    assert len(matmul_triton.head(launch, x, packed, None)) == 1


@pytest.mark.parametrize("rows", graphs.PROMPT_SIZES)
def test_a_short_prompt_has_a_program_for_nearly_every_multiprocessor(rows):
    h100, columns = card.Card(132, 227 * 1024, 90), 4096  # a 7B's narrowest matrices
    tile = matmul_triton.prompt_tile(h100, rows, columns)
    assert rows // tile.height * columns // tile.width >= 128 and rows % tile.height == 0


def test_exl2_parts_with_different_widths_run_as_one_matrix(tmp_path, gpu, launch):
    order, mixes = torch.randperm(512), [[(4, 64, 0.1), (3, 64, 0.9)], [(8, 32, 0.3), (5, 32, 0.7)], [(2, 128, 1)]]
    sources = [
        quantized(tmp_path, gpu, 512, mix, order, outputs) for mix, outputs in zip(mixes, (256, 128, 128), strict=True)
    ]
    parts = [align(source, tiles.TILE) for source in sources]
    assert can_join(parts)
    assert not can_join([parts[0], align(quantized(tmp_path, gpu, 512, mixes[0]), tiles.TILE)])
    x = torch.randn(3, 512, device=gpu).half()
    want = x.float() @ torch.cat([source.dequantize() for source in sources]).float().T
    for multiply in (matmul.multiply, partial(matmul_triton.decode, launch)):
        assert error(total(multiply(permuted(x, parts[0].permutation), tiles.pack(parts), None)), want) < 1e-5


def test_a_long_prompt_takes_the_dense_route_to_the_same_product(tmp_path, gpu, launch):
    packed = tiles.pack([align(quantized(tmp_path, gpu, 256, (4, 128, False)), tiles.TILE)])
    x = torch.randn(launch.tuning.dense_rows + 5, 256, device=gpu).half()
    assert error(matmul_triton.prefill(launch, x, packed, None), matmul.multiply(x, packed, None)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [(4, 128, True), (3, 32, True), ALL_WIDTHS, 128], ids=str)
@pytest.mark.parametrize(("step", "counts"), [("decode", (1, 8, 16, 32, 96)), ("prefill", (1, 100, 200, 383, 2048))])
def test_a_row_has_the_same_bits_at_any_height(tmp_path, kind, step, counts):
    multiply = getattr(triton_backend(torch.device("cuda", 0), torch.half), step).multiply
    packed = tiles.pack([align(quantized(tmp_path, torch.device("cuda"), 4096, kind, outputs=1024), tiles.TILE)])
    x = torch.randn(max(counts), packed.blocks * tiles.TILE, device="cuda").half()
    rows = [total(multiply(x[:count], packed, None))[0] for count in counts]
    assert all(torch.equal(row, rows[0]) for row in rows)


@pytest.mark.parametrize(
    ("kind", "bound"), [((4, 128, True), 1.025), ((4, 32, True), 1.1), ([(3, 64, 0.4), (2, 64, 0.6)], 1.1)]
)
def test_packed_weights_take_little_more_room_than_the_file(tmp_path, kind, bound):
    packed = tiles.pack([align(quantized(tmp_path, torch.device("cpu"), 4096, kind), tiles.TILE)])
    held = sum(tensor.nbytes for tensor in vars(packed).values() if isinstance(tensor, torch.Tensor))
    assert held < bound * next(tmp_path.iterdir()).stat().st_size
