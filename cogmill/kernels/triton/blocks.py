"""Turning a block-quantized matrix into float16 weights, in registers. FORM is its `BlockKind`.

A block of 128 inputs is taken in pieces that each have one scale: four of 32 lanes, or eight of 16. The rule of
`unpack.py` holds here too, so a scale never differs between the lanes of a piece.
"""

import triton
import triton.language as tl

from cogmill.formats.blocks import BlockKind
from cogmill.kernels.triton.common import multiply_add
from cogmill.kernels.triton.unpack import centred, field, load_block, lowered, plane_width


@triton.constexpr_function
def is_block_kind(form: str | BlockKind) -> bool:
    return isinstance(form, BlockKind)


@triton.constexpr_function
def lanes_of(form: str | BlockKind) -> int:
    """The inputs that one matrix instruction's operand spans."""
    return min(form.group, 32) if isinstance(form, BlockKind) else 32


@triton.constexpr_function
def input_lanes(form: str | BlockKind, rows: int) -> int:
    """The inputs that a product loads at once. Triton would not prefetch 16 inputs of 8 rows, which are too few."""
    return 32 if rows == 8 else lanes_of(form)


@triton.constexpr_function
def _table_size(kind: BlockKind) -> int:
    return len(kind.table)


@triton.constexpr_function
def _entry(kind: BlockKind, code: int) -> int:
    """The bits of a table's float16, as an int16."""
    return int.from_bytes(kind.float16_table()[2 * code : 2 * code + 2], "little", signed=True)


@triton.constexpr_function
def _bias(kind: BlockKind) -> float:
    """What to add to a table so that only one byte of its float16s varies, where that is possible and needed."""
    fits_a_byte = all(value == int(value) and -128 <= value < 128 for value in kind.table)
    return 1152.0 if fits_a_byte and any(kind.float16_table()[::2]) else 0.0


@triton.constexpr_function
def _look_up_ptx(kind: BlockKind, j: int) -> str:
    """Slice j's float16 values for two lanes, from a table that is held in the instructions.

    `prmt` picks four bytes out of eight, so it serves slices j and j ^ 1 at once, and ptxas keeps one copy of what
    their two calls have in common. A byte that all values share, as e2m1's low one, is not looked up.
    """
    halves = kind.float16_table(_bias(kind))
    steps = [
        f"prmt.b32 c, $1, 0, {0x20 + 0x11 * (j // 2):#x};",  # the four codes
        "and.b32 i, c, 0x7777;",
        "shr.u32 t, c, 1;",
        "lop3.b32 p, t, 0x4444, 0x3210, 0xea;",  # bit 3 of a code picks a half of the table
    ]
    for target, plane in (("l", halves[::2]), ("h", halves[1::2])):
        first, second, third, fourth = (int.from_bytes(plane[at : at + 4], "little") for at in (0, 4, 8, 12))
        if len(set(plane)) > 1:
            steps += [f"prmt.b32 a, {first:#x}, {second:#x}, i;", f"prmt.b32 b, {third:#x}, {fourth:#x}, i;"]
            steps += [f"prmt.b32 {target}, a, b, p;"]
        else:
            steps += [f"mov.b32 {target}, {first:#x};"]
    steps += [f"prmt.b32 $0, l, h, {0x6240 + 0x1111 * (j % 2):#x};"]
    return f"{{.reg .b32 a, b, c, h, i, l, p, t; {' '.join(steps)}}}"


@triton.jit
def _looked_up(words: tl.tensor, FORM: tl.constexpr, J: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        values = tl.inline_asm_elementwise(_look_up_ptx(FORM, J), "=r,r", [words], tl.float16, True, 2)
        if _bias(FORM) != 0:
            values = (values - _bias(FORM)).to(tl.float16)
    else:
        codes, bits = field(words, 4 * J, 15), tl.zeros(words.shape, tl.int16)
        for code in tl.static_range(16):
            bits = tl.where(codes == code, _entry(FORM, code), bits)
        values = bits.to(tl.int16).to(tl.float16, bitcast=True)
    return values


@triton.jit
def _load_halves(
    plane: tl.tensor, LANES: tl.tensor, n: tl.tensor, WIDTH: tl.constexpr, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Lanes 0 to 15 and lanes 16 to 31 of a plane, as int16 [outputs, 16] with each lane's four fields from bit 0."""
    lane = tl.arange(0, 16)[None, :]
    if WIDTH == 4:
        first, second = tl.load(plane + n[:, None] * 16 + lane), tl.load(plane + 2048 + n[:, None] * 16 + lane)
    else:
        first = tl.load(plane + n[:, None] * (8 * WIDTH) + lane % (8 * WIDTH))
        if WIDTH == 1:
            first = lowered(first, LANES + 32, 4, PTX)
        if PTX:
            second = tl.inline_asm_elementwise("shr.u32 $0, $1, 8;", "=r,r", [first], tl.int16, True, 2)
        else:
            second = first >> 8
    return first, second


@triton.jit
def load_planes(
    words: tl.tensor, LANES: tl.tensor, n: tl.tensor, FORM: tl.constexpr, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block's low and high planes for its even pieces, and those for its odd ones."""
    LOW: tl.constexpr = plane_width(FORM.bits, 0)
    HIGH: tl.constexpr = plane_width(FORM.bits, 1)
    if lanes_of(FORM) == 32:
        even_low, even_high = load_block(words, LANES, n, FORM.bits, PTX)
        odd_low, odd_high = even_low, even_high
    else:
        even_low, odd_low = _load_halves(words, LANES, n, LOW, PTX)
        even_high, odd_high = even_low, odd_low
        if HIGH > 0:
            even_high, odd_high = _load_halves(words + LOW * 1024, LANES, n, HIGH, PTX)
    return even_low, even_high, odd_low, odd_high


@triton.jit
def _half(word: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return (word >> SHIFT).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _load_scale(
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    """The scale of one of a block's groups, or with OFFSET 1 its offset, as float16 [outputs, 1]."""
    BIT: tl.constexpr = (OFFSET * (128 // FORM.group) + GROUP) * FORM.scale_bits
    word = tl.load(SCALES + (block * UNITS + BIT // 32) * 128 + n)[:, None]
    if STEPS is None:
        value = _half(word, BIT % 32)
    else:
        ZERO: tl.constexpr = 1024.0 + (128 if FORM.scale_bits == 8 else 0)
        multiple = _half(field(word, BIT % 32, (1 << FORM.scale_bits) - 1) | 0x6400, 0) - ZERO
        value = multiple.to(tl.float16) * _half(tl.load(STEPS + (block >> 1) * 128 + n)[:, None], 16 * OFFSET)
    return value


@triton.jit
def block_weights(
    planes: tl.tuple,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    PIECE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """One piece's weights, as float16 [outputs, lanes]. `block` counts from the matrix's start."""
    J: tl.constexpr = PIECE * lanes_of(FORM) // 32
    GROUP: tl.constexpr = PIECE * lanes_of(FORM) // FORM.group
    low, high = planes[2 * (PIECE % 2)], planes[2 * (PIECE % 2) + 1]
    scale = _load_scale(SCALES, STEPS, block, n, UNITS, FORM, GROUP, 0)
    if _table_size(FORM) > 0:
        values = _looked_up(low, FORM, J, PTX)
    else:
        values = centred(low, high, tl.full(scale.shape, FORM.centre, tl.float16), FORM.bits, J, tl.float16, PTX)
    if FORM.offsets:
        weights = multiply_add(values, scale, -_load_scale(SCALES, STEPS, block, n, UNITS, FORM, GROUP, 1))
    else:
        weights = values * scale
    return weights
