"""A stage with its layers' states and its buffers, on its device."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from cogmill.adapters.pool import PoolShare
from cogmill.engine.pages import RESERVED_PAGES, pages_for
from cogmill.engine.scheduler import Capacity
from cogmill.kernels.backend import Backend
from cogmill.kernels.cpu.replay import Replays
from cogmill.kernels.delta_net import DeltaRows, DeltaState
from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Attention, LoraRows, Ops, Scoring, SiteKinds, Span
from cogmill.kernels.tuning import Tuning
from cogmill.kernels.variants import retuned
from cogmill.model import graphs, state
from cogmill.model.layers.batch import Batch, Placement
from cogmill.model.layers.rope import Rope
from cogmill.model.relay import Inbox
from cogmill.model.rows import (
    ADAPTER,
    DEPTH,
    FREQUENCY_SET,
    LORA_PLACE,
    LORA_SCALE,
    POSITION,
    SLOT,
    STATE_SLOT,
    TOKEN,
    WINDOW_SLOT,
    DecodeInputs,
    Row,
    window_spans,
)
from cogmill.model.stage import Stage

_LONGEST_CHECK = 1024  # rows in a step of the checks at start, which may be more than a chunk


class StageForward:
    def __init__(
        self,
        stage: Stage,
        backend: Backend,
        rope: Rope,
        capacity: Capacity,
        rows: int,
        cache_bits: int = 16,
        pool: PoolShare | None = None,
        *,
        lacks_tokens: bool = False,
    ) -> None:
        """`rows` is the most that a decode step has. A draft model `lacks_tokens` if the main one has more."""
        config, mixers = stage.config, [stage.config.mixers[n] for n in stage.numbers]
        self.stage, self.backend, self.rope, self.capacity, self._pool = stage, backend, rope, capacity, pool
        self._local_rope = config.local_rope and Rope(*config.local_rope, 0, None, None, backend.device)
        self._lacks_tokens = lacks_tokens
        self._slides = capacity.window is not None
        pages = RESERVED_PAGES + capacity.pages
        window_pages = RESERVED_PAGES + capacity.window_pages if self._slides else pages
        counts = state.Counts(pages, window_pages, capacity.slots, capacity.drafts)
        self._states = state.allocate(mixers, counts, backend.dtype, backend.device, cache_bits, stage.numbers.start)
        self.bytes_per_token = sum(state.footprint(mixers, backend.dtype, cache_bits)[:2]) // PAGE
        self._inputs = DecodeInputs(rows, pages_for(capacity.context), backend.device, slides=self._slides)
        streamed = 0 if stage.handover is None else max(capacity.chunk, _LONGEST_CHECK)
        self.inbox = Inbox(streamed, stage.stream_width, backend.device)

    def retuned(self, tuning: Tuning) -> Self:
        """A copy with other launch settings, which shares the weights and the cache."""
        other = copy.copy(self)
        other.backend = retuned(self.backend, tuning)
        return other

    def prompts(self) -> graphs.PromptGraphs:
        """A function from a step of prompts to what `Stage.forward` gives."""
        return graphs.PromptGraphs(self._prefill, self._prompt_attention, self.backend.device)

    def step(self, function: graphs.Decode, most_rows: int) -> graphs.DecodeGraphs:
        """From a function of a decode step's fields to one of its rows."""
        if self.backend.replays_in_c:
            function = Replays(function)
        return graphs.DecodeGraphs(function, self._inputs, most_rows)

    def decode(self, tokens: Tensor, fields: Tensor, kinds: SiteKinds | None) -> Tensor:
        """Inside a function that was given to `step`. Adapters apply at `kinds` of site, if that is given."""
        tables = [table for table in (self._inputs.table, self._inputs.window_table) if table is not None]
        attention = _by_window([self.backend.decode_attention(fields[POSITION], own[: len(tokens)]) for own in tables])
        return self._hidden(self.backend.decode, attention, tokens, fields, kinds)

    def logits(self, ops: Ops, hidden: Tensor, fields: Tensor, kinds: SiteKinds | None) -> Tensor:
        return self.stage.logits(ops, self.backend.head, hidden, self._lora(fields, kinds))

    def clear(self, pages: range) -> None:
        """Those pages, and the spare slot."""
        for own in self._states:
            own.clear(
                pages if isinstance(own, KVCache) else range(self.capacity.max_batch, self.capacity.max_batch + 1)
            )

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        """Each from one slot to another."""
        for source, target in copies:
            for own in self._states:
                if isinstance(own, DeltaState):
                    own.copy(source, target)

    def _prompt_attention(self, rows: Sequence[Row], spans: Sequence[Span]) -> Attention:
        each = [spans, window_spans(rows, spans)] if self._slides else [spans]
        return _by_window([self.backend.prefill_attention(own, self.backend.device) for own in each])

    def _prefill(self, fields: Tensor, attention: Attention, kinds: SiteKinds | None) -> Tensor:
        return self._hidden(self.backend.prefill, attention, fields[TOKEN], fields, kinds)

    def _lora(self, fields: Tensor, kinds: SiteKinds | None) -> LoraRows | None:
        if kinds is None or self._pool is None:
            return None
        return self._pool.rows(fields[ADAPTER], fields[LORA_PLACE], fields[LORA_SCALE].view(torch.float32), kinds)

    def _hidden(
        self, ops: Ops, attention: Attention, tokens: Tensor, fields: Tensor, kinds: SiteKinds | None
    ) -> Tensor:
        if self._lacks_tokens:  # reading another in place of one of them spoils a few drafts, and no more
            tokens = tokens.clamp(max=self.stage.config.vocabulary - 1)
        cos_sin = self.rope.cos_sin(fields[POSITION], fields[FREQUENCY_SET])
        local = self._local_rope.cos_sin(fields[POSITION], fields[FREQUENCY_SET]) if self._local_rope else cos_sin
        batch = Batch(
            ops,
            attention,
            tokens,
            full=Placement(cos_sin, fields[SLOT]),
            windowed=Placement(local, fields[WINDOW_SLOT if self._slides else SLOT]),
            delta_rows=DeltaRows(fields[STATE_SLOT], fields[POSITION], fields[DEPTH]),
            lora=self._lora(fields, kinds),
            query_scales=self.rope.query_scales(fields[POSITION]),
        )
        stream = self.inbox.stream[: len(tokens)] if self.stage.numbers.start else None
        return self.stage.forward(batch, self._states, stream)


def _by_window(each: Sequence[Attention]) -> Attention:
    """One that gives the layers with a window to the last of these, and the others to the first."""

    def attend(queries: Tensor, cache: KVCache, scoring: Scoring, permutation: Permutation | None) -> Tensor:
        return each[0 if scoring.window is None else -1](queries, cache, scoring, permutation)

    return attend
