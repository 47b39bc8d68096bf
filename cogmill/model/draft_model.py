"""A smaller model that guesses the next tokens. It draws with the main model's history, settings and noise.

Its KV cache has the same page numbers as the main model's, so one page table and one prefix cache serve both.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.engine.drafts import ON_DEVICE
from cogmill.engine.job import Job
from cogmill.engine.sampler import Sampler
from cogmill.engine.scheduler import Piece, Step
from cogmill.kernels.ops import Span
from cogmill.model.forward import Forward
from cogmill.model.rows import DEPTH, DRAW_SEQ_ID, NEXT_POSITION, SEQ_ID, TOKEN, Row, rows_of


class DraftModel:
    def __init__(self, forward: Forward, sampler: Sampler, most_rows: int) -> None:
        self.forward, self._most_rows = forward, most_rows
        self.prefill = forward.prompts()
        self.draft = forward.step(
            partial(_read, sampler), partial(_draft, forward.config.vocabulary, sampler), most_rows
        )
        self._computed: dict[int, int] = {}  # by seq_id: the positions that are right in this cache

    def launch(self, step: Step[Job]) -> None:
        """Read the step's prompts, or leave its drafts in the sampler's state. The host waits for neither."""
        self._computed |= {job.seq_id: job.prefill_length for job in step.admitted}
        if step.prefill:
            spans = [Span(piece.start, piece.stop, piece.sequence.pages) for piece in step.pieces]
            self.forward.copy_states(step.restores)
            self.prefill([row for piece in step.pieces for row in rows_of(piece, self.forward.rope)], spans, None)
            self.forward.copy_states(step.saves)
            return

        deepest = max((drafts.count(ON_DEVICE) for drafts in step.drafts.values()), default=0)
        passes: list[list[Row]] = [[] for _ in range(deepest)]
        for job, start, stop, _ in step.pieces:
            computed = min(self._computed[job.seq_id], start)  # the rest were drafts, and were rejected
            if ON_DEVICE in (drafts := step.drafts.get(job, [])):
                rows = rows_of(Piece(job, computed, stop, True), self.forward.rope, drafts[:-1])
                known = stop - computed + drafts.index(ON_DEVICE)  # with any forced text, and steps that had no drafts
                passes[0] += rows[:known]
                for later, row in zip(passes[1:], rows[known:], strict=False):
                    later.append(row)
                computed += len(rows)
            self._computed[job.seq_id] = computed
        for rows in passes:
            for first in range(0, len(rows), self._most_rows):
                self.draft(rows[first : first + self._most_rows], None)


def _read(sampler: Sampler, fields: Tensor) -> Tensor:
    return sampler.inputs(fields[TOKEN], fields[SEQ_ID], fields[DEPTH])


def _draft(own: int, sampler: Sampler, fields: Tensor, inputs: Tensor, logits: Tensor) -> Sequence[Tensor]:
    """`own` is the size of this model's vocabulary."""
    wanted = sampler.state.bias.shape[1]
    if own < wanted:
        logits = functional.pad(logits[:, :own], (0, wanted - own), value=-torch.inf)
    tokens = sampler.draw(logits, fields[DRAW_SEQ_ID], fields[NEXT_POSITION], fields[DEPTH]).clamp(min=0)
    sampler.set_drafts(fields[SEQ_ID], torch.where(fields[DRAW_SEQ_ID] < 0, 0, fields[DEPTH] + 1), tokens)
    return (tokens,)
