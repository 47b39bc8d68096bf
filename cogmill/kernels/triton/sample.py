"""Sampling with no sort, in three kernels.

1. Across the vocabulary: apply the penalties and any mask, and note the largest score in every 128.
2. Across the vocabulary: list the few tokens that could pass the cuts.
3. One program a row: find each cut exactly, by bisection over that list, and draw.

The list's order varies from run to run. Nothing depends on it: counts and masses are integers, and ties go to the
lowest id.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels import sampler_state as column
from cogmill.kernels.sampler_state import SamplerState
from cogmill.kernels.triton.common import relay
from cogmill.kernels.triton.launch import Launcher

_BLOCK = 2048


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """An unsigned integer that sorts as the float does."""
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def _mass(relative: tl.tensor) -> tl.tensor:
    """A probability relative to the likeliest token's, in fixed point."""
    return (tl.exp(relative) * 1099511627776.0).to(tl.int64)


@triton.jit
def _mix(h: tl.tensor) -> tl.tensor:
    h = (h ^ (h >> 16)) * 0x85EBCA6B
    h = (h ^ (h >> 13)) * 0xC2B2AE35
    return h ^ (h >> 16)


@triton.jit
def _gumbel(int_params: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    first = tl.load(int_params + column.KEY_LOW).to(tl.uint32, bitcast=True)
    second = tl.load(int_params + column.KEY_HIGH).to(tl.uint32, bitcast=True)
    stream = _mix(first + position.to(tl.uint32) * 0x9E3779B9)
    bits = _mix(_mix(token.to(tl.uint32) ^ stream) + second)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) / 8388608.0))


