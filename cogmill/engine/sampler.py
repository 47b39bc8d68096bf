"""Requests' parameters and history, laid out for the sampling kernels."""

import copy
import hashlib
import math
import struct
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cogmill.engine.sampling import Sampling
from cogmill.grammar.lexicon import Mask
from cogmill.kernels.backend import Backend
from cogmill.kernels.sampler_state import FLOATS, INTS, MAX_DRAFTS, NEVER, SamplerState
from cogmill.kernels.transfer import to_device

_COLDEST = 1e-10  # a lower temperature would overflow float32, and changes nothing


class MaskedRow(NamedTuple):
    row: int  # of the step's logits
    seq_id: int
    position: int
    depth: int
    mask: Mask


class Sampler:
    def __init__(self, backend: Backend, sequences: int, vocabulary: int) -> None:
        def zeros(dtype: torch.dtype, *width: int) -> Tensor:
            return torch.zeros(sequences, *width, dtype=dtype, device=backend.device)

        self._backend, self._vocabulary = backend, vocabulary
        self.state = SamplerState(
            float_params=zeros(torch.float32, FLOATS),
            int_params=zeros(torch.int32, INTS),
            last_seen=zeros(torch.int32, vocabulary),
            counts=zeros(torch.float32, vocabulary),
            bias=zeros(torch.float32, vocabulary),
            min_position=zeros(torch.int32, vocabulary),
            last_token=zeros(torch.int32),
            drafts=zeros(torch.int32, 1 + MAX_DRAFTS),
        )

    def with_backend(self, backend: Backend) -> Self:
        """A sampler with the same state, which draws with that backend's kernels."""
        other = copy.copy(self)
        other._backend = backend
        return other

    def draw(self, logits: Tensor, seq_ids: Tensor, positions: Tensor, depths: Tensor) -> Tensor:
        return self._backend.sampler.draw(logits, self.state, seq_ids, positions, depths)

    def commit(self, tokens: Tensor, seq_ids: Tensor, positions: Tensor, depths: Tensor) -> None:
        self._backend.sampler.commit(tokens, self.state, seq_ids, positions, depths)

    def draw_and_commit(self, logits: Tensor, seq_ids: Tensor, positions: Tensor) -> Tensor:
        return self._backend.sampler.draw_and_commit(logits, self.state, seq_ids, positions)

    def draw_masked(self, logits: Tensor, rows: Sequence[MaskedRow]) -> tuple[Tensor, Tensor]:
        """Draw and commit for some rows of `logits`. Returns those rows, and their tokens."""
        count, words = len(rows), -(-self._vocabulary // 32)
        column = -(-count // 4) * 4  # each starts on a 16-byte boundary, or Triton would compile the kernels again
        packed = np.zeros(4 * column + count * words, np.int32)  # so that one copy takes it all
        packed[: 4 * column].reshape(4, column)[:, :count].T[:] = [row[:4] for row in rows]
        for own, row in zip(packed[4 * column :].reshape(count, words), rows, strict=True):
            own[: len(row.mask)] = row.mask[:words]
        fields, masks = to_device(packed, torch.int32, self._backend.device).split([4 * column, count * words])
        chosen, seq_ids, positions, depths = fields.view(4, column)[:, :count]
        logits = logits.index_select(0, chosen)
        tokens = self._backend.sampler.draw(logits, self.state, seq_ids, positions, depths, masks.view(count, words))
        self.commit(tokens, seq_ids, positions, depths)
        return logits, tokens

    def set_drafts(self, seq_ids: Tensor, depths: Tensor, tokens: Tensor) -> None:
        """A depth of 0 is no draft, and lands in a column that nothing reads."""
        self.state.drafts.view(-1).scatter_(0, self._cells(seq_ids, depths), tokens)

    def inputs(self, known: Tensor, seq_ids: Tensor, depths: Tensor | None = None) -> Tensor:
        """Each row's input token. Where `known` is -1, it is the last one drawn, or else the draft at that depth."""
        held = self.state.last_token.index_select(0, seq_ids)
        if depths is not None:
            held = torch.where(
                depths > 0, self.state.drafts.view(-1).index_select(0, self._cells(seq_ids, depths)), held
            )
        return torch.where(known < 0, held, known)

    def _cells(self, seq_ids: Tensor, depths: Tensor) -> Tensor:
        return depths.add(seq_ids, alpha=1 + MAX_DRAFTS).long()

    def assign(self, seq_id: int, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> None:
        """Give a seq_id to a sequence. It has tokens beyond its prompt if it was set aside and is now resuming."""
        params, state, device = sampling.params, self.state, self._backend.device
        greedy = params.temperature == 0
        float_params = [
            0 if greedy else max(params.temperature, _COLDEST),
            1 if greedy else params.top_p,
            math.log(params.min_p) if params.min_p else -math.inf,
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
        ]
        top_k = 1 if greedy else params.top_k if params.top_k < self._vocabulary else 0
        key = struct.unpack("<2i", hashlib.blake2b(sampling.seed.to_bytes(8), digest_size=8).digest())
        state.float_params[seq_id] = to_device(float_params, torch.float32, device)
        state.int_params[seq_id] = to_device([top_k, params.repetition_range or NEVER, *key], torch.int32, device)

        start = max(0, len(tokens) - params.repetition_range) if params.repetition_range else 0
        self._write(state.last_seen[seq_id], -1, {token: at for at, token in enumerate(tokens[start:], start)})
        self._write(state.counts[seq_id], 0, Counter(tokens[prompt_length:]))
        self._write(state.bias[seq_id], 0, params.logit_bias)

        healing = sampling.first_tokens is not None
        min_position = dict.fromkeys(sampling.first_tokens or (), 0)
        if params.min_new_tokens:
            min_position |= dict.fromkeys(sampling.end_ids, min(prompt_length + params.min_new_tokens, NEVER))
        if sampling.constraint is not None and sampling.constraint.markers.binds:  # only a mask lets it end
            min_position |= dict.fromkeys(sampling.end_ids, NEVER)
        min_position |= dict.fromkeys(sampling.banned, NEVER)
        self._write(state.min_position[seq_id], prompt_length + 1 if healing else 0, min_position)
        state.min_position[seq_id, sampling.vocabulary :].fill_(NEVER)

    def _write(self, row: Tensor, default: int, entries: dict[int, int] | dict[int, float]) -> None:
        row.fill_(default)
        if known := {token: value for token, value in entries.items() if token < self._vocabulary}:
            tokens = to_device(list(known), torch.int64, row.device)
            row.index_copy_(0, tokens, to_device(list(known.values()), row.dtype, row.device))
