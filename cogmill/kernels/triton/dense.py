"""A long prompt's products, which take 16-bit weights.

The inputs are walked in the same order as in `matmul.py`, with one accumulator, so a row gets the same sums here as in
a short prompt.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cogmill.formats.config.architectures import Activation
from cogmill.kernels.triton.activation import gated
from cogmill.kernels.triton.common import dot, narrow, wait
from cogmill.kernels.triton.launch import Launcher
from cogmill.kernels.tuning import Tile

_DEPTH = 64  # inputs in one turn of the loop


@triton.jit
def _load(
    SOURCE: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    at: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """The inputs from `at` of the rows from `first`. Rows past `last` may hold anything, and are not stored."""
    if TMA:
        tile = SOURCE.load([first, at])
    else:
        k = tl.arange(0, BK)[None, :]
        pointers = SOURCE + tl.minimum(first + tl.arange(0, ROWS), last)[:, None].to(tl.int64) * inputs + k + at
        tile = tl.load(pointers, at + k < inputs, 0.0) if RAGGED else tl.load(pointers)
    return tile


@triton.jit(do_not_specialize=["rows"])
def _dense(
    X: tl.tensor,
    W: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: BM rows and BN outputs. Rows vary fastest, so neighbours share weights in L2.

    With an ACTIVATION, those outputs are gates. The program takes their ups too, and stores the gated result.
    """
    first_row, first_output = tl.program_id(0) * BM, tl.program_id(1) * BN
    acc, ups = tl.zeros((BN, BM), tl.float32), tl.zeros((BN, BM), tl.float32)
    wait(PDL)
    for at in range(0, inputs, BK):
        x = tl.trans(_load(X, first_row, rows - 1, at, inputs, BM, BK, RAGGED, TMA))
        acc = dot(_load(W, first_output, columns - 1, at, inputs, BN, BK, RAGGED, TMA), x, acc)
        if ACTIVATION is not None:
            ups = dot(_load(W, columns // 2 + first_output, columns - 1, at, inputs, BN, BK, RAGGED, TMA), x, ups)

    m, n = first_row + tl.arange(0, BM)[None, :], first_output + tl.arange(0, BN)[:, None]
    if BIAS is not None:
        acc += tl.load(BIAS + n)
    if ACTIVATION is None:
        tl.store(Y + m * width + n, acc, mask=m < rows)
    else:
        if BIAS is not None:
            ups += tl.load(BIAS + columns // 2 + n)
        result = narrow(gated(acc, ups, ACTIVATION), Y.dtype.element_ty)
        tl.store(Y + m * width + n, result, mask=(m < rows) & (n < width))


def multiply(launch: Launcher, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    planes = x.new_empty(1, len(x), len(weight), dtype=torch.float32)
    _run(launch, x, weight, bias, planes[0], tile_for(launch, len(x), len(weight)), None)
    return planes


def multiply_and_gate(
    launch: Launcher, x: Tensor, weight: Tensor, bias: Tensor | None, width: int, activation: Activation
) -> Tensor:
    """This spares a write and a read of the widest planes in a layer."""
    tile, result = tile_for(launch, len(x), len(weight)), x.new_empty(len(x), width)
    _run(launch, x, weight, bias, result, replace(tile, width=tile.width // 2), activation)
    return result


def tile_for(launch: Launcher, rows: int, columns: int) -> Tile:
    card, tuning = launch.card, launch.tuning
    small = Tile(128, 128, warps=8 if card.capability == 80 else 4)  # four would spill on an A100
    tile = tuning.dense_tile or (Tile(256, 128, warps=8) if card.shared_memory >= 160 * 1024 else small)
    programs = triton.cdiv(rows, tile.height) * (columns // tile.width)
    if columns % tile.width or (tuning.fills_card and programs < card.multiprocessors):
        return small
    return tile


def _run(
    launch: Launcher,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    result: Tensor,
    tile: Tile,
    activation: Activation | None,
) -> None:
    (rows, inputs), width = x.shape, result.shape[1]
    by_tma = launch.tuning.tensor_memory_access and inputs % 8 == 0  # TMA wants rows on boundaries of 16 bytes
    launch(
        _dense, (triton.cdiv(rows, tile.height), triton.cdiv(width, tile.width)),
        X=TensorDescriptor.from_tensor(x, [tile.height, _DEPTH]) if by_tma else x,
        W=TensorDescriptor.from_tensor(weight, [tile.width, _DEPTH]) if by_tma else weight,
        BIAS=bias, Y=result, rows=rows, columns=len(weight), inputs=inputs, width=width, ACTIVATION=activation,
        BM=tile.height, BN=tile.width, BK=_DEPTH, RAGGED=inputs % _DEPTH != 0, TMA=by_tma,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
