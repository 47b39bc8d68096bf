"""Steps of the native model: forward, draw, commit."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from cogmill.engine.job import Job
from cogmill.engine.pages import pages_for
from cogmill.engine.readout import Readout
from cogmill.engine.scheduler import Capacity, Piece, Step
from cogmill.kernels.backend import Backend
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.ops import Attention, Ops, Span
from cogmill.kernels.transfer import to_device
from cogmill.model import graphs
from cogmill.model.layers import Batch
from cogmill.model.model import Model
from cogmill.model.rope import Rope
from cogmill.model.rows import (
    DRAW_SEQ_ID,
    FREQUENCY_SET,
    NEXT_POSITION,
    POSITION,
    SEQ_ID,
    SLOT,
    TOKEN,
    DecodeInputs,
    Row,
    fields_on,
    lora_rows,
    padding,
    rows_of,
)
from cogmill.sampling import Sampler

_SCORED_ROWS = 64  # prompt rows whose logits are held at once
_LONG_PROMPT = 512  # takes the dense product, which no graph holds


class ModelRunner:
    def __init__(self, model: Model, backend: Backend, rope: Rope, capacity: Capacity) -> None:
        config, adapters = model.config, model.adapters > 0
        self._model, self._rope, self._backend, self._device = model, rope, backend, backend.device
        self._sampler = Sampler(backend, capacity.max_batch, model.head.width)
        self._spare_page = capacity.pages  # beyond the pool: padding rows and warm-up write here
        self._padding = padding(self._spare_page)
        self._caches = [
            KVCache.allocate(capacity.pages + 1, config.kv_heads, config.head_dim, backend.dtype, self._device)
            for _ in model.layers
        ]
        self._inputs = DecodeInputs(capacity.max_batch, pages_for(capacity.context), self._device)

        self._sizes: Sequence[int] = range(1, capacity.max_batch + 1)
        self._decode_graphs: graphs.DecodeGraphs | None = None
        self._prompt_graphs: graphs.PromptGraphs | None = None
        if backend.capturable:
            self._sizes = graphs.batch_sizes(capacity.max_batch)
            self._inputs.upload([self._padding] * capacity.max_batch)
            self._decode_graphs = graphs.DecodeGraphs(self._run_decode, self._sizes, adapters=adapters)
            self._prompt_fields = fields_on(self._device, [self._padding] * graphs.PROMPT_SIZES[-1])
            # One set serves prompts with and without an adapter, since its kernels leave other rows alone.
            prefill = partial(self._run_short_prompts, adapted=adapters)
            self._prompt_graphs = graphs.PromptGraphs(prefill, graphs.PROMPT_SIZES)
            self._warm_up_long_prompts(adapters)

    def launch(self, step: Step[Job]) -> Readout:
        for job in step.admitted:
            self._sampler.assign(job.seq_id, job.sampling, job.tokens, job.prompt_length)
        adapted = any(piece.sequence.adapter for piece in step.pieces)
        rows = [row for piece in step.pieces for row in rows_of(piece, self._rope)]
        return (self._prefill if step.prefill else self._decode)(step.pieces, rows, adapted)

    def _decode(self, pieces: Sequence[Piece[Job]], rows: list[Row], adapted: bool) -> Readout:
        size, readout = graphs.padded_size(self._sizes, len(rows)), Readout()
        self._inputs.upload(rows + [self._padding] * (size - len(rows)))
        readout.add_draws(_drawing(pieces), *(self._decode_graphs or self._run_decode)(size, adapted))
        return readout

    def _run_decode(self, size: int, adapted: bool) -> tuple[Tensor, Tensor]:
        fields, last_token = self._inputs.fields[:, :size], self._sampler.state.last_token
        tokens = torch.where(fields[TOKEN] < 0, last_token.index_select(0, fields[SEQ_ID]), fields[TOKEN])
        attention = self._backend.decode_attention(fields[POSITION], self._inputs.table[:size])
        return self._sample(self._forward(self._backend.decode, attention, tokens, fields, adapted), fields, adapted)

    def _prefill(self, pieces: Sequence[Piece[Job]], rows: list[Row], adapted: bool) -> Readout:
        spans, readout = [Span(piece.start, piece.stop, piece.sequence.pages) for piece in pieces], Readout()
        fields, hidden = self._run_prompts(rows, spans, adapted)
        for end, (job, start, stop, _) in zip(_ends(pieces), pieces, strict=True):
            for first in range(start, stop, _SCORED_ROWS) if job.prompt_output else ():
                own = slice(end - stop + first, end - stop + min(stop, first + _SCORED_ROWS))
                readout.add_prompt(job, first, self._logits(hidden[own], fields[:, own], adapted))
        if drawing := _drawing(pieces):
            last = [row for row, _ in drawing]
            hidden = hidden[to_device(last, torch.int64, self._device)]
            drawn = self._sample(hidden, fields_on(self._device, [rows[row] for row in last]), adapted)
            readout.add_draws([(n, job) for n, (_, job) in enumerate(drawing)], *drawn)
        return readout

    def _run_prompts(self, rows: list[Row], spans: list[Span], adapted: bool) -> tuple[Tensor, Tensor]:
        """The rows' fields on the device, and their hidden states."""
        attention, recorded = self._backend.prefill_attention(spans, self._device), self._prompt_graphs
        if recorded is None or len(rows) > recorded.sizes[-1]:
            fields = fields_on(self._device, rows)
            return fields, self._forward(self._backend.prefill, attention, fields[TOKEN], fields, adapted)
        size = graphs.padded_size(recorded.sizes, len(rows))
        self._prompt_fields[:, :size] = fields_on(self._device, rows + [self._padding] * (size - len(rows)))
        return self._prompt_fields[:, : len(rows)], recorded(len(rows), attention)

    def _run_short_prompts(self, size: int, attention: Attention, *, adapted: bool) -> Tensor:
        fields = self._prompt_fields[:, :size]
        return self._forward(self._backend.prefill, attention, fields[TOKEN], fields, adapted)

    def _forward(self, ops: Ops, attention: Attention, tokens: Tensor, fields: Tensor, adapted: bool) -> Tensor:
        cos_sin = self._rope.cos_sin(fields[POSITION], fields[FREQUENCY_SET])
        batch = Batch(ops, attention, tokens, cos_sin, fields[SLOT], lora_rows(fields, adapted))
        return self._model.forward(batch, self._caches)

    def _logits(self, hidden: Tensor, fields: Tensor, adapted: bool) -> Tensor:
        return self._model.head(self._backend.head, hidden, lora_rows(fields, adapted))

    def _sample(self, hidden: Tensor, fields: Tensor, adapted: bool) -> tuple[Tensor, Tensor]:
        logits = self._logits(hidden, fields, adapted)
        return logits, self._sampler.draw_and_commit(logits, fields[DRAW_SEQ_ID], fields[NEXT_POSITION])

    def _warm_up_long_prompts(self, adapters: bool) -> None:
        """So that no request waits for their kernels to load."""
        spans = [Span(0, _LONG_PROMPT, [self._spare_page] * pages_for(_LONG_PROMPT))]
        for adapted in {False, adapters}:
            self._run_prompts([padding(self._spare_page, at) for at in range(_LONG_PROMPT)], spans, adapted)


def _ends(pieces: Sequence[Piece[Job]]) -> list[int]:
    return list(accumulate(piece.stop - piece.start for piece in pieces))


def _drawing(pieces: Sequence[Piece[Job]]) -> list[tuple[int, Job]]:
    """Each row that draws, with its job."""
    return [(end - 1, piece.sequence) for end, piece in zip(_ends(pieces), pieces, strict=True) if piece.draws]
