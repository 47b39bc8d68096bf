"""Pieces that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from cogmill.kernels.card import Card

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    """Wait for the kernel before this one. Until then, only weights may be read and nothing may be written.

    Every program must pass through here, even one with no work: that is what orders this kernel's successor too.
    """
    if PDL:
        gdc_wait()


@triton.jit
def relay(PDL: tl.constexpr) -> None:
    """Wait, then let the next kernel start. For short kernels: after a long one, an early start takes its place."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def total(at: tl.tensor, plane: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    value = tl.load(at, mask=mask, other=0.0)
    for split in tl.static_range(1, SPLITS):
        value += tl.load(at + split * plane, mask=mask, other=0.0)
    return value


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.float16 == DTYPE:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))  # NaN stays NaN
    return rounded(x, DTYPE)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x.to(DTYPE)`. The interpreter would cut a bfloat16 short, where a card rounds it to the nearest."""
    if _INTERPRETED and tl.bfloat16 == DTYPE and x.dtype != tl.bfloat16:
        x = x.to(tl.float32)
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a - b`. The interpreter would subtract the bits of bfloat16 operands as integers."""
    if _INTERPRETED and a.dtype == tl.bfloat16:
        difference = rounded(a.to(tl.float32) - b.to(tl.float32), tl.bfloat16)
    else:
        difference = a - b
    return difference


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b + c` in float16, rounded once. The interpreter would round the product too."""
    if _INTERPRETED:
        result = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(tl.float16)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`tl.dot`. The interpreter would multiply the bits of bfloat16 operands as integers."""
    if _INTERPRETED and a.dtype == tl.bfloat16:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc)


def row_tile(card: Card, rows: int) -> int:
    """Rows that one program takes. The height of a tile does not change any row's sums.

    On sm_100 and its kin, a tile of 8 rows would get another matrix instruction than the taller ones.
    """
    return int(min(64, max(16 if card.has_tensor_memory else 8, triton.next_power_of_2(rows))))
