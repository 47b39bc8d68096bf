"""A step's rows as the device sees them: the scheduler's integers, in one table that takes one copy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cogmill.engine.job import Job
from cogmill.engine.pages import pages_for
from cogmill.engine.scheduler import Piece
from cogmill.kernels.kv_cache import PAGE
from cogmill.kernels.ops import Span
from cogmill.kernels.transfer import staged, to_device
from cogmill.model.rope import Rope

_FIELDS = 11
# Each row's fields, as int32. TOKEN is -1 while only the device knows it, and DEPTH is n if it is the nth draft.
# DRAW_SEQ_ID is -1 for a row that draws nothing. SLOT is its place in the KV cache, and LORA_SCALE a float32's bits.
TOKEN, DEPTH, POSITION, NEXT_POSITION, SEQ_ID, DRAW_SEQ_ID, SLOT, FREQUENCY_SET = range(8)
ADAPTER, LORA_PLACE, LORA_SCALE = range(8, _FIELDS)


class Row(NamedTuple):
    fields: tuple[int, ...]
    pages: Sequence[int]


def rows_of(piece: Piece[Job], rope: Rope, drafts: Sequence[int] = ()) -> list[Row]:
    """The piece's rows, and then one for each draft."""
    job, start, stop, draws = piece
    pages, seq_id, adapter = job.pages, job.seq_id, job.adapter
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
            ),
            pages,
        )
        for at, token in enumerate([*known, *[-1] * (stop - start - len(known)), *drafts], start)
    ]


def padding(page: int, position: int = 0, *, token: int = 0, seq_id: int | None = None) -> Row:
    """A row that writes to a page which no sequence has. It draws only if it is given a seq_id."""
    slot = page * PAGE + position % PAGE
    return Row(
        (token, 0, position, position + 1, seq_id or 0, -1 if seq_id is None else seq_id, slot, 0, 0, 0, 0), [page]
    )


def made_up_prompt(page: int, length: int, vocabulary: int) -> tuple[list[Row], list[Span]]:
    """A step's rows and spans for a prompt that belongs to no request. All its pages are the one given."""
    rows = [padding(page, at, token=at % vocabulary) for at in range(length)]
    return rows, [Span(0, length, [page] * pages_for(length))]


def fields_on(device: torch.device, rows: Sequence[Row]) -> Tensor:
    """int32 [fields, rows]."""
    fields = np.zeros((_FIELDS, _aligned(len(rows))), np.int32)
    fields[:, : len(rows)].T[:] = [row.fields for row in rows]
    return to_device(fields, torch.int32, device)[:, : len(rows)]


class DecodeInputs:
    """The fields and page table of a decode step, at fixed addresses."""

    def __init__(self, rows: int, pages: int, device: torch.device) -> None:
        def views(flat: Tensor) -> tuple[Tensor, Tensor]:
            return flat[: rows * _FIELDS].view(_FIELDS, rows), flat[rows * _FIELDS :].view(rows, pages)

        rows = _aligned(rows)
        self._host = torch.zeros(rows * (_FIELDS + pages), dtype=torch.int32)
        self._flat = torch.zeros_like(self._host, device=device)
        self._host_fields, self._host_table = (view.numpy() for view in views(self._host))
        self.fields, self.table = views(self._flat)

    def upload(self, rows: Sequence[Row]) -> None:
        self._host_fields[:, : len(rows)].T[:] = [row.fields for row in rows]
        for n, (_, pages) in enumerate(rows):
            self._host_table[n, : len(pages)] = pages
        used = self._host_fields.size + len(rows) * self._host_table.shape[1]
        self._flat[:used].copy_(staged(self._host[:used], torch.int32, self._flat.device), non_blocking=True)


def _aligned(rows: int) -> int:
    """Each field starts on a 16-byte boundary. Triton would compile a kernel again for any other address."""
    return -(-rows // 4) * 4
