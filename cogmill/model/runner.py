"""Steps of the native model: forward, draw, commit."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from cogmill.engine.guided import GuidedDraws
from cogmill.engine.job import Job
from cogmill.engine.readout import Readout
from cogmill.engine.sampler import Sampler
from cogmill.engine.scheduler import Step
from cogmill.kernels.ops import SiteKinds, Span
from cogmill.kernels.transfer import to_device
from cogmill.kernels.tuning import Tuning
from cogmill.model.draft_model import DraftModel
from cogmill.model.forward import DecodeSteps, Forward, PromptSteps
from cogmill.model.relay import DecodeRelay, PromptRelay
from cogmill.model.rows import DEPTH, DRAW_SEQ_ID, NEXT_POSITION, SEQ_ID, TOKEN, Row, fields_on, rows_of

SCORED_ROWS = 64  # prompt rows whose logits are held at once


class ModelRunner:
    def __init__(
        self, forward: Forward, sampler: Sampler, verified_rows: int = 0, draft: Forward | None = None
    ) -> None:
        """`verified_rows` is the most rows in a step that has drafts. The sampler has a row beyond a full batch's."""
        self.forward, self.sampler, self.spare_seq_id = forward, sampler, forward.capacity.max_batch
        self.prefill = forward.prompts()
        self.decode = forward.step(partial(_read, sampler), partial(_draw, sampler), forward.capacity.max_batch)
        self.verify: DecodeSteps | None = None
        if verified_rows:
            self.verify = forward.step(partial(_read_drafts, sampler), partial(_verify, sampler), verified_rows)
        self.draft_model = None if draft is None else DraftModel(draft, sampler, verified_rows)

    def retuned(self, tuning: Tuning) -> "ModelRunner":
        """A runner with other launch settings and no graphs, which shares this one's memory."""
        forward, verified_rows = self.forward.retuned(tuning), 0 if self.verify is None else self.verify.sizes[-1]
        draft = None if self.draft_model is None else self.draft_model.forward.retuned(tuning.for_another_model())
        return ModelRunner(forward, self.sampler.with_backend(forward.backend), verified_rows, draft)

    def on_cards(self) -> "ModelRunner":
        """The same steps without any stage on the CPU, for checks and timings, which it would only make slow."""
        other = copy.copy(self)
        if isinstance(self.prefill, PromptRelay) and isinstance(self.decode, DecodeRelay):
            other.prefill, other.decode = self.prefill.on_cards(), self.decode.on_cards()
        if isinstance(self.verify, DecodeRelay):
            other.verify = self.verify.on_cards()
        return other

    @property
    def prompt_graphs(self) -> list[PromptSteps]:
        return [self.prefill] if self.draft_model is None else [self.prefill, self.draft_model.prefill]

    @property
    def draft_graphs(self) -> list[DecodeSteps]:
        """The steps that only drafting takes."""
        steps = [self.verify, None if self.draft_model is None else self.draft_model.draft]
        return [step for step in steps if step is not None]

    def launch(self, step: Step[Job], kinds: SiteKinds | None) -> Readout:
        """`kinds` covers every site that the step's adapters change, and is None if it has no adapter."""
        for job in step.admitted:
            self.sampler.assign(job.seq_id, job.sampling, job.tokens, job.prompt_length)
        self.forward.copy_states(step.restores)
        if self.draft_model is not None:
            self.draft_model.launch(step)
        rows, drawing, readout = list[Row](), list[tuple[int, Job]](), Readout()
        guided = GuidedDraws(self.sampler, step)
        for piece in step.pieces:
            drafts = step.drafts.get(job := piece.sequence, [])
            rows += rows_of(piece._replace(draws=False) if job in guided.held else piece, self.forward.rope, drafts)
            if piece.draws:
                drawing += [(n, job) for n in range(len(rows) - 1 - len(drafts), len(rows))]
        if step.prefill:
            self._prefill(step, rows, drawing, kinds, readout, guided)
            self.forward.copy_states(step.saves)
        else:
            decode = self.verify if step.drafts and self.verify is not None else self.decode
            guided.add_draws(readout, drawing, *decode(rows, kinds))
        return readout

    def _prefill(
        self,
        step: Step[Job],
        rows: list[Row],
        drawing: list[tuple[int, Job]],
        kinds: SiteKinds | None,
        readout: Readout,
        guided: GuidedDraws,
    ) -> None:
        forward, device, row = self.forward, self.forward.backend.device, 0
        spans = [Span(piece.start, piece.stop, piece.sequence.pages) for piece in step.pieces]
        hidden = self.prefill(rows, spans, kinds)
        for job, start, stop, _ in step.pieces:
            scored = job.prompt_output is not None and job.prefill_length == job.prompt_length
            for first in range(start, stop, SCORED_ROWS) if scored else ():
                own = slice(row + first - start, row + min(stop, first + SCORED_ROWS) - start)
                readout.add_prompt(job, first, forward.logits(hidden[own], fields_on(device, rows[own]), kinds))
            row += stop - start
        if last := [n for n, _ in drawing]:
            fields = fields_on(device, [rows[n] for n in last])
            logits = forward.logits(hidden[to_device(last, torch.int64, device)], fields, kinds)
            tokens = self.sampler.draw_and_commit(logits, fields[DRAW_SEQ_ID], fields[NEXT_POSITION])
            guided.add_draws(readout, [(n, job) for n, (_, job) in enumerate(drawing)], logits, tokens)


def _read(sampler: Sampler, fields: Tensor) -> Tensor:
    return sampler.inputs(fields[TOKEN], fields[SEQ_ID])


def _draw(sampler: Sampler, fields: Tensor, inputs: Tensor, logits: Tensor) -> Sequence[Tensor]:
    return logits, sampler.draw_and_commit(logits, fields[DRAW_SEQ_ID], fields[NEXT_POSITION])


def _read_drafts(sampler: Sampler, fields: Tensor) -> Tensor:
    inputs = sampler.inputs(fields[TOKEN], fields[SEQ_ID], fields[DEPTH])
    sampler.set_drafts(fields[SEQ_ID], fields[DEPTH], inputs)
    return inputs


def _verify(sampler: Sampler, fields: Tensor, inputs: Tensor, logits: Tensor) -> Sequence[Tensor]:
    """Every drafted position draws just as it would in a step of its own, so drafts change no token."""
    tokens = sampler.draw(logits, fields[DRAW_SEQ_ID], fields[NEXT_POSITION], fields[DEPTH])
    sampler.commit(tokens, fields[DRAW_SEQ_ID], fields[NEXT_POSITION], fields[DEPTH])
    return logits, tokens, inputs
