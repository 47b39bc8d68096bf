"""A step's rows as the device sees them: the scheduler's integers, in one table that takes one copy."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cogmill.engine.job import Job
from cogmill.engine.pages import SPARE_PAGE, pages_for
from cogmill.engine.scheduler import Piece
from cogmill.kernels.kv_cache import PAGE
from cogmill.kernels.ops import Span
from cogmill.kernels.transfer import staged, to_device
from cogmill.model.layers.rope import Rope

_FIELDS = 13
# Each row's fields, as int32. TOKEN is -1 while only the device knows it, and DEPTH is n if it is the nth draft.
# DRAW_SEQ_ID is -1 for a row that draws nothing. SLOT is its place in the KV cache, and LORA_SCALE a float32's bits.
# WINDOW_SLOT is its place in the layers with a window, and STATE_SLOT its sequence's in recurrent layers, or -1.
TOKEN, DEPTH, POSITION, NEXT_POSITION, SEQ_ID, DRAW_SEQ_ID, SLOT, FREQUENCY_SET = range(8)
ADAPTER, LORA_PLACE, LORA_SCALE, WINDOW_SLOT, STATE_SLOT = range(8, _FIELDS)


class Row(NamedTuple):
    fields: tuple[int, ...]
    pages: Sequence[int]
    window_pages: Sequence[int]


def rows_of(piece: Piece[Job], rope: Rope, drafts: Sequence[int] = ()) -> list[Row]:
    """The piece's rows, and then one for each draft."""
    job, start, stop, draws = piece
    pages, seq_id, adapter = job.pages, job.seq_id, job.adapter
    window_pages = job.window.pages or pages
    place = 0 if job.lora is None else job.lora.place
    scale = int(np.float32(job.sampling.params.lora_scale).view(np.int32))
    known = job.tokens[start:stop]
    return [
        Row(
            (
                token,
                max(0, at + 1 - stop),
                at,
                at + 1,
                seq_id,
                seq_id if draws and at >= stop - 1 else -1,
                pages[at // PAGE] * PAGE + at % PAGE,
                rope.frequency_set(max(at + 1, job.prefill_length)),
                adapter,
                place,
                scale,
                window_pages[at // PAGE] * PAGE + at % PAGE,
                seq_id,
            ),
            pages,
            window_pages,
        )
        for at, token in enumerate([*known, *[-1] * (stop - start - len(known)), *drafts], start)
    ]


def padding(position: int = 0, *, token: int = 0, seq_id: int | None = None) -> Row:
    """A row that writes to the page which no sequence has. It draws, and has a state, only if it is given a seq_id."""
    slot, own = SPARE_PAGE * PAGE + position % PAGE, -1 if seq_id is None else seq_id
    fields = token, 0, position, position + 1, max(own, 0), own, slot, 0, 0, 0, 0, slot, own
    pages = [SPARE_PAGE] * pages_for(position + 1)
    return Row(fields, pages, pages)


def made_up_prompt(length: int, vocabulary: int) -> tuple[list[Row], list[Span]]:
    """A step's rows and spans for a prompt that belongs to no request."""
    rows = [padding(at, token=at % vocabulary) for at in range(length)]
    return rows, [Span(0, length, rows[-1].pages)]


def window_spans(rows: Sequence[Row], spans: Sequence[Span]) -> list[Span]:
    """The same spans, in the layers with a window."""
    ends = accumulate(span.stop - span.start for span in spans)
    return [replace(span, pages=rows[end - 1].window_pages) for span, end in zip(spans, ends, strict=True)]


def fields_on(device: torch.device, rows: Sequence[Row]) -> Tensor:
    """int32 [fields, rows]."""
    fields = np.zeros((_FIELDS, _aligned(len(rows))), np.int32)
    fields[:, : len(rows)].T[:] = [row.fields for row in rows]
    return to_device(fields, torch.int32, device)[:, : len(rows)]


class DecodeInputs:
    """The fields and page tables of a decode step, at fixed addresses."""

    def __init__(self, rows: int, pages: int, device: torch.device, *, slides: bool = False) -> None:
        """With `slides`, the layers that have a window get a table of their own."""
        rows = _aligned(rows)

        def views(flat: Tensor) -> tuple[Tensor, Tensor]:
            return flat[: rows * _FIELDS].view(_FIELDS, rows), flat[rows * _FIELDS :].view(rows, pages)

        self._host = torch.zeros(rows * (_FIELDS + pages), dtype=torch.int32)
        self._flat = torch.zeros_like(self._host, device=device)
        self._host_fields, self._host_table = (view.numpy() for view in views(self._host))
        self.fields, self.table = views(self._flat)
        self.window_table = torch.zeros_like(self.table) if slides else None

    def upload(self, rows: Sequence[Row]) -> None:
        self._host_fields[:, : len(rows)].T[:] = [row.fields for row in rows]
        self._upload(self._flat, 0, [row.pages for row in rows])
        if self.window_table is not None:
            self._upload(self.window_table.view(-1), self._host_fields.size, [row.window_pages for row in rows])

    def _upload(self, target: Tensor, start: int, table: Sequence[Sequence[int]]) -> None:
        """Copy the host's buffer, from `start` to the end of this table."""
        for n, pages in enumerate(table):
            self._host_table[n, : len(pages)] = pages
        used = self._host[start : self._host_fields.size + len(table) * self._host_table.shape[1]]
        target[: len(used)].copy_(staged(used, torch.int32, target.device), non_blocking=True)


def _aligned(rows: int) -> int:
    """Each field starts on a 16-byte boundary. Triton would compile a kernel again for any other address."""
    return -(-rows // 4) * 4
