"""Steps of the native model: the scheduler's integers become tensors, in one copy, and the model runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from cogmill.engine.job import Job
from cogmill.engine.pages import pages_for
from cogmill.engine.readout import Readout
from cogmill.engine.scheduler import Capacity, Piece, Step
from cogmill.kernels.attention import Attention, Span
from cogmill.kernels.common import PAGE
from cogmill.kernels.lora import LoraRows
from cogmill.kernels.transfer import staged, to_device
from cogmill.model import graphs
from cogmill.model.model import Batch, Model
from cogmill.model.rope import Rope
from cogmill.sampling import Sampler

# What the device is told about each row, as int32. TOKEN is -1 while only the device knows it; DRAW_SLOT is -1 for a
# row that draws nothing; SCALE holds the bits of a float32.
TOKEN, POSITION, NEXT_POSITION, SLOT, DRAW_SLOT, CACHE_SLOT, VARIANT, ADAPTER, SCALE = range(9)
_FIELDS = 9
_SCORED_ROWS = 64  # prompt rows whose logits are held at once
_LONG_PROMPT = 512  # takes the dense product, which no graph holds


@dataclass(frozen=True)
class _Buffer:
    """A decode step's inputs, at fixed addresses: the fields, then each row's pages."""

    flat: Tensor
    fields: Tensor
    table: Tensor

    @classmethod
    def make(cls, rows: int, pages: int, device: torch.device) -> "_Buffer":
        flat = torch.zeros(_aligned(rows) * (_FIELDS + pages), dtype=torch.int32, device=device)
        fields, table = flat.split([_aligned(rows) * _FIELDS, _aligned(rows) * pages])
        return cls(flat, fields.view(_FIELDS, -1), table.view(-1, pages))


class ModelRunner:
    def __init__(self, model: Model, rope: Rope, capacity: Capacity, *, adapters: bool) -> None:
        backend, config = model.backend, model.config
        self._model, self._rope, self._backend, self._device = model, rope, backend, backend.device
        self._sampler = Sampler(backend, capacity.max_batch, model.head.width)
        self._spare_page = capacity.pages  # beyond the pool: padding rows and warm-up write here
        shape = ((capacity.pages + 1) * PAGE, 2, config.kv_heads, config.head_dim)
        self._caches = [torch.empty(shape, dtype=backend.dtype, device=self._device) for _ in model.layers]
        width = pages_for(capacity.context)
        self._host = _Buffer.make(capacity.max_batch, width, torch.device("cpu"))
        self._inputs = _Buffer.make(capacity.max_batch, width, self._device)

        self._sizes: Sequence[int] = range(1, capacity.max_batch + 1)
        self._decode_graphs: graphs.DecodeGraphs | None = None
        self._prompt_graphs: graphs.PromptGraphs | None = None
        if backend.capturable:
            self._sizes = graphs.batch_sizes(capacity.max_batch)
            self._upload([], capacity.max_batch)
            self._decode_graphs = graphs.DecodeGraphs(self._run_decode, self._sizes, adapters=adapters)
            self._prompt_fields = self._fields_to_device([self._padding()] * graphs.PROMPT_SIZES[-1])
            # One set serves prompts with and without an adapter, since its kernels leave other rows alone.
            prefill = partial(self._run_short_prompts, adapted=adapters)
            self._prompt_graphs = graphs.PromptGraphs(prefill, graphs.PROMPT_SIZES)
            self._warm_up_long_prompts(adapters)

    def launch(self, step: Step[Job]) -> Readout:
        for job in step.admitted:
            self._sampler.assign(job.slot, job.sampling, job.tokens, job.prompt_length)
        pieces, readout = step.pieces, Readout()
        ends = list(accumulate(piece.stop - piece.start for piece in pieces))
        drawing = [(end - 1, piece.sequence) for end, piece in zip(ends, pieces, strict=True) if piece.draws]
        adapted = any(piece.sequence.adapter for piece in pieces)
        if not step.prompt:
            rows = graphs.padded_size(self._sizes, ends[-1])
            self._upload(pieces, rows)
            readout.add_draws(drawing, *(self._decode_graphs or self._run_decode)(rows, adapted))
            return readout

        spans = [Span(piece.start, piece.stop, piece.sequence.pages) for piece in pieces]
        fields, hidden = self._prefill([row for piece in pieces for row in self._describe(piece)], spans, adapted)
        for end, (job, start, stop, _) in zip(ends, pieces, strict=True):
            for first in range(start, stop, _SCORED_ROWS) if job.prompt_output else ():
                rows_at = slice(end - stop + first, end - stop + min(stop, first + _SCORED_ROWS))
                lora = _lora_rows(fields[:, rows_at], adapted)
                readout.add_prompt(job, first, self._model.head(hidden[rows_at], lora))
        if drawing:
            last = to_device([row for row, _ in drawing], torch.int64, self._device)
            chosen = self._fields_to_device(
                [self._describe(p._replace(start=p.stop - 1))[0] for p in pieces if p.draws]
            )
            readout.add_draws(
                [(n, job) for n, (_, job) in enumerate(drawing)], *self._draw(hidden[last], chosen, adapted)
            )
        return readout

    def _prefill(self, described: list[tuple[int, ...]], spans: list[Span], adapted: bool) -> tuple[Tensor, Tensor]:
        """The rows' fields on the device, and their hidden states."""
        rows, recorded = len(described), self._prompt_graphs
        attention = self._backend.prompt_attention(spans, self._device)
        if recorded is None or rows > recorded.sizes[-1]:
            fields = self._fields_to_device(described)
            return fields, self._forward(fields, fields[TOKEN], attention, True, adapted)
        padded = graphs.padded_size(recorded.sizes, rows)
        self._prompt_fields[:, :padded] = self._fields_to_device(described + [self._padding()] * (padded - rows))
        return self._prompt_fields[:, :rows], recorded(rows, attention)

    def _describe(self, piece: Piece[Job]) -> list[tuple[int, ...]]:
        job, start, stop, draws = piece
        tokens, pages, slot, adapter, variant = job.tokens, job.pages, job.slot, job.adapter, self._rope.frequency_set
        scale = int(np.float32(job.sampling.params.lora_scale).view(np.int32))
        return [
            (
                tokens[at] if at < len(tokens) else -1,
                at,
                at + 1,
                slot,
                slot if draws and at == stop - 1 else -1,
                pages[at // PAGE] * PAGE + at % PAGE,
                variant(max(at + 1, job.prompt_length)),
                adapter,
                scale,
            )
            for at in range(start, stop)
        ]

    def _padding(self, position: int = 0) -> tuple[int, ...]:
        return 0, position, position + 1, 0, -1, self._spare_page * PAGE + position % PAGE, 0, 0, 0

    def _upload(self, pieces: Sequence[Piece[Job]], rows: int) -> None:
        table, described = self._host.table.numpy(), list[tuple[int, ...]]()
        for piece in pieces:
            pages = piece.sequence.pages
            table[len(described) : len(described) + piece.stop - piece.start, : len(pages)] = pages
            described += self._describe(piece)
        table[len(described) : rows, 0] = self._spare_page
        self._host.fields.numpy()[:, :rows].T[:] = described + [self._padding()] * (rows - len(described))
        used = self._host.fields.numel() + rows * table.shape[1]
        self._inputs.flat[:used].copy_(staged(self._host.flat[:used], torch.int32, self._device), non_blocking=True)

    def _fields_to_device(self, described: list[tuple[int, ...]]) -> Tensor:
        fields = np.zeros((_FIELDS, _aligned(len(described))), np.int32)
        fields[:, : len(described)].T[:] = described
        return to_device(fields, torch.int32, self._device)[:, : len(described)]

    def _run_decode(self, rows: int, adapted: bool) -> tuple[Tensor, Tensor]:
        fields = self._inputs.fields[:, :rows]
        tokens = torch.where(fields[TOKEN] < 0, self._sampler.state.newest.index_select(0, fields[SLOT]), fields[TOKEN])
        attention = self._backend.step_attention(fields[POSITION], self._inputs.table[:rows])
        return self._draw(self._forward(fields, tokens, attention, False, adapted), fields, adapted)

    def _run_short_prompts(self, rows: int, attention: Attention, *, adapted: bool) -> Tensor:
        fields = self._prompt_fields[:, :rows]
        return self._forward(fields, fields[TOKEN], attention, True, adapted)

    def _forward(self, fields: Tensor, tokens: Tensor, attention: Attention, prompt: bool, adapted: bool) -> Tensor:
        turns = self._rope.cos_sin(fields[POSITION], fields[VARIANT])
        batch = Batch(prompt, tokens, turns, fields[CACHE_SLOT], attention, _lora_rows(fields, adapted))
        return self._model.forward(batch, self._caches)

    def _draw(self, hidden: Tensor, fields: Tensor, adapted: bool) -> tuple[Tensor, Tensor]:
        logits = self._model.head(hidden, _lora_rows(fields, adapted))
        return logits, self._sampler(logits, fields[DRAW_SLOT], fields[NEXT_POSITION])

    def _warm_up_long_prompts(self, adapters: bool) -> None:
        """So that no request pays for a compiler."""
        spans = [Span(0, _LONG_PROMPT, [self._spare_page] * pages_for(_LONG_PROMPT))]
        for adapted in {False, adapters}:
            self._prefill([self._padding(position) for position in range(_LONG_PROMPT)], spans, adapted)


def _lora_rows(fields: Tensor, adapted: bool) -> LoraRows | None:
    return LoraRows(fields[ADAPTER], fields[SCALE].view(torch.float32)) if adapted else None


def _aligned(rows: int) -> int:
    """Each field starts on a 16-byte boundary. Triton would compile a kernel again for any other address."""
    return -(-rows // 4) * 4
