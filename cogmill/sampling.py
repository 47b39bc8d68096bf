"""The one sampler, for every runtime: a request's parameters and history, laid out for the sampling kernel."""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cogmill.kernels.backend import Backend
from cogmill.kernels.sample import NEVER, SamplerState
from cogmill.kernels.transfer import to_device
from cogmill.request import Params

_COLDEST = 1e-10  # a lower temperature would overflow float32, and changes nothing


@dataclass(frozen=True)
class Sampling:
    """Everything that decides a request's draws, apart from the logits."""

    params: Params
    seed: int
    end_ids: Collection[int]
    vocabulary: int  # ids from here on are the model's padding, and have no text
    first_tokens: Sequence[int] | None = None  # token healing: what the first token must be one of


class Sampler:
    def __init__(self, backend: Backend, slots: int, vocabulary: int) -> None:
        def zeros(dtype: torch.dtype, *width: int) -> Tensor:
            return torch.zeros(slots, *width, dtype=dtype, device=backend.device)

        self._backend, self._vocabulary = backend, vocabulary
        self.state = SamplerState(
            reals=zeros(torch.float32, 6),
            wholes=zeros(torch.int32, 4),
            last_seen=zeros(torch.int32, vocabulary),
            counts=zeros(torch.float32, vocabulary),
            bias=zeros(torch.float32, vocabulary),
            opens=zeros(torch.int32, vocabulary),
            newest=zeros(torch.int32),
        )

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        return self._backend.sample(logits, self.state, slots, positions)

    def assign(self, slot: int, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> None:
        """Give a slot to a sequence. It has tokens beyond its prompt if it was set aside and is now resuming."""
        params, state, device = sampling.params, self.state, self._backend.device
        greedy = params.temperature == 0
        reals = [
            0 if greedy else max(params.temperature, _COLDEST),
            1 if greedy else params.top_p,
            math.log(params.min_p) if params.min_p else -math.inf,
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
        ]
        top_k = 1 if greedy else params.top_k if params.top_k < self._vocabulary else 0
        key = struct.unpack("<2i", hashlib.blake2b(sampling.seed.to_bytes(8), digest_size=8).digest())
        state.reals[slot] = to_device(reals, torch.float32, device)
        state.wholes[slot] = to_device([top_k, params.repetition_range or NEVER, *key], torch.int32, device)

        start = max(0, len(tokens) - params.repetition_range) if params.repetition_range else 0
        self._write(state.last_seen[slot], -1, {token: at for at, token in enumerate(tokens[start:], start)})
        self._write(state.counts[slot], 0, Counter(tokens[prompt_length:]))
        self._write(state.bias[slot], 0, params.logit_bias)

        healing = sampling.first_tokens is not None
        opens = dict.fromkeys(sampling.first_tokens or (), 0)
        if params.min_new_tokens:
            opens |= dict.fromkeys(sampling.end_ids, min(prompt_length + params.min_new_tokens, NEVER))
        self._write(state.opens[slot], prompt_length + 1 if healing else 0, opens)
        state.opens[slot, sampling.vocabulary :].fill_(NEVER)

    def _write(self, row: Tensor, default: int, entries: dict[int, int] | dict[int, float]) -> None:
        row.fill_(default)
        if known := {token: value for token, value in entries.items() if token < self._vocabulary}:
            tokens = to_device(list(known), torch.int64, row.device)
            row.index_copy_(0, tokens, to_device(list(known.values()), row.dtype, row.device))
