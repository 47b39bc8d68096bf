"""Pieces that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from cogmill.kernels.card import Card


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
    return x.to(DTYPE)


def row_tile(card: Card, rows: int) -> int:
    """Rows that one program takes. The height of a tile does not change any row's sums.

    On sm_100 and its kin, a tile of 8 rows would get another matrix instruction than the taller ones.
    """
    return int(min(64, max(16 if 100 <= card.capability < 120 else 8, triton.next_power_of_2(rows))))
