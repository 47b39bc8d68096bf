"""The gated delta net. kernels/delta_net.py explains the state.

Only the scan must take a sequence's tokens in turn, so the work before and after it has kernels of its own. The first
reads the rings and the last writes them, so no program reads what another of its launch writes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.delta_net import UNIT_EPS, DeltaRows, DeltaRule, DeltaState
from cogmill.kernels.layout import Permutation
from cogmill.kernels.triton.common import narrow, relay, total, wait
from cogmill.kernels.triton.launch import Launcher

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_SCAN_VALUES = 8  # of a head, in one program. It is one warp, so its sums need no barrier.


@triton.jit
def _channels(KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's head is counted through q, k and v. It gets its number among those of v, and its channels."""
    d = tl.arange(0, triton.next_power_of_2(max(KEY_DIM, VALUE_DIM)))
    value_head = tl.program_id(1) - 2 * KEY_HEADS
    first = tl.where(value_head < 0, tl.program_id(1) * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + value_head * VALUE_DIM)
    return value_head, d, first + d, d < tl.where(value_head < 0, KEY_DIM, VALUE_DIM)


@triton.jit
def _convolve(
    PLANES: tl.tensor,
    GATES: tl.tensor,
    WEIGHT: tl.tensor,
    RATE: tl.tensor,
    SHIFT: tl.tensor,
    SLOTS: tl.tensor,
    POSITIONS: tl.tensor,
    INPUT_RING: tl.tensor,
    PREPARED: tl.tensor,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    GATE_COLUMNS: tl.constexpr,
    GATE_SPLITS: tl.constexpr,
    A_COLUMN: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: one head of one row."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    row, rows = tl.program_id(0), tl.num_programs(0)
    value_head, _, channel, live = _channels(KEY_HEADS, KEY_DIM, VALUE_DIM)
    relay(PDL)
    slot, position = tl.load(SLOTS + row), tl.load(POSITIONS + row)
    mixed = total(PLANES + row * COLUMNS + channel, rows * COLUMNS, live, SPLITS)
    mixed *= tl.load(WEIGHT + (TAPS - 1) * CHANNELS + channel, live, 0.0)
    for lag in tl.static_range(1, TAPS):
        exists = live & (slot >= 0) & (position >= lag)
        in_step = tl.load(SLOTS + row - lag, row >= lag, -1) == slot
        fresh = total(PLANES + (row - lag) * COLUMNS + channel, rows * COLUMNS, exists & in_step, SPLITS)
        kept = tl.load(
            INPUT_RING + (slot * RING + (position - lag) % RING) * CHANNELS + channel, exists & ~in_step, 0.0
        )
        mixed += tl.where(in_step, fresh, kept) * tl.load(WEIGHT + (TAPS - 1 - lag) * CHANNELS + channel, live, 0.0)
    mixed /= 1 + tl.exp(-mixed)

    prepared = PREPARED + row * (CHANNELS + 2 * VALUE_HEADS)
    if value_head < 0:
        mixed *= tl.rsqrt(tl.sum(mixed * mixed) + _UNIT_EPS) * tl.where(value_head < -KEY_HEADS, KEY_DIM**-0.5, 1.0)
    else:
        gates = GATES + row * GATE_COLUMNS + value_head
        b = total(gates, rows * GATE_COLUMNS, row < rows, GATE_SPLITS)
        a = total(gates + A_COLUMN, rows * GATE_COLUMNS, row < rows, GATE_SPLITS) + tl.load(SHIFT + value_head)
        softplus = tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
        tl.store(prepared + CHANNELS + value_head, tl.exp(-tl.load(RATE + value_head) * softplus))
        tl.store(prepared + CHANNELS + VALUE_HEADS + value_head, 1 / (1 + tl.exp(-b)))
    tl.store(prepared + channel, mixed, live)


@triton.jit
def _token(
    at: tl.tensor,
    exists: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's query, key, values, decay and strength, from a prepared row."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    head = tl.program_id(1)
    query = at + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + k
    decay = at + 2 * KEYS + VALUE_HEADS * VALUE_DIM + head
    return (
        tl.load(query, exists & (k < KEY_DIM), 0.0),
        tl.load(query + KEYS, exists & (k < KEY_DIM), 0.0),
        tl.load(at + 2 * KEYS + head * VALUE_DIM + v, exists & (v < VALUE_DIM), 0.0),
        tl.load(decay, exists, 0.0),
        tl.load(decay + VALUE_HEADS, exists, 0.0),
    )


@triton.jit(do_not_specialize=["rows", "by_row"])
def _scan(
    PREPARED: tl.tensor,
    PREPARED_RING: tl.tensor,
    MATRICES: tl.tensor,
    LENGTHS: tl.tensor,
    SLOTS: tl.tensor,
    POSITIONS: tl.tensor,
    DEPTHS: tl.tensor,
    READ: tl.tensor,
    rows: tl.tensor,
    by_row: tl.tensor,
    RING: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BV: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: BV rows of one head's matrix, for one slot or, `by_row`, for the sequence that begins at one row."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * (VALUE_DIM + 2)
    head, own = tl.program_id(1), tl.program_id(2)
    k, v = tl.arange(0, triton.next_power_of_2(KEY_DIM))[None, :], (tl.program_id(0) * BV + tl.arange(0, BV))[:, None]
    wait(PDL)
    slot = tl.load(SLOTS + own, by_row != 0, own)
    first, count, kept = rows, 0, 0
    for start in range(0, rows, 256):
        row = start + tl.arange(0, 256)
        matches = tl.load(SLOTS + row, row < rows, -2) == slot
        first = tl.minimum(first, tl.min(tl.where(matches, row, rows)))
        count += tl.sum(matches.to(tl.int32))
        kept += tl.sum((tl.load(DEPTHS + row, matches, 1) == 0).to(tl.int32))

    if (slot >= 0) & (count > 0) & ((by_row == 0) | (first == own)):
        position, live = tl.load(POSITIONS + first), (v < VALUE_DIM) & (k < KEY_DIM)
        stored = MATRICES + ((slot.to(tl.int64) * VALUE_HEADS + head) * VALUE_DIM + v) * KEY_DIM + k
        matrix = tl.load(stored, live & (position > 0), 0.0)
        accepted = tl.minimum(tl.maximum(position - tl.load(LENGTHS + slot), 0), RING)
        ring, step = PREPARED_RING + slot * (RING * WIDTH), PREPARED + first * WIDTH
        # Token n is the sequence's nth row of this step. Those below 0 are the drafts that were accepted before it.
        at = tl.where(accepted > 0, ring + (position - accepted) % RING * WIDTH, step)
        query, key, values, decay, strength = _token(at, count > 0, k, v, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
        for n in range(-accepted, count):
            at = tl.where(n + 1 < 0, ring + (position + n + 1) % RING * WIDTH, step + (n + 1) * WIDTH)
            upcoming = _token(at, n + 1 < count, k, v, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
            matrix *= decay
            matrix += (values - tl.sum(matrix * key, 1, keep_dims=True)) * strength * key
            read = tl.sum(matrix * query, 1, keep_dims=True)
            tl.store(READ + ((first + n) * VALUE_HEADS + head) * VALUE_DIM + v, read, (v < VALUE_DIM) & (n >= 0))
            if (n + 1 == kept) & (kept > 0):
                tl.store(stored, matrix, live)
            query, key, values, decay, strength = upcoming


@triton.jit
def _finish(
    PLANES: tl.tensor,
    PREPARED: tl.tensor,
    READ: tl.tensor,
    NORM_WEIGHT: tl.tensor,
    SCATTER: tl.tensor,
    SLOTS: tl.tensor,
    POSITIONS: tl.tensor,
    DEPTHS: tl.tensor,
    INPUT_RING: tl.tensor,
    PREPARED_RING: tl.tensor,
    LENGTHS: tl.tensor,
    X: tl.tensor,
    eps: tl.tensor,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    Z_COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: one head of one row. It goes into the rings unless a later row takes its place there."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    row, rows = tl.program_id(0), tl.num_programs(0)
    value_head, d, channel, live = _channels(KEY_HEADS, KEY_DIM, VALUE_DIM)
    relay(PDL)
    slot, position = tl.load(SLOTS + row), tl.load(POSITIONS + row)
    if (slot >= 0) & (tl.load(SLOTS + row + RING, row + RING < rows, -1) != slot):
        place = slot * RING + position % RING
        inputs = total(PLANES + row * COLUMNS + channel, rows * COLUMNS, live, SPLITS)
        tl.store(INPUT_RING + place * CHANNELS + channel, inputs, live)
        source, target = (
            PREPARED + row * (CHANNELS + 2 * VALUE_HEADS),
            PREPARED_RING + place * (CHANNELS + 2 * VALUE_HEADS),
        )
        tl.store(target + channel, tl.load(source + channel, live), live)
        gates, has_gates = CHANNELS + d * VALUE_HEADS + value_head, (d < 2) & (value_head >= 0)
        tl.store(target + gates, tl.load(source + gates, has_gates), has_gates)
        goes_on = tl.load(SLOTS + row + 1, row + 1 < rows, -1) == slot
        last_kept = (tl.load(DEPTHS + row) == 0) & (tl.load(DEPTHS + row + 1, goes_on, 1) > 0)
        tl.store(LENGTHS + slot, position + 1, last_kept & (value_head == 0))
    if value_head >= 0:
        natural = value_head * VALUE_DIM + d
        read = tl.load(READ + row * (VALUE_HEADS * VALUE_DIM) + natural, live & (slot >= 0), 0.0)
        z = total(PLANES + row * COLUMNS + Z_COLUMN + natural, rows * COLUMNS, live & (slot >= 0), SPLITS)
        x = read * tl.rsqrt(tl.sum(read * read) / VALUE_DIM + eps) * tl.load(NORM_WEIGHT + d, live, 0.0)
        column = natural if SCATTER is None else tl.load(SCATTER + natural, live, 0)
        tl.store(X + row * WIDTH + column, narrow(x * z / (1 + tl.exp(-z)), X.dtype.element_ty), live)


def delta_net(
    launch: Launcher,
    planes: Tensor,
    gates: Tensor,
    rule: DeltaRule,
    rows: DeltaRows,
    state: DeltaState,
    permutation: Permutation | None,
    dtype: torch.dtype,
) -> Tensor:
    shape, (splits, count, columns), slots = rule.shape, planes.shape, len(state.lengths)
    values, heads = shape.value_heads * shape.value_dim, 2 * shape.key_heads + shape.value_heads
    scatter, width = (None, values) if permutation is None else (permutation.scatter, permutation.width)
    x = (planes.new_empty if width == values else planes.new_zeros)(count, width, dtype=dtype)
    prepared, read = planes.new_empty(count, state.prepared.shape[2]), planes.new_empty(count, values)
    common = {
        "PREPARED": prepared, "SLOTS": rows.slots, "POSITIONS": rows.positions, "RING": state.ring,
        "KEY_HEADS": shape.key_heads, "VALUE_HEADS": shape.value_heads, "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim, "num_warps": 1,
    }  # fmt: skip
    launch(
        _convolve, (count, heads),
        PLANES=planes, GATES=gates, WEIGHT=rule.convolution, RATE=rule.rate, SHIFT=rule.shift, INPUT_RING=state.inputs,
        COLUMNS=columns, SPLITS=splits, GATE_COLUMNS=gates.shape[2], GATE_SPLITS=len(gates), A_COLUMN=rule.a_column,
        TAPS=shape.taps, **common,
    )  # fmt: skip
    launch(
        _scan, (triton.cdiv(shape.value_dim, _SCAN_VALUES), shape.value_heads, min(count, slots)),
        PREPARED_RING=state.prepared, MATRICES=state.matrices, LENGTHS=state.lengths, DEPTHS=rows.depths, READ=read,
        rows=count, by_row=int(count <= slots), BV=_SCAN_VALUES, **common,
    )  # fmt: skip
    launch(
        _finish, (count, heads),
        PLANES=planes, READ=read, NORM_WEIGHT=rule.norm_weight, SCATTER=scatter, DEPTHS=rows.depths,
        INPUT_RING=state.inputs, PREPARED_RING=state.prepared, LENGTHS=state.lengths, X=x, eps=rule.eps,
        COLUMNS=columns, SPLITS=splits, Z_COLUMN=rule.z_column, WIDTH=width, **common,
    )  # fmt: skip
    return x
