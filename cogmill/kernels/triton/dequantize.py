"""Writing packed weights out as floats: a whole matrix for a long prompt, or the rows of an embedding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.layout import SideBySide
from cogmill.kernels.tiles import TILE, Tiles
from cogmill.kernels.triton.blocks import block_weights, is_block_kind, lanes_of, load_planes
from cogmill.kernels.triton.common import relay, rounded, wait
from cogmill.kernels.triton.launch import Launcher
from cogmill.kernels.triton.unpack import form_of, lane_masks, load_block, load_scale, unscaled, width_of_run

_TOKENS = 16  # that one program embeds


@triton.jit
def _write_block(
    words: tl.tensor,
    LANES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    out: tl.tensor,
    block: tl.tensor,
    BITS: tl.constexpr,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    n = tl.arange(0, 128)
    if is_block_kind(FORM):
        planes = load_planes(words, LANES, n, FORM, PTX)
        for piece in tl.static_range(128 // lanes_of(FORM)):
            weights = block_weights(planes, SCALES, STEPS, block, n, UNITS, FORM, piece, PTX)
            tl.store(out + piece * lanes_of(FORM), rounded(weights, out.dtype.element_ty))
    else:
        low, high = load_block(words, LANES, n, BITS, PTX)
        for j in tl.static_range(4):
            scale, zero = load_scale(SCALES, STEPS, block, n, BITS, UNITS, FORM, j)
            weights = unscaled(low, high, zero, BITS, FORM, j, tl.float16, PTX) * scale
            tl.store(out + j * 32, rounded(weights, out.dtype.element_ty))


@triton.jit(do_not_specialize=["blocks"])
def _dequantize(
    WORDS: tl.tensor,
    LANES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    RUNS: tl.tensor,
    OUT: tl.tensor,
    blocks: tl.tensor,
    BITS: tl.constexpr,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    k, tile = tl.program_id(0), tl.program_id(1)
    block = tile * blocks + k
    n = (tile * 128 + tl.arange(0, 128)).to(tl.int64)
    out = OUT + (n[:, None] * blocks + k) * 128 + tl.arange(0, lanes_of(FORM))[None, :]
    wait(PDL)
    if RUNS is None:
        words = WORDS + block.to(tl.int64) * (BITS * 1024)
        _write_block(words, LANES, SCALES, STEPS, out, block, BITS, UNITS, FORM, PTX)
    else:
        start, offset = 0, tl.load(RUNS + tile * 8 + 6)
        for run in tl.static_range(6):
            end = tl.load(RUNS + tile * 8 + run)
            if (start <= k) & (k < end):
                words = WORDS + (offset + (k - start) * width_of_run(run)).to(tl.int64) * 1024
                _write_block(words, LANES, SCALES, STEPS, out, block, width_of_run(run), UNITS, FORM, PTX)
            start, offset = end, offset + (end - start) * width_of_run(run)


@triton.jit(do_not_specialize=["rows", "blocks"], do_not_specialize_on_alignment=["TOKENS"])
def _embed(
    TOKENS: tl.tensor,
    WORDS: tl.tensor,
    LANES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    OUT: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    BM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: BM tokens and one block of inputs. So few weights need no inline PTX."""
    m, k = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1)
    relay(PDL)
    token = tl.load(TOKENS + m, mask=m < rows, other=0)
    block, n = token // 128 * blocks + k, token % 128
    planes = load_planes(WORDS + block[:, None].to(tl.int64) * (BITS * 1024), LANES, n, FORM, False)
    for piece in tl.static_range(128 // lanes_of(FORM)):
        weights = block_weights(planes, SCALES, STEPS, block, n, UNITS, FORM, piece, False)
        at = k * 128 + piece * lanes_of(FORM) + tl.arange(0, lanes_of(FORM))[None, :]
        tl.store(OUT + m[:, None] * WIDTH + at, weights.to(tl.float32), mask=(m[:, None] < rows) & (at < WIDTH))


def dequantize(launch: Launcher, weight: Tiles | SideBySide, dtype: torch.dtype = torch.float16) -> Tensor:
    """The weights as [outputs, K']."""
    whole = weight if isinstance(weight, SideBySide) else SideBySide((weight,), (slice(0, weight.columns),))
    tiles = next(part for part in whole.parts if isinstance(part, Tiles))
    out = torch.empty(whole.columns, tiles.blocks * TILE, dtype=dtype, device=tiles.words.device)
    for part, span in zip(whole.parts, whole.spans, strict=True):
        if isinstance(part, Tensor):
            out[span] = part
            continue
        launch(
            _dequantize, (part.blocks, part.columns // TILE),
            WORDS=part.words, LANES=lane_masks(out.device), SCALES=part.scales, STEPS=part.steps, RUNS=part.runs,
            OUT=out[span], blocks=part.blocks, BITS=part.bits, UNITS=part.units, FORM=form_of(part),
            PTX=launch.card.ptx,
        )  # fmt: skip
    return out


def embed(launch: Launcher, weight: Tiles, tokens: Tensor, width: int) -> Tensor:
    out = torch.empty(len(tokens), width, dtype=torch.float32, device=tokens.device)
    launch(
        _embed, (triton.cdiv(len(tokens), _TOKENS), weight.blocks),
        TOKENS=tokens.contiguous(), WORDS=weight.words, LANES=lane_masks(out.device), SCALES=weight.scales,
        STEPS=weight.steps, OUT=out, rows=len(tokens), blocks=weight.blocks, WIDTH=width, BITS=weight.bits,
        UNITS=weight.units, FORM=weight.kind, BM=_TOKENS,
    )  # fmt: skip
    return out
