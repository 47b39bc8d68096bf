"""The draws of a step's constrained sequences.

A mask depends on the token before it, which may still be on the device when the step is launched. So such a row sits
out the step's own sampler. Once the host has that token, it computes the mask while the forward pass runs, and queues a
second, masked draw behind it. No graph knows of any of this.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cogmill.engine.drafts import ON_DEVICE
from cogmill.engine.job import Job
from cogmill.engine.readout import Readout
from cogmill.engine.sampler import MaskedRow, Sampler
from cogmill.engine.scheduler import Step
from cogmill.kernels.transfer import to_host


class GuidedDraws:
    def __init__(self, sampler: Sampler, step: Step[Job]) -> None:
        """To be made after the draft model's passes are queued, and before the step's own."""
        self._sampler, self._drafts = sampler, step.drafts
        self._guides = {job: job.guide for job, _, _, draws in step.pieces if draws and job.guide is not None}
        self.held = {job for job, guide in self._guides.items() if guide.active}  # the step must not draw for these
        unknown = any(ON_DEVICE in step.drafts.get(job, ()) for job in self._guides)
        self._drafted = to_host([sampler.state.drafts]) if unknown else None

    def add_draws(
        self,
        readout: Readout,
        rows: Sequence[tuple[int, Job]],
        logits: Tensor,
        tokens: Tensor,
        inputs: Tensor | None = None,
    ) -> None:
        """As `Readout.add_draws`, where `rows` has the held ones too."""
        if self._guides:
            readout.defer(lambda: self._draw(readout, rows, logits, tokens, inputs))
        else:
            readout.add_draws(rows, logits, tokens, inputs)

    def _draw(
        self, readout: Readout, rows: Sequence[tuple[int, Job]], logits: Tensor, tokens: Tensor, inputs: Tensor | None
    ) -> None:
        first_rows = {job: row for row, job in reversed(rows)}
        masked: list[MaskedRow] = []
        jobs: list[Job] = []
        masked_inputs: list[int] = []
        for job, guide in self._guides.items():
            if job.ended:
                continue
            masks = guide.masks(drafts := self._drafts_of(job))
            if job not in self.held:
                if all(mask is None for mask in masks):
                    continue
                # Its grammar woke after the launch, or would within its drafts. What the step drew is forgotten.
                self._sampler.assign(job.seq_id, job.sampling, job.tokens, job.prompt_length)
            for depth, mask in enumerate(masks):
                position, mask = len(job.tokens) + depth, guide.free if mask is None else mask
                masked.append(MaskedRow(first_rows[job] + depth, job.seq_id, position, depth, mask))
            jobs += [job] * len(masks)
            masked_inputs += [0, *drafts][: len(masks)]

        redrawn = self.held.union(jobs)
        if plain := [(row, job) for row, job in rows if job not in redrawn]:
            readout.add_draws(plain, logits, tokens, inputs)
        if masked:
            drawn = self._sampler.draw_masked(logits, masked)
            readout.add_draws(list(enumerate(jobs)), *drawn, None if inputs is None else torch.tensor(masked_inputs))

    def _drafts_of(self, job: Job) -> list[int]:
        drafts = self._drafts.get(job, [])
        if self._drafted is None or ON_DEVICE not in drafts:
            return drafts
        drawn = self._drafted()[0][job.seq_id].tolist()
        return [drawn[depth] if draft == ON_DEVICE else draft for depth, draft in enumerate(drafts, 1)]
