"""Products in C against float64, and each row alone against the same row in a batch."""

import pytest
import torch
from support import pocket
from support.matrices import ALL_WIDTHS, BLOCK_KINDS, SYMMETRIC, awkward_inputs, block_quantized, fp8, quantized

from cogmill.formats.quantized import FP8_UNIT
from cogmill.kernels.cpu import matmul
from cogmill.kernels.cpu.layout import Form, PackedLayout
from cogmill.kernels.layout import SideBySide, permuted

CPU = torch.device("cpu")
ROWS = [*range(1, 14), 64, 65, 129]  # each path of the product, and both sides of its longest run
ROUNDING = (Form.INTEGERS, Form.BYTE_TABLE)


def packed(matrix):
    prepared = PackedLayout().prepare(matrix)
    return PackedLayout().pack([prepared]), getattr(prepared, "permutation", None)


def rounded(x, weight):
    """The inputs that the product sees: in each group, whole multiples of 1/32,512 of the largest."""
    if weight.form not in ROUNDING:
        return x.double()
    groups = x.view(len(x), weight.scales.shape[1], -1)
    tops = groups.abs().amax(2, keepdim=True)
    return ((groups * (torch.tensor(32512.0) / tops)).round().double() * tops / 32512).flatten(1)


def exact(matrix):
    """A `Quantized` matrix's weights, with no rounding to float16."""
    group = torch.repeat_interleave(matrix.sizes)
    return ((matrix.codes.double() - matrix.zeros[group]) * matrix.scales[group])[matrix.order.argsort()].T


def check(matrix, dense, form):
    (weight, order), x = packed(matrix), torch.randn(135, dense.shape[1])
    x[:, ::97] *= 30  # as the outliers of real inputs
    inputs, placed = permuted(x, order), dense.double() if order is None else order.place(dense.double())
    whole = matmul.multiply(inputs, weight, None)[0]
    assert weight.form == form
    assert pocket.error(whole, rounded(inputs, weight) @ placed.T) < 1e-6
    assert pocket.error(whole, x.double() @ dense.double().T) < 1e-4
    for rows in ROWS:
        assert torch.equal(matmul.multiply(inputs[5 : 5 + rows], weight, None)[0], whole[5 : 5 + rows]), rows
    return weight


@pytest.mark.parametrize(
    "kind",
    [(4, 128, True), (4, 48, True), (3, 32, False), (2, 64, True), (8, 128, True), SYMMETRIC, ALL_WIDTHS],
    ids=str,
)
def test_integer_products(kernels, tmp_path, kind):
    matrix = quantized(tmp_path, CPU, 1056 if kind == ALL_WIDTHS else 576, kind, outputs=192)
    check(matrix, exact(matrix), Form.INTEGERS)


@pytest.mark.parametrize("name", BLOCK_KINDS)
def test_block_quantized_products_and_embeddings(kernels, name):
    matrix, want = block_quantized(name, CPU, awkward_inputs(name), 128)
    table = Form.BYTE_TABLE if all(value == int(value) for value in matrix.kind.table) else Form.FLOAT_TABLE
    weight, tokens = check(matrix, want, table if matrix.kind.table else Form.INTEGERS), torch.tensor([127, 0, 70])
    assert torch.equal(matmul.embed(weight, tokens.int(), weight.inputs)[:, : want.shape[1]], want[tokens])


@pytest.mark.parametrize(("inputs", "block"), [(576, 128), (301, 301)])
def test_fp8_products(kernels, inputs, block):
    matrix = fp8(CPU, inputs, 192, block)
    scales = matrix.scales.repeat_interleave(matrix.sizes, 0).double() / FP8_UNIT
    check(matrix, (matrix.codes.view(torch.float8_e4m3fn).double() * scales).T, Form.FP8)


@pytest.mark.parametrize("inputs", [5, 128, 301])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1), (torch.float16, 1e-6), (torch.bfloat16, 1e9)])
def test_plain_products(kernels, inputs, dtype, size):
    weight = (torch.randn(192, inputs) * size).to(dtype)
    check(weight, weight, Form.FLOAT16 if dtype == torch.float16 else Form.BFLOAT16)


def test_kinds_side_by_side_with_a_bias(kernels):
    (first, _), (second, _) = (packed(block_quantized(name, CPU, 256, 128)[0]) for name in ("Q4_K", "Q6_K"))
    x, bias, both = torch.randn(3, 256), torch.randn(256), SideBySide((first, second), (slice(128), slice(128, 256)))
    apart = torch.cat([matmul.multiply(x, part, None) for part in both.parts], 2)
    assert torch.equal(matmul.multiply(x, both, bias), apart + bias)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("size", [1e-20, -1.0, 1.0, 1e20])
def test_the_largest_sums_do_not_overflow(kernels, tmp_path, rows, size):
    matrix = quantized(tmp_path, CPU, 256, (8, 128, False), outputs=64)
    matrix.codes[:, ::2], matrix.codes[:, 1::2] = 255, 0
    x = torch.full((rows, 256), size)
    torch.testing.assert_close(
        matmul.multiply(x, packed(matrix)[0], None)[0].double(), x.double() @ exact(matrix).T, rtol=1e-6, atol=0
    )


def test_zeros_give_zeros_and_a_fault_spoils_its_own_row_alone(kernels):
    weight, x = packed(block_quantized("Q4_0", CPU, 192, 64)[0])[0], torch.randn(5, 192)
    x[0], x[1], x[2, 40], x[3, 191] = 0, 1e-42, torch.nan, -torch.inf
    y = matmul.multiply(x, weight, None)[0]
    assert not y[:2].any() and not y[2:4].isfinite().any() and y[4].isfinite().all()


def test_an_exl2_matrix_keeps_its_narrow_codes_narrow(kernels, tmp_path):
    matrix = quantized(tmp_path, CPU, 2048, [(8, 32, 0.05), (4, 128, 0.45), (3, 128, 0.5)], outputs=64)
    assert packed(matrix)[0].codes.nbytes < 1.04 * int((matrix.bits * matrix.sizes).sum()) * 64 / 8
