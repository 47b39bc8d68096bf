"""Drawing one token a row: penalties, cuts and Gumbel-max.

The noise is a hash of (seed, position, token id). So there is no generator state, a draw needs no normalised
probabilities, and neither the batch nor a restart can change it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FAILED = -1  # in place of a token, for a row whose logits hold NaN or leave nothing to draw
NEVER = 2**31 - 1


@dataclass(frozen=True)
class SamplerState:
    """One row for each slot, which a sequence keeps while it runs."""

    reals: (
        Tensor  # float32 [slots, 6]: temperature, top_p, log(min_p), and the repetition, presence, frequency penalties
    )
    wholes: Tensor  # int32 [slots, 4]: top_k (0 for none), the repetition range, and the two words of the noise key
    last_seen: Tensor  # int32 [slots, vocabulary]: the position where each token last stood, or -1
    counts: Tensor  # float32 [slots, vocabulary]: how often each was drawn
    bias: Tensor  # float32 [slots, vocabulary]
    opens: Tensor  # int32 [slots, vocabulary]: the first position at which each may be drawn
    newest: Tensor  # int32 [slots]: the last token drawn, where the next step reads it without the host


def sample(logits: Tensor, state: SamplerState, slots: Tensor, positions: Tensor) -> Tensor:
    """int32 [rows]: the token for each of `positions`, also recorded in `state`. A row whose slot is -1 is skipped."""
    tokens = []
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        token = FAILED if slot < 0 else _draw(row, state, slot, position)
        tokens.append(token)
        if slot >= 0:
            state.newest[slot] = max(token, 0)
        if token != FAILED:
            state.last_seen[slot, token] = position
            state.counts[slot, token] += 1
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _draw(logits: Tensor, state: SamplerState, slot: int, position: int) -> int:
    temperature, top_p, log_min_p, repetition, presence, frequency = state.reals[slot].tolist()
    top_k, reach, *key = state.wholes[slot].tolist()
    # One row at a time is a dozen small operations, for which NumPy's overhead is a fraction of PyTorch's.
    scores, last_seen, counts, bias, opens = (
        row.cpu().numpy()
        for row in (logits, state.last_seen[slot], state.counts[slot], state.bias[slot], state.opens[slot])
    )
    scores = scores[: len(bias)].copy()
    if repetition != 1:
        seen = np.flatnonzero(last_seen >= max(position - reach, 0))
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / repetition, scores[seen] * repetition)
    if presence or frequency:
        drawn = np.flatnonzero(counts > 0)
        scores[drawn] -= presence + frequency * counts[drawn]
    scores += bias
    scores[opens > position] = -np.inf
    if not math.isfinite(top := scores.max()):
        return FAILED
    if temperature == 0:
        return int(scores.argmax())
    tokens = survivors(scores, temperature, top_k, top_p, log_min_p)
    return int(tokens[((scores[tokens] - top) / temperature + gumbel(key, position, tokens)).argmax()])


def survivors(
    scores: NDArray[np.float32], temperature: float, top_k: int, top_p: float, log_min_p: float
) -> NDArray[np.intp]:
    """The ids that pass top-k, top-p and min-p, in that order. Tokens with equal scores stay or go together."""
    tokens = np.flatnonzero(scores >= np.partition(scores, -top_k)[-top_k]) if top_k else np.arange(len(scores))
    relative = (scores[tokens] - scores.max()) / temperature
    floor = max(log_min_p, -1e30)
    if top_p < 1:
        falling = -np.sort(-relative)
        mass = np.cumsum(np.exp(falling), dtype=np.float64)
        floor = max(floor, falling[np.searchsorted(mass, top_p * mass[-1])])  # the token that crosses top_p stays
    return np.compress(relative >= floor, tokens)


def gumbel(key: list[int], position: int, tokens: NDArray[np.intp]) -> NDArray[np.float32]:
    first, second = np.array(key, np.int32).view(np.uint32)[:, None]
    stream = _mix(first + np.array([position], np.uint32) * np.uint32(0x9E3779B9))
    bits = _mix(_mix(tokens.astype(np.uint32) ^ stream) + second)
    uniform = ((bits >> 9).astype(np.float32) + 0.5) / 2**23
    noise: NDArray[np.float32] = -np.log(-np.log(uniform))
    return noise


def _mix(h: NDArray[Any]) -> NDArray[Any]:
    """MurmurHash3's finalizer, on uint32: every input bit flips every output bit half the time."""
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    h ^= h >> 16
    return h
