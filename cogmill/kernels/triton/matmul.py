"""Products with packed or plain weights.

The weights are the left operand, so the tensor cores take them straight from the registers they were unpacked in, and
a batch of one wastes seven columns, not 63 rows. Both kernels walk the inputs in the same order with one accumulator,
so for a prompt, dequantizing first gives the same sums as the packed kernel.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.formats.config.architectures import Activation
from cogmill.kernels.card import Card
from cogmill.kernels.layout import SideBySide
from cogmill.kernels.tiles import TILE, Tiles, Weight
from cogmill.kernels.triton import activation, dense
from cogmill.kernels.triton.blocks import block_weights, input_lanes, is_block_kind, lanes_of, load_planes
from cogmill.kernels.triton.common import dot, rounded, row_tile, wait
from cogmill.kernels.triton.dequantize import dequantize
from cogmill.kernels.triton.launch import Launcher
from cogmill.kernels.triton.unpack import (
    form_of,
    lane_masks,
    load_block,
    load_scale,
    unscaled,
    width_of_run,
)
from cogmill.kernels.tuning import Tile


@triton.jit
def _add_blocks(
    acc: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    words: tl.tensor,
    LANES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    tile_block: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    BITS: tl.constexpr,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Add a tile's blocks `first` to `last`, all of one width. `words` is where its block 0 would be at that width."""
    for k in range(first, last):
        low, high = load_block(words + k * (BITS * 1024), LANES, n, BITS, PTX)
        if SCALE_SUMS:  # one scale a block: applying it to the block's sums saves a multiplication a weight
            scale, zero = load_scale(SCALES, STEPS, tile_block + k, n, BITS, UNITS, FORM, 0)
            sums = tl.zeros(acc.shape, tl.float32)
            for j in tl.static_range(4):
                inputs = tl.load(x + k * 128 + j * 32, mask=live, other=0.0)
                sums = dot(unscaled(low, high, zero, BITS, FORM, j, inputs.dtype, PTX), inputs, sums)
            acc = tl.fma(sums, scale.to(tl.float32), acc)
        else:
            for j in tl.static_range(4):
                scale, zero = load_scale(SCALES, STEPS, tile_block + k, n, BITS, UNITS, FORM, j)
                inputs = tl.load(x + k * 128 + j * 32, mask=live, other=0.0)
                weights = unscaled(low, high, zero, BITS, FORM, j, tl.float16, PTX) * scale
                acc = dot(rounded(weights, inputs.dtype), inputs, acc)
    return acc


