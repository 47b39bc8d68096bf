"""Turning the words of `tiles.py` into 16-bit weights, in registers.

No conversion instruction is used. A code is spliced into the mantissa of a constant whose last bit, at that
place, is worth 1, and the constant is subtracted together with the zero point. An FP8 code's bits are moved to their
places in a float16, so it needs no FP8 instruction either, which Ampere lacks.

Every operand here must be a constant or a loaded tensor. Given a scalar or an `arange`, Triton unpacks in the layout
of the load and then sends all the weights through shared memory, which costs half as much again.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.formats.blocks import BlockKind
from cogmill.formats.quantizers.exl2 import WIDTHS
from cogmill.kernels.tiles import PLANES, Tiles
from cogmill.kernels.triton.common import rounded, subtract


@triton.constexpr_function
def plane_width(bits: int, plane: int) -> int:
    return PLANES[bits][plane]


@triton.constexpr_function
def width_of_run(run: int) -> int:
    return WIDTHS[run]


@triton.constexpr_function
def _lift(bits: int, j: int, mantissa: int) -> int:
    """The mantissa bit where slice j's code goes: its own place within a byte if it fits there, to save a shift."""
    place = j * PLANES[bits][0] % 8
    return place if place + bits <= mantissa else 0


@triton.constexpr_function
def _splice_ptx(shift: int, mask: int, constant: int | None) -> str:
    """`(word >> shift) & mask | other` on two int16 at once. Bits that cross between the halves miss the mask."""
    move = f"shr.u32 t, $1, {shift};" if shift >= 0 else f"shl.b32 t, $1, {-shift};"
    other = "$2" if constant is None else f"{constant * 0x10001:#x}"
    return f"{{.reg .b32 t; {move} lop3.b32 $0, t, {(mask & 0xFFFF) * 0x10001:#x}, {other}, 0xea;}}"


@triton.jit
def field(word: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr) -> tl.tensor:
    return (word >> SHIFT if SHIFT >= 0 else word << -SHIFT) & MASK


@triton.constexpr_function
def _lower_ptx(shift: int) -> str:
    """`word >> shift` in those of two int16 whose mask is set."""
    return f"{{.reg .b32 t; shr.u32 t, $1, {shift}; lop3.b32 $0, $2, t, $1, 0xca;}}"


