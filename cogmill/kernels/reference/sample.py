"""Drawing one token a row: penalties, cuts and Gumbel-max.

The noise is a hash of (seed, position, token id). So there is no generator state, a draw needs no normalised
probabilities, and neither the batch nor a restart can change it.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cogmill.kernels.sampler_state import FAILED, SamplerState

# A row takes a few dozen small operations, for which NumPy's overhead is a fraction of PyTorch's.

_LOWEST = np.finfo(np.float32).min


def draw(
    logits: Tensor, state: SamplerState, seq_ids: Tensor, positions: Tensor, depths: Tensor, masks: Tensor | None = None
) -> Tensor:
    tokens = [
        FAILED
        if seq_id < 0
        else _draw(_row(logits, row), state, seq_id, position, depth, None if masks is None else _row(masks, row))
        for row, (seq_id, position, depth) in enumerate(_lists(seq_ids, positions, depths))
    ]
    return torch.from_numpy(np.array(tokens, np.int32)).to(logits.device)


def commit(tokens: Tensor, state: SamplerState, seq_ids: Tensor, positions: Tensor, depths: Tensor) -> None:
    kept = None  # the token of the row before, if it counts
    for token, seq_id, position, depth in _lists(tokens, seq_ids, positions, depths):
        counts = seq_id >= 0 and (depth == 0 or kept == int(_cells(state.drafts)[seq_id, depth]))
        kept = token if counts else None
        if counts:
            _cells(state.last_token)[seq_id] = max(token, 0)
        if counts and token != FAILED:
            _cells(state.last_seen)[seq_id, token] = position
            _cells(state.counts)[seq_id, token] += 1


def draw_and_commit(logits: Tensor, state: SamplerState, seq_ids: Tensor, positions: Tensor) -> Tensor:
    tokens = draw(logits, state, seq_ids, positions, depths := torch.zeros_like(seq_ids))
    commit(tokens, state, seq_ids, positions, depths)
    return tokens


def _lists(*columns: Tensor) -> Iterator[tuple[int, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True)


def _row(tensor: Tensor, index: int) -> NDArray[Any]:
    row: NDArray[Any] = tensor.numpy()[index] if tensor.is_cpu else tensor[index].cpu().numpy()
    return row


def _cells(tensor: Tensor) -> Any:
    return tensor.numpy() if tensor.is_cpu else tensor


def _draw(
    logits: NDArray[np.float32],
    state: SamplerState,
    seq_id: int,
    position: int,
    depth: int,
    mask: NDArray[np.int32] | None,
) -> int:
    temperature, top_p, log_min_p, repetition, presence, frequency = _row(state.float_params, seq_id).tolist()
    top_k, repetition_range, *key = _row(state.int_params, seq_id).tolist()
    bias, last_seen, counts = (_row(table, seq_id) for table in (state.bias, state.last_seen, state.counts))
    if depth:
        last_seen, counts = last_seen.copy(), counts.copy()
        for at, draft in enumerate(_row(state.drafts, seq_id)[1 : depth + 1], position - depth):
            last_seen[draft], counts[draft] = at, counts[draft] + 1
    scores = logits[: len(bias)] + bias
    if repetition != 1:
        seen = np.flatnonzero(last_seen >= max(position - repetition_range, 0))
        raw = logits[seen]
        scores[seen] = np.where(raw > 0, raw / repetition, raw * repetition) + bias[seen]
    if presence or frequency:
        drawn = np.flatnonzero(counts > 0)
        scores[drawn] -= presence + frequency * counts[drawn]
    if mask is None:
        scores[_row(state.min_position, seq_id) > position] = -np.inf
    else:
        np.putmask(
            scores, np.unpackbits(~mask.view(np.uint8), count=len(scores), bitorder="little").view(bool), -np.inf
        )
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
    tokens = _top(scores, top_k) if top_k else np.arange(len(scores))
    relative = ((kept := scores[tokens]) - kept.max()) / temperature
    floor = max(log_min_p, -1e30)
    if top_p < 1:
        falling = -np.sort(-relative)
        mass = np.cumsum(np.exp(falling), dtype=np.float64)
        floor = max(floor, falling[np.searchsorted(mass, top_p * mass[-1])])  # the token that crosses top_p stays
    return np.compress(relative >= floor, tokens)


def _top(scores: NDArray[np.float32], k: int) -> NDArray[np.intp]:
    """The k-th highest of the groups' maxima is no higher than the k-th highest score, and far quicker to find."""
    peaks = scores[: len(scores) // 32 * 32].reshape(32, -1).max(0)
    floor = np.partition(peaks, -k)[-k] if k <= len(peaks) else -np.inf
    near = np.flatnonzero(scores >= max(floor, _LOWEST))  # a mask may leave fewer than k
    k = min(k, len(near))
    return np.compress((found := scores[near]) >= np.partition(found, -k)[-k], near)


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
    return np.asarray(h ^ (h >> 16))