@triton.jit
def _add_block_kind(
    acc: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    words: tl.tensor,
    LANES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    tile_block: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Add the blocks `first` to `last` of a block-quantized matrix's tile."""
    for k in range(first, last):
        planes = load_planes(words + k * (FORM.bits * 1024), LANES, n, FORM, PTX)
        for piece in tl.static_range(128 // lanes_of(FORM)):
            weights = block_weights(planes, SCALES, STEPS, tile_block + k, n, UNITS, FORM, piece, PTX)
            if x.shape[0] > lanes_of(FORM):
                both = tl.load(x + k * 128 + piece // 2 * 32, mask=live, other=0.0)
                inputs = tl.split(tl.permute(tl.reshape(both, (2, 16, x.shape[1])), (1, 2, 0)))[piece % 2]
            else:
                inputs = tl.load(x + k * 128 + piece * lanes_of(FORM), mask=live, other=0.0)
            acc = dot(rounded(weights, inputs.dtype), inputs, acc)
    return acc


@triton.jit
def packed_sums(
    acc: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    WORDS: tl.tensor,
    LANES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    RUNS: tl.tensor,
    tile: tl.tensor,
    blocks: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    BITS: tl.constexpr,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """Wait, and add the blocks `first` to `last` for a tile's outputs `n`. `x` points at each row's first lanes."""
    if is_block_kind(FORM):
        words = WORDS + (tile * blocks).to(tl.int64) * (BITS * 1024)
        wait(PDL)
        acc = _add_block_kind(
            acc, x, live, words, LANES, SCALES, STEPS, tile * blocks, n, first, last, UNITS, FORM, PTX
        )
    elif RUNS is None:
        words = WORDS + (tile * blocks).to(tl.int64) * (BITS * 1024)
        wait(PDL)
        acc = _add_blocks(
            acc, x, live, words, LANES, SCALES, STEPS, tile * blocks, n, first, last, BITS, UNITS, FORM, SCALE_SUMS, PTX
        )
    else:
        start, offset = 0, tl.load(RUNS + tile * 8 + 6)
        wait(PDL)
        for run in tl.static_range(6):
            end = tl.load(RUNS + tile * 8 + run)
            begin, stop = tl.maximum(first, start), tl.minimum(last, end)
            if begin < stop:
                words = WORDS + (offset - start * width_of_run(run)).to(tl.int64) * 1024
                acc = _add_blocks(
                    acc, x, live, words, LANES, SCALES, STEPS, tile * blocks, n, begin, stop, width_of_run(run), 1,
                    FORM, False, PTX,
                )  # fmt: skip
            start, offset = end, offset + (end - start) * width_of_run(run)
    return acc


@triton.jit
def plain_sums(
    acc: tl.tensor,
    w: tl.tensor,
    x: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    inputs: tl.tensor,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Add the inputs `first` to `last`. `w` and `x` point at the first BK of each output and each row."""
    for at in range(first, tl.minimum(last, inputs), BK):
        if RAGGED:
            live = at + tl.arange(0, BK) < inputs
            acc = dot(tl.load(w + at, live[None, :], 0.0), tl.load(x + at, live[:, None], 0.0), acc)
        else:
            acc = dot(tl.load(w + at), tl.load(x + at), acc)
    return acc


@triton.jit
def _store_plane(
    acc: tl.tensor, BIAS: tl.tensor, Y: tl.tensor, m: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    split = tl.program_id(2)
    if BIAS is not None:
        acc += tl.load(BIAS + n, mask=split == 0, other=0.0)[:, None]
    tl.store(Y + (split * rows + m[None, :]) * columns + n[:, None], acc, mask=m[None, :] < rows)


@triton.jit(do_not_specialize=["rows", "blocks", "share"])
def _packed(
    X: tl.tensor,
    WORDS: tl.tensor,
    LANES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    RUNS: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    share: tl.tensor,
    BITS: tl.constexpr,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: BM rows, BN of one tile's outputs, `share` blocks of inputs."""
    m, tile = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) // (128 // BN)
    n = tl.program_id(1) % (128 // BN) * BN + tl.arange(0, BN)
    first = tl.program_id(2) * share
    last = tl.minimum(first + share, blocks)
    x, live = X + m[None, :] * (blocks * 128) + tl.arange(0, input_lanes(FORM, BM))[:, None], m[None, :] < rows
    acc = packed_sums(
        tl.zeros((BN, BM), tl.float32), x, live, WORDS, LANES, SCALES, STEPS, RUNS, tile, blocks, n, first, last,
        BITS, UNITS, FORM, SCALE_SUMS, PTX, PDL,
    )  # fmt: skip
    _store_plane(acc, BIAS, Y, m, tl.program_id(1) * BN + tl.arange(0, BN), rows, columns)


@triton.jit(do_not_specialize=["rows"])
def _plain(
    X: tl.tensor,
    W: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inputs: tl.tensor,
    share: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: BM rows, BN outputs, `share` inputs. Rows vary fastest, so neighbours share weights in L2."""
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    k, first = tl.arange(0, BK), tl.program_id(2) * share
    w = W + n[:, None].to(tl.int64) * inputs + k[None, :]
    x = X + tl.minimum(m, rows - 1)[None, :] * inputs + k[:, None]  # spare rows repeat the last, and are not stored
    wait(PDL)
    acc = plain_sums(tl.zeros((BN, BM), tl.float32), w, x, first, first + share, inputs, BK, RAGGED)
    _store_plane(acc, BIAS, Y, m, n, rows, columns)


def blocks_per_program(card: Card, tiles: int, blocks: int) -> int:
    """How finely a decode step splits a matrix's inputs.

    On an H100, Llama's 4-bit matrices ran best with 3 to 6 programs for each multiprocessor and 3 to 16 blocks each.
    Past 12 planes, adding them up costs more than the split gains.
    """
    splits = min(12, max(1, round(5.5 * card.multiprocessors / tiles)))
    return int(min(16, max(3, triton.cdiv(blocks, splits))))


def prompt_tile(card: Card, rows: int, columns: int, *, packed: bool = True) -> Tile:
    """The tile for a short prompt.

    Splitting the inputs would give it other sums than a long prompt gets, so the card is filled with smaller tiles.
    Fewer outputs cost nothing, and fewer rows mean unpacking each weight more often, so the outputs are halved first.
    """
    height = 32 if rows <= 128 else 64
    programs = triton.cdiv(rows, height) * columns // TILE
    if programs >= 2 * card.multiprocessors:
        return Tile(height, TILE if packed else TILE // 2)
    return Tile(height if 2 * programs >= card.multiprocessors else height // 2, TILE // 2)


def prefill(launch: Launcher, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    rows, tuning = len(x), launch.tuning
    if rows >= tuning.dense_rows:
        return dense.multiply(launch, x, _dequantized(launch, weight, x.dtype), bias)
    if not isinstance(weight, Tensor) and weight.dense is not None and rows >= tuning.kept_rows:
        weight = weight.dense

    def tile_for(part: Tiles | Tensor) -> Tile:
        packed = isinstance(part, Tiles)
        return tuning.prompt_tiles.get(rows) or prompt_tile(launch.card, rows, _columns(part), packed=packed)

    return _product(launch, x, weight, bias, tile_for, _blocks(x), scale_sums=False)


def prefill_and_gate(
    launch: Launcher, x: Tensor, weight: Weight, bias: Tensor | None, width: int, function: Activation
) -> Tensor:
    if len(x) >= launch.tuning.dense_rows and launch.tuning.gate_in_product:
        return dense.multiply_and_gate(launch, x, _dequantized(launch, weight, x.dtype), bias, width, function)
    return activation.prefill(launch)(prefill(launch, x, weight, bias), width, x.dtype, function)


def decode(launch: Launcher, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return _few_rows(launch, x, weight, bias, blocks_per_program(launch.card, _columns(weight) // TILE, _blocks(x)))


def head(launch: Launcher, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """One plane: a vocabulary has enough outputs to fill the card."""
    return _few_rows(launch, x, weight, bias, _blocks(x))


def _dequantized(launch: Launcher, weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    return dequantize(launch, weight, dtype) if weight.dense is None else weight.dense


def _blocks(x: Tensor) -> int:
    return -(-x.shape[1] // TILE)


def _columns(weight: Weight) -> int:
    return len(weight) if isinstance(weight, Tensor) else weight.columns


def _few_rows(launch: Launcher, x: Tensor, weight: Weight, bias: Tensor | None, share: int) -> Tensor:
    height = row_tile(launch.card, len(x))

    def tile_for(part: Tiles | Tensor) -> Tile:
        if isinstance(part, Tensor):
            return Tile(height, TILE // 2)
        width = TILE // 2 if height == 64 and x.dtype == torch.bfloat16 else TILE  # or registers would spill
        return launch.tuning.step_tiles.get(height) or Tile(height, width)

    return _product(launch, x, weight, bias, tile_for, share, scale_sums=True)


def tallest_tile(card: Card, weight: Weight) -> int:
    """In tensor memory, each of a block's pieces gets sums of its own. Eight pieces of 64 rows do not fit."""
    in_eight_pieces = isinstance(weight, Tiles) and weight.kind is not None and weight.kind.group == 16
    return 32 if in_eight_pieces and card.has_tensor_memory else sys.maxsize


def resources(card: Card, weight: Weight, tile: Tile) -> dict[str, int]:
    """What a tile's program gets. Before Hopper, a block kind's tall tiles would spill with the usual registers."""
    if not isinstance(weight, Tiles) or weight.kind is None or card.capability >= 90 or tile.height < 32:
        return {"num_warps": tile.warps, "num_stages": tile.stages}
    warps = max(tile.warps, 8) if tile.height >= 64 and tile.width == TILE else tile.warps
    return {"num_warps": warps, "num_stages": tile.stages, "maxnreg": 255}


def packed_arguments(card: Card, weight: Tiles, *, scale_sums: bool) -> dict[str, Any]:
    """What `packed_sums` needs of a matrix. Sums are scaled only where a block has one scale."""
    return {
        "WORDS": weight.words, "LANES": lane_masks(weight.words.device), "SCALES": weight.scales,
        "STEPS": weight.steps, "RUNS": weight.runs, "blocks": weight.blocks, "BITS": weight.bits,
        "UNITS": weight.units, "FORM": form_of(weight), "PTX": card.ptx,
        "SCALE_SUMS": scale_sums and weight.runs is None and weight.kind is None and weight.units == 1,
    }  # fmt: skip


def _product(
    launch: Launcher,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    tile_for: Callable[[Tiles | Tensor], Tile],
    share: int,
    *,
    scale_sums: bool,
) -> Tensor:
    """Each plane has the sums of `share` blocks of inputs. Weights that lie side by side take a launch each."""
    (rows, inputs), columns = x.shape, _columns(weight)
    planes = x.new_empty(triton.cdiv(_blocks(x), share), rows, columns, dtype=torch.float32)
    parts = [(weight, bias, planes)]
    if isinstance(weight, SideBySide):
        spans = zip(weight.parts, weight.spans, strict=True)
        parts = [(part, None if bias is None else bias[span], planes[..., span]) for part, span in spans]
    for part, own_bias, y in parts:
        assert not isinstance(part, SideBySide)
        tile = tile_for(part)
        tile = replace(tile, height=min(tile.height, tallest_tile(launch.card, part)))
        grid = triton.cdiv(rows, tile.height), y.shape[2] // tile.width, len(planes)
        common = {
            "X": x, "BIAS": own_bias, "Y": y, "rows": rows, "columns": columns, "BM": tile.height, "BN": tile.width,
            **resources(launch.card, part, tile),
        }  # fmt: skip
        if isinstance(part, Tiles):
            launch(_packed, grid, share=share, **packed_arguments(launch.card, part, scale_sums=scale_sums), **common)
        else:
            ragged = inputs % TILE != 0
            launch(_plain, grid, W=part, inputs=inputs, share=share * TILE, BK=TILE, RAGGED=ragged, **common)
    return planes