@triton.jit
def lowered(words: tl.tensor, masks: tl.tensor, SHIFT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    mask = tl.load(masks + tl.arange(0, words.shape[1]))[None, :]
    if PTX:
        words = tl.inline_asm_elementwise(_lower_ptx(SHIFT), "=r,r,r", [words, mask], tl.int16, True, 2)
    else:
        words = (words >> SHIFT) & mask | words & ~mask
    return words


@triton.jit
def _load_plane(block: tl.tensor, LANES: tl.tensor, n: tl.tensor, WIDTH: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """int16 [outputs, 32 lanes], with each lane's four fields from bit 0."""
    lane = tl.arange(0, 32)[None, :]
    words = tl.load(block + n[:, None] * (8 * WIDTH) + lane % (8 * WIDTH))
    if WIDTH <= 2:
        words = lowered(words, LANES, 8, PTX)
    if WIDTH == 1:
        words = lowered(words, LANES + 32, 4, PTX)
    return words


@triton.jit
def load_block(
    block: tl.tensor, LANES: tl.tensor, n: tl.tensor, BITS: tl.constexpr, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The low and high planes of the outputs `n`, which count from the start of the tile."""
    low = _load_plane(block, LANES, n, plane_width(BITS, 0), PTX)
    high = low
    if plane_width(BITS, 1) > 0:
        high = _load_plane(block + plane_width(BITS, 0) * 1024, LANES, n, plane_width(BITS, 1), PTX)
    return low, high


@triton.jit
def unscaled(
    low: tl.tensor,
    high: tl.tensor,
    zero: tl.tensor,
    BITS: tl.constexpr,
    FORM: tl.constexpr,
    J: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Slice J's weights before their scale, exactly: [outputs, 32]."""
    if FORM == "fp8":
        values = _fp8(low if J < 2 else high, J % 2, PTX)
    else:  # 8 bits do not fit in the mantissa of a bfloat16, and pay for a conversion
        values = centred(low, high, zero, BITS, J, DTYPE if BITS < 8 else tl.float16, PTX)
    return rounded(values, DTYPE)


@triton.jit
def _fp8(words: tl.tensor, ODD: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    SHIFT: tl.constexpr = -7 if ODD else 0
    MASK: tl.constexpr = 0x3F80 if ODD else 0x3F80 - 0x8000
    if PTX:
        value = tl.inline_asm_elementwise(_splice_ptx(SHIFT, MASK, 0), "=r,r", [words], tl.float16, True, 2)
        if ODD:
            value = tl.inline_asm_elementwise(
                _splice_ptx(-1, 0x8000, None), "=r,r,r", [words, value], tl.float16, True, 2
            )
    else:
        word = field(words, SHIFT, MASK) | field(words, -1, -0x8000 if ODD else 0)
        value = word.to(tl.int16).to(tl.float16, bitcast=True)
    return value


@triton.jit
def centred(
    low: tl.tensor,
    high: tl.tensor,
    zero: tl.tensor,
    BITS: tl.constexpr,
    J: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Slice J's codes less the zero point."""
    MANTISSA: tl.constexpr = 10 if tl.float16 == DTYPE else 7
    LOW: tl.constexpr = plane_width(BITS, 0)
    HIGH: tl.constexpr = plane_width(BITS, 1)
    LIFT: tl.constexpr = _lift(BITS, J, MANTISSA)
    BASE: tl.constexpr = (0x6400 if tl.float16 == DTYPE else 0x4300) - (LIFT << MANTISSA)  # 2^(MANTISSA - LIFT)
    LOW_SHIFT: tl.constexpr = J * LOW - LIFT
    LOW_MASK: tl.constexpr = ((1 << LOW) - 1) << LIFT
    HIGH_SHIFT: tl.constexpr = J * HIGH - LIFT - LOW
    HIGH_MASK: tl.constexpr = ((1 << HIGH) - 1) << (LIFT + LOW)
    if PTX:  # Triton's own int16 arithmetic takes one weight at a time, which nearly doubles the loop
        code = tl.inline_asm_elementwise(_splice_ptx(LOW_SHIFT, LOW_MASK, BASE), "=r,r", [low], tl.int16, True, 2)
        if HIGH > 0:
            code = tl.inline_asm_elementwise(
                _splice_ptx(HIGH_SHIFT, HIGH_MASK, None), "=r,r,r", [high, code], tl.int16, True, 2
            )
    else:
        code = (field(low, LOW_SHIFT, LOW_MASK) | field(high, HIGH_SHIFT, HIGH_MASK) | BASE).to(tl.int16)
    return subtract(code.to(DTYPE, bitcast=True), rounded(zero + (1 << (MANTISSA - LIFT)), DTYPE))


@triton.jit
def load_scale(
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    BITS: tl.constexpr,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    J: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The float16 scale and zero point of slice J, each [outputs, 1]. `block` counts from the matrix's start."""
    word = tl.load(SCALES + (block * UNITS + J * UNITS // 4) * 128 + n)[:, None]
    if FORM == "paired":
        scale = (word >> (16 * (J % 2))).to(tl.int16).to(tl.float16, bitcast=True)
        zero = tl.full(word.shape, 1 << (BITS - 1), tl.float16)
    elif STEPS is None:
        scale = word.to(tl.int16).to(tl.float16, bitcast=True)
        zero = (word >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        multiple = ((word >> (8 * J)) & 0xFF | 0x6400).to(tl.int16).to(tl.float16, bitcast=True) - 1023.0
        scale = multiple.to(tl.float16) * tl.load(STEPS + block * 4 + J + n // 128)[:, None].to(tl.float16)
        zero = tl.full(word.shape, 1 << (BITS - 1), tl.float16)
    return scale, zero


@cache
def lane_masks(device: torch.device) -> Tensor:
    """int16 [2, 32]: all ones in the lanes whose fields lie 8 bits further up their word, and in those 4 bits up."""
    return -(torch.arange(32) >> torch.tensor([[4], [3]]) & 1).to(device, torch.int16)


def form_of(tiles: Tiles) -> str | BlockKind:
    """The kernels' FORM."""
    if tiles.kind is not None:
        return tiles.kind
    return "fp8" if tiles.fp8 else "paired" if tiles.paired else "integer"
