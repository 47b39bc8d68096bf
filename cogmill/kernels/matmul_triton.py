"""Products with packed or plain weights.

The weights are the left operand, so the tensor cores take them straight from the registers they were unpacked in, and
a batch of one wastes seven columns, not 63 rows. Both kernels walk the inputs in the same order with one accumulator,
so for a prompt, dequantizing first gives the same sums as the packed kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.card import Card, card_of
from cogmill.kernels.common_triton import row_tile, wait
from cogmill.kernels.tiles import TILE, Tiles
from cogmill.kernels.unpack_triton import centred, dequantize, lane_masks, load_block, load_scale, width_of_run

DENSE_ROWS = 384  # from here on, unpacking once costs less than unpacking again for every 64 rows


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
    SCALE_SUMS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Add a tile's blocks `first` to `last`, all of one width. `words` is where its block 0 would be at that width."""
    for k in range(first, last):
        low, high = load_block(words + k * (BITS * 1024), LANES, n, BITS, PTX)
        if SCALE_SUMS:  # one scale a block: applying it to the block's sums saves a multiplication a weight
            scale, zero = load_scale(SCALES, STEPS, tile_block + k, n, BITS, UNITS, 0)
            sums = tl.zeros(acc.shape, tl.float32)
            for j in tl.static_range(4):
                inputs = tl.load(x + k * 128 + j * 32, mask=live, other=0.0)
                sums = tl.dot(centred(low, high, zero, BITS, j, PTX), inputs, sums)
            acc = tl.fma(sums, scale.to(tl.float32), acc)
        else:
            for j in tl.static_range(4):
                scale, zero = load_scale(SCALES, STEPS, tile_block + k, n, BITS, UNITS, j)
                inputs = tl.load(x + k * 128 + j * 32, mask=live, other=0.0)
                acc = tl.dot(centred(low, high, zero, BITS, j, PTX) * scale, inputs, acc)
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
    x, live = X + m[None, :] * (blocks * 128) + tl.arange(0, 32)[:, None], m[None, :] < rows
    acc = tl.zeros((BN, BM), tl.float32)
    if RUNS is None:
        words = WORDS + (tile * blocks).to(tl.int64) * (BITS * 1024)
        wait(PDL)
        acc = _add_blocks(
            acc, x, live, words, LANES, SCALES, STEPS, tile * blocks, n, first, last, BITS, UNITS, SCALE_SUMS, PTX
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
                    acc,
                    x,
                    live,
                    words,
                    LANES,
                    SCALES,
                    STEPS,
                    tile * blocks,
                    n,
                    begin,
                    stop,
                    width_of_run(run),
                    1,
                    False,
                    PTX,
                )
            start, offset = end, offset + (end - start) * width_of_run(run)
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
    acc = tl.zeros((BN, BM), tl.float32)
    wait(PDL)
    for at in range(first, tl.minimum(first + share, inputs), BK):
        if RAGGED:
            live = at + k < inputs
            acc = tl.dot(tl.load(w + at, live[None, :], 0.0), tl.load(x + at, live[:, None], 0.0), acc)
        else:
            acc = tl.dot(tl.load(w + at), tl.load(x + at), acc)
    _store_plane(acc, BIAS, Y, m, n, rows, columns)


def blocks_per_program(card: Card, tiles: int, blocks: int) -> int:
    """How finely a decode step splits a matrix's inputs.

    On an H100, Llama's 4-bit matrices ran best with 3 to 6 programs for each multiprocessor and 3 to 16 blocks each.
    Past 12 planes, adding them up costs more than the split gains.
    """
    splits = min(12, max(1, round(5.5 * card.multiprocessors / tiles)))
    return int(min(16, max(3, triton.cdiv(blocks, splits))))


def prompt_tile(card: Card, rows: int, columns: int) -> tuple[int, int]:
    """The rows and outputs of one program, for a short prompt.

    Splitting the inputs would give it other sums than a long prompt gets, so the card is filled with smaller tiles.
    Fewer outputs cost nothing, and fewer rows mean unpacking each weight more often, so the outputs are halved first.
    """
    height = 32 if rows <= 128 else 64
    programs = triton.cdiv(rows, height) * columns // TILE
    if programs >= 2 * card.multiprocessors:
        return height, TILE
    return height if 2 * programs >= card.multiprocessors else height // 2, TILE // 2


def multiply(x: Tensor, weight: Tiles | Tensor, bias: Tensor | None, *, prompt: bool, split: bool = True) -> Tensor:
    card, (rows, inputs) = card_of(x.device), x.shape
    if isinstance(weight, Tiles) and prompt and rows >= DENSE_ROWS:
        weight = dequantize(weight)
    columns, blocks = weight.columns if isinstance(weight, Tiles) else len(weight), triton.cdiv(inputs, TILE)
    share = blocks_per_program(card, columns // TILE, blocks) if split and not prompt else blocks
    splits = triton.cdiv(blocks, share)
    y = torch.empty(splits, rows, columns, dtype=torch.float32, device=x.device)
    height, width = prompt_tile(card, rows, columns) if prompt else (row_tile(card, rows), TILE)

    if isinstance(weight, Tiles):
        scale_sums = not prompt and weight.runs is None and weight.units == 1
        _packed[triton.cdiv(rows, height), columns // width, splits](
            x, weight.words, lane_masks(x.device), weight.scales, weight.steps, weight.runs, bias, y,
            rows, columns, blocks, share, weight.bits, weight.units, scale_sums, height, width, card.ptx,
            num_warps=4, num_stages=3, **card.launch,
        )  # fmt: skip
        return y

    width, depth, warps = 64, 128, 4
    if prompt and rows >= DENSE_ROWS:
        height, width, depth, warps = (256, 128, 64, 8) if card.shared_memory >= 160 * 1024 else (128, 128, 64, 4)
    _plain[triton.cdiv(rows, height), columns // width, splits](
        x, weight, bias, y, rows, columns, inputs, share * TILE, height, width, depth, inputs % depth != 0,
        num_warps=warps, num_stages=3, **card.launch,
    )  # fmt: skip
    return y
