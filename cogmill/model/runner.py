"""Steps of the native model: forward, draw, commit."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from cogmill.engine.guided import GuidedDraws
from cogmill.engine.job import Job
from cogmill.engine.readout import Readout
from cogmill.engine.scheduler import Step
from cogmill.kernels.ops import Span
from cogmill.kernels.transfer import to_device
from cogmill.model.draft_model import DraftModel
from cogmill.model.forward import Forward
from cogmill.model.rows import DEPTH, DRAW_SEQ_ID, NEXT_POSITION, SEQ_ID, TOKEN, Row, fields_on, rows_of
from cogmill.sampling import Sampler

SCORED_ROWS = 64  # prompt rows whose logits are held at once


class ModelRunner:
    def __init__(self, forward: Forward, max_batch: int, verified_rows: int = 0, draft: Forward | None = None) -> None:
        """`verified_rows` is the most rows in a step that has drafts."""
        self.forward, self.sampler = forward, Sampler(forward.backend, max_batch, forward.model.head.width)
        self.decode = forward.step(partial(_decode, forward, self.sampler), max_batch)
        if verified_rows:
            self.verify = forward.step(partial(_verify, forward, self.sampler), verified_rows)
        self.draft_model = None if draft is None else DraftModel(draft, self.sampler, verified_rows)

    def launch(self, step: Step[Job]) -> Readout:
        for job in step.admitted:
            self.sampler.assign(job.seq_id, job.sampling, job.tokens, job.prompt_length)
        if self.draft_model is not None:
            self.draft_model.launch(step)
        rows, drawing, readout = list[Row](), list[tuple[int, Job]](), Readout()
        guided = GuidedDraws(self.sampler, step)
        for piece in step.pieces:
            drafts = step.drafts.get(job := piece.sequence, [])
            rows += rows_of(piece._replace(draws=False) if job in guided.held else piece, self.forward.rope, drafts)
            if piece.draws:
                drawing += [(n, job) for n in range(len(rows) - 1 - len(drafts), len(rows))]
        adapted = any(piece.sequence.lora is not None for piece in step.pieces)
        if step.prefill:
            self._prefill(step, rows, drawing, adapted, readout, guided)
        else:
            guided.add_draws(readout, drawing, *(self.verify if step.drafts else self.decode)(rows, adapted))
        return readout

    def _prefill(
        self,
        step: Step[Job],
        rows: list[Row],
        drawing: list[tuple[int, Job]],
        adapted: bool,
        readout: Readout,
        guided: GuidedDraws,
    ) -> None:
        forward, device, row = self.forward, self.forward.backend.device, 0
        spans = [Span(piece.start, piece.stop, piece.sequence.pages) for piece in step.pieces]
        hidden = forward.prefill(rows, spans, adapted)
        for job, start, stop, _ in step.pieces:
            for first in range(start, stop, SCORED_ROWS) if job.prompt_output else ():
                own = slice(row + first - start, row + min(stop, first + SCORED_ROWS) - start)
                readout.add_prompt(job, first, forward.logits(hidden[own], fields_on(device, rows[own]), adapted))
            row += stop - start
        if last := [n for n, _ in drawing]:
            fields = fields_on(device, [rows[n] for n in last])
            logits = forward.logits(hidden[to_device(last, torch.int64, device)], fields, adapted)
            tokens = self.sampler.draw_and_commit(logits, fields[DRAW_SEQ_ID], fields[NEXT_POSITION])
            guided.add_draws(readout, [(n, job) for n, (_, job) in enumerate(drawing)], logits, tokens)


def _decode(forward: Forward, sampler: Sampler, fields: Tensor, adapted: bool) -> Sequence[Tensor]:
    logits = forward.decode(sampler.inputs(fields[TOKEN], fields[SEQ_ID]), fields, adapted)
    return logits, sampler.draw_and_commit(logits, fields[DRAW_SEQ_ID], fields[NEXT_POSITION])


def _verify(forward: Forward, sampler: Sampler, fields: Tensor, adapted: bool) -> Sequence[Tensor]:
    """Every drafted position draws just as it would in a step of its own, so drafts change no token."""
    inputs = sampler.inputs(fields[TOKEN], fields[SEQ_ID], fields[DEPTH])
    sampler.set_drafts(fields[SEQ_ID], fields[DEPTH], inputs)
    logits = forward.decode(inputs, fields, adapted)
    tokens = sampler.draw(logits, fields[DRAW_SEQ_ID], fields[NEXT_POSITION], fields[DEPTH])
    sampler.commit(tokens, fields[DRAW_SEQ_ID], fields[NEXT_POSITION], fields[DEPTH])
    return logits, tokens, inputs