@triton.jit
def _score(
    LOGITS: tl.tensor,
    FLOAT_PARAMS: tl.tensor,
    INT_PARAMS: tl.tensor,
    LAST_SEEN: tl.tensor,
    COUNTS: tl.tensor,
    BIAS: tl.tensor,
    MIN_POSITION: tl.tensor,
    MASKS: tl.tensor,
    DRAFTS: tl.tensor,
    DEPTHS: tl.tensor,
    SEQ_IDS: tl.tensor,
    POSITIONS: tl.tensor,
    SCORES: tl.tensor,
    PEAKS: tl.tensor,
    TALLY: tl.tensor,
    stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    block, row = tl.program_id(0), tl.program_id(1)
    group = block * (BLOCK // 128) + tl.arange(0, BLOCK // 128)
    token = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    live = token < VOCABULARY
    relay(PDL)
    seq_id, position = tl.load(SEQ_IDS + row), tl.load(POSITIONS + row)
    if seq_id >= 0:
        at, float_params = seq_id * VOCABULARY + token, FLOAT_PARAMS + seq_id * column.FLOATS
        score = tl.load(LOGITS + row * stride + token, live, 0.0)
        last_seen = tl.load(LAST_SEEN + at, live, -1)
        oldest = tl.maximum(position - tl.load(INT_PARAMS + seq_id * column.INTS + column.REPETITION_RANGE), 0)
        seen = last_seen >= oldest
        repetition, counts = tl.load(float_params + column.REPETITION_PENALTY), tl.load(COUNTS + at, live, 0.0)
        if DEPTHS is not None:
            depth = tl.load(DEPTHS + row)
            for n in range(depth):
                drafted = token == tl.load(DRAFTS + seq_id * (1 + column.MAX_DRAFTS) + 1 + n)
                seen |= drafted & (position - depth + n >= oldest)
                counts += drafted.to(tl.float32)
        score = tl.where(seen, tl.where(score > 0, score / repetition, score * repetition), score)
        score -= tl.where(
            counts > 0,
            tl.load(float_params + column.PRESENCE_PENALTY) + tl.load(float_params + column.FREQUENCY_PENALTY) * counts,
            0.0,
        )
        score += tl.load(BIAS + at, live, 0.0)
        score = tl.where(score == score, score, float("inf"))  # a maximum would pass over NaN
        if MASKS is None:
            allowed = tl.load(MIN_POSITION + at, live, 0) <= position
        else:
            words = tl.load(MASKS + row * ((VOCABULARY + 31) // 32) + (token >> 5), live, 0)
            allowed = ((words >> (token & 31)) & 1) != 0
        score = tl.where(live & allowed, score, float("-inf"))
        tl.store(SCORES + row * VOCABULARY + token, score, mask=live)
        tl.store(PEAKS + row * tl.num_programs(0) * (BLOCK // 128) + group, tl.max(score, 1))
        tl.store(TALLY + row * 2 + tl.arange(0, 2), 0, mask=block == 0)


@triton.jit
def _peaks(PEAKS: tl.tensor, row: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    group = tl.arange(0, triton.next_power_of_2(GROUPS))
    return tl.load(PEAKS + row * GROUPS + group, mask=group < GROUPS, other=float("-inf"))


@triton.jit
def _shortlist(
    SCORES: tl.tensor,
    PEAKS: tl.tensor,
    FLOAT_PARAMS: tl.tensor,
    INT_PARAMS: tl.tensor,
    SEQ_IDS: tl.tensor,
    POSITIONS: tl.tensor,
    TALLY: tl.tensor,
    LISTED: tl.tensor,
    IDS: tl.tensor,
    VOCABULARY: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """TALLY[row] gets the list's length, and the mass of the whole vocabulary where top-p needs it."""
    row, token = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    relay(PDL)
    seq_id = tl.load(SEQ_IDS + row)
    if seq_id >= 0:
        peaks = _peaks(PEAKS, row, GROUPS)
        top = tl.max(peaks)
        if tl.abs(top) < float("inf"):
            float_params, int_params = FLOAT_PARAMS + seq_id * column.FLOATS, INT_PARAMS + seq_id * column.INTS
            top_k, top_p = tl.load(int_params + column.TOP_K), tl.load(float_params + column.TOP_P)
            score = tl.load(SCORES + row * VOCABULARY + token, mask=token < VOCABULARY, other=float("-inf"))
            keep = score > float("-inf")
            if top_k > 0:  # the k-th highest peak is no higher than the k-th highest score; 18 of its bits will do
                ranks, floor, bit = _rank(peaks), tl.zeros((), tl.uint32), tl.full((), 0x80000000, tl.uint32)
                for _ in range(18):
                    floor = tl.where(tl.sum((ranks >= (floor | bit)).to(tl.int32)) >= top_k, floor | bit, floor)
                    bit >>= 1
                keep &= _rank(score) >= floor
            else:
                relative = (score - top) / tl.load(float_params + column.TEMPERATURE)
                if top_p < 1:  # even all together, the tokens below this bound weigh less than 1 - top_p
                    keep &= relative >= tl.log((1 - top_p) / VOCABULARY)
                    tl.atomic_add(TALLY + row * 2 + 1, tl.sum(_mass(relative)), sem="relaxed")
                else:  # no cut depends on other blocks, so only this block's winner matters
                    keep &= relative >= tl.load(float_params + column.LOG_MIN_P)
                    noisy = tl.where(
                        keep, relative + _gumbel(int_params, tl.load(POSITIONS + row), token), float("-inf")
                    )
                    keep &= noisy == tl.max(noisy)
            count = tl.sum(keep.to(tl.int32))
            if count > 0:
                start = tl.atomic_add(TALLY + row * 2, count.to(tl.int64), sem="relaxed").to(tl.int32)
                at = row * VOCABULARY + start + tl.cumsum(keep.to(tl.int32), 0) - 1
                tl.store(LISTED + at, score, mask=keep)
                tl.store(IDS + at, token, mask=keep)


@triton.jit
def _weigh(
    listed: tl.tensor, count: tl.tensor, floor: tl.tensor, top: tl.tensor, temperature: tl.tensor, MASS: tl.constexpr
) -> tl.tensor:
    """How many listed tokens rank at `floor` or above, or their mass."""
    sums = tl.zeros((1024,), tl.int64 if MASS else tl.int32)
    for start in range(0, count, 1024):
        at = start + tl.arange(0, 1024)
        score = tl.load(listed + at, mask=at < count, other=float("-inf"))
        above = (at < count) & (_rank(score) >= floor)
        sums += tl.where(above, _mass((score - top) / temperature), 0) if MASS else above.to(tl.int32)
    return tl.sum(sums)


@triton.jit
def _cut(
    listed: tl.tensor, count: tl.tensor, target: tl.tensor, top: tl.tensor, temperature: tl.tensor, MASS: tl.constexpr
) -> tl.tensor:
    """The highest floor that keeps `target` tokens, or that much mass. It is built from the top bit down."""
    floor, bit = tl.zeros((), tl.uint32), tl.full((), 0x80000000, tl.uint32)
    for _ in range(32):
        floor = tl.where(_weigh(listed, count, floor | bit, top, temperature, MASS) >= target, floor | bit, floor)
        bit >>= 1
    return floor


@triton.jit
def _remember(
    LAST_SEEN: tl.tensor,
    COUNTS: tl.tensor,
    seq_id: tl.tensor,
    token: tl.tensor,
    position: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    tl.store(LAST_SEEN + seq_id * VOCABULARY + token, position)
    tl.store(COUNTS + seq_id * VOCABULARY + token, tl.load(COUNTS + seq_id * VOCABULARY + token) + 1)


@triton.jit
def _draw(
    LISTED: tl.tensor,
    IDS: tl.tensor,
    PEAKS: tl.tensor,
    TALLY: tl.tensor,
    FLOAT_PARAMS: tl.tensor,
    INT_PARAMS: tl.tensor,
    LAST_SEEN: tl.tensor,
    COUNTS: tl.tensor,
    LAST_TOKEN: tl.tensor,
    SEQ_IDS: tl.tensor,
    POSITIONS: tl.tensor,
    TOKENS: tl.tensor,
    VOCABULARY: tl.constexpr,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Given the history (LAST_SEEN, COUNTS and LAST_TOKEN), it also commits what it draws."""
    row = tl.program_id(0)
    relay(PDL)
    seq_id, position = tl.load(SEQ_IDS + row), tl.load(POSITIONS + row)
    winner = tl.full((), -1, tl.int32)
    if seq_id >= 0:
        float_params, int_params = FLOAT_PARAMS + seq_id * column.FLOATS, INT_PARAMS + seq_id * column.INTS
        listed = LISTED + row * VOCABULARY
        count, top = tl.load(TALLY + row * 2).to(tl.int32), tl.max(_peaks(PEAKS, row, GROUPS))
        greedy = tl.load(float_params + column.TEMPERATURE) == 0
        top_p, top_k = tl.load(float_params + column.TOP_P), tl.load(int_params + column.TOP_K)
        temperature, floor = tl.where(greedy, 1.0, tl.load(float_params + column.TEMPERATURE)), tl.zeros((), tl.uint32)
        if top_k > 1:
            floor = _cut(listed, count, top_k, top, temperature, False)
        elif top_k == 1:
            floor = _rank(top)
        if top_p < 1:
            mass = tl.load(TALLY + row * 2 + 1)
            if top_k > 0:
                mass = _weigh(listed, count, floor, top, temperature, True)
            target = tl.maximum((mass.to(tl.float64) * top_p).to(tl.int64), 1)
            floor = tl.maximum(floor, _cut(listed, count, target, top, temperature, True))

        best, best_id = tl.full((1024,), float("-inf"), tl.float32), tl.full((1024,), VOCABULARY, tl.int32)
        for start in range(0, count, 1024):
            at = start + tl.arange(0, 1024)
            score = tl.load(listed + at, mask=at < count, other=float("-inf"))
            token = tl.load(IDS + row * VOCABULARY + at, mask=at < count, other=0)
            relative = (score - top) / temperature
            keep = (at < count) & (_rank(score) >= floor) & (relative >= tl.load(float_params + column.LOG_MIN_P))
            noisy = relative + tl.where(greedy, 0.0, _gumbel(int_params, position, token))
            better = keep & ((noisy > best) | ((noisy == best) & (token < best_id)))
            best, best_id = tl.where(better, noisy, best), tl.where(better, token, best_id)
        if count > 0:
            winner = tl.min(tl.where(best == tl.max(best), best_id, VOCABULARY))
            if COUNTS is not None:
                _remember(LAST_SEEN, COUNTS, seq_id, winner, position, VOCABULARY)
        if COUNTS is not None:
            tl.store(LAST_TOKEN + seq_id, tl.maximum(winner, 0))
    tl.store(TOKENS + row, winner)


@triton.jit(do_not_specialize=["rows"])
def _commit(
    TOKENS: tl.tensor,
    LAST_SEEN: tl.tensor,
    COUNTS: tl.tensor,
    LAST_TOKEN: tl.tensor,
    DRAFTS: tl.tensor,
    DEPTHS: tl.tensor,
    SEQ_IDS: tl.tensor,
    POSITIONS: tl.tensor,
    rows: tl.tensor,
    VOCABULARY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The program of a sequence's first row goes on through the rows whose drafts were drawn."""
    row = tl.program_id(0)
    relay(PDL)
    seq_id = tl.load(SEQ_IDS + row)
    counts = (seq_id >= 0) & (tl.load(DEPTHS + row) == 0)
    while counts:
        token = tl.load(TOKENS + row)
        if token >= 0:
            _remember(LAST_SEEN, COUNTS, seq_id, token, tl.load(POSITIONS + row), VOCABULARY)
        tl.store(LAST_TOKEN + seq_id, tl.maximum(token, 0))
        row += 1
        depth = tl.load(DEPTHS + row, mask=row < rows, other=0)
        counts = (depth > 0) & (tl.load(DRAFTS + seq_id * (1 + column.MAX_DRAFTS) + depth) == token)


def draw(
    launch: Launcher,
    logits: Tensor,
    state: SamplerState,
    seq_ids: Tensor,
    positions: Tensor,
    depths: Tensor,
    masks: Tensor | None = None,
) -> Tensor:
    return _sample(launch, logits, state, seq_ids, positions, depths, masks)


def commit(
    launch: Launcher, tokens: Tensor, state: SamplerState, seq_ids: Tensor, positions: Tensor, depths: Tensor
) -> None:
    launch(
        _commit, (len(tokens),),
        TOKENS=tokens, **_history(state), DRAFTS=state.drafts, DEPTHS=depths, SEQ_IDS=seq_ids, POSITIONS=positions,
        rows=len(tokens), VOCABULARY=state.bias.shape[1], num_warps=1,
    )  # fmt: skip


def draw_and_commit(
    launch: Launcher, logits: Tensor, state: SamplerState, seq_ids: Tensor, positions: Tensor
) -> Tensor:
    return _sample(launch, logits, state, seq_ids, positions, None, None)


def _history(state: SamplerState) -> dict[str, Tensor | None]:
    return {"LAST_SEEN": state.last_seen, "COUNTS": state.counts, "LAST_TOKEN": state.last_token}


def _sample(
    launch: Launcher,
    logits: Tensor,
    state: SamplerState,
    seq_ids: Tensor,
    positions: Tensor,
    depths: Tensor | None,
    masks: Tensor | None,
) -> Tensor:
    """Without `depths`, the last kernel commits too."""
    commit_to, drafts = (_history(state), None) if depths is None else (dict.fromkeys(_history(state)), state.drafts)
    rows, vocabulary = len(logits), state.bias.shape[1]
    blocks = triton.cdiv(vocabulary, _BLOCK)
    groups = blocks * _BLOCK // 128
    scores, listed, peaks = (logits.new_empty(rows, width) for width in (vocabulary, vocabulary, groups))
    ids, tokens = seq_ids.new_empty(rows, vocabulary), seq_ids.new_empty(rows)
    shared = {
        "FLOAT_PARAMS": state.float_params,
        "INT_PARAMS": state.int_params,
        "SEQ_IDS": seq_ids,
        "POSITIONS": positions,
        "PEAKS": peaks,
        "TALLY": seq_ids.new_empty(rows, 2, dtype=torch.int64),
        "VOCABULARY": vocabulary,
    }
    launch(
        _score, (blocks, rows),
        **shared, LOGITS=logits, LAST_SEEN=state.last_seen, COUNTS=state.counts, BIAS=state.bias,
        MIN_POSITION=state.min_position, MASKS=masks, DRAFTS=drafts, DEPTHS=depths, SCORES=scores,
        stride=logits.stride(0), BLOCK=_BLOCK,
    )  # fmt: skip
    launch(_shortlist, (blocks, rows), **shared, SCORES=scores, LISTED=listed, IDS=ids, GROUPS=groups, BLOCK=_BLOCK)
    launch(_draw, (rows,), **shared, **commit_to, LISTED=listed, IDS=ids, TOKENS=tokens, GROUPS=groups)
    return tokens
