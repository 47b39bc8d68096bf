"""A whole model, ready to run: rows in, hidden states and logits out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self, TypeAlias

import torch
from torch import Tensor

from cogmill.kernels.ops import SiteKinds
from cogmill.kernels.tuning import Tuning
from cogmill.model.graphs import DecodeGraphs, PromptGraphs
from cogmill.model.relay import DecodeRelay, Leg, PromptRelay
from cogmill.model.rows import TOKEN
from cogmill.model.stage_forward import StageForward

PromptSteps: TypeAlias = PromptGraphs | PromptRelay
DecodeSteps: TypeAlias = DecodeGraphs | DecodeRelay
Begin: TypeAlias = Callable[[Tensor], Tensor]  # from a decode step's fields to the tokens that it reads
End: TypeAlias = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]  # from those two and the logits to its results


class Forward:
    """Its backend is the first stage's, on whose device every step begins and ends."""

    def __init__(self, stages: Sequence[StageForward]) -> None:
        self.stages, self._first = stages, stages[0]
        self.config, self.backend = stages[0].stage.config, stages[0].backend
        self.rope, self.capacity = stages[0].rope, stages[0].capacity
        self.bytes_per_token = sum(stage.bytes_per_token for stage in stages)

    def retuned(self, tuning: Tuning) -> Self:
        """A copy with other launch settings, which shares the weights and the cache."""
        return type(self)([stage.retuned(tuning) for stage in self.stages])

    def prompts(self) -> PromptSteps:
        """A function from a step of prompts to its hidden states."""
        if len(self.stages) == 1:
            return self._first.prompts()
        return PromptRelay([Leg(stage.prompts(), stage.backend, stage.inbox) for stage in self.stages])

    def step(self, begin: Begin, end: End, most_rows: int) -> DecodeSteps:
        """A function from a decode step's rows to the results of `end`."""
        first = self._first
        if len(self.stages) == 1:
            return first.step(partial(_whole_step, first, begin, end), most_rows)
        tokens = torch.zeros(most_rows, dtype=torch.int32, device=self.backend.device)
        legs = [
            (first, partial(_first_leg, first, begin, tokens)),
            *((stage, partial(_middle_leg, stage)) for stage in self.stages[1:]),
            (first, partial(_last_leg, first, end, tokens)),
        ]
        return DecodeRelay([Leg(stage.step(leg, most_rows), stage.backend, stage.inbox) for stage, leg in legs])

    def logits(self, hidden: Tensor, fields: Tensor, kinds: SiteKinds | None) -> Tensor:
        """From the hidden states of a prompt."""
        return self._first.logits(self.backend.prefill, hidden, fields, kinds)

    def clear(self, pages: range) -> None:
        """Those pages, and the spare slot."""
        for stage in self.stages:
            stage.clear(pages)

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        """Each from one slot to another."""
        for stage in self.stages:
            stage.copy_states(copies)


def _whole_step(
    stage: StageForward, begin: Begin, end: End, fields: Tensor, kinds: SiteKinds | None
) -> Sequence[Tensor]:
    hidden = stage.decode(tokens := begin(fields), fields, kinds)
    return end(fields, tokens, stage.logits(stage.backend.decode, hidden, fields, kinds))


def _first_leg(
    stage: StageForward, begin: Begin, kept: Tensor, fields: Tensor, kinds: SiteKinds | None
) -> Sequence[Tensor]:
    kept[: fields.shape[1]].copy_(tokens := begin(fields))
    return (stage.decode(tokens, fields, kinds),)


def _middle_leg(stage: StageForward, fields: Tensor, kinds: SiteKinds | None) -> Sequence[Tensor]:
    return (stage.decode(fields[TOKEN], fields, kinds),)


def _last_leg(stage: StageForward, end: End, kept: Tensor, fields: Tensor, kinds: SiteKinds | None) -> Sequence[Tensor]:
    rows = fields.shape[1]
    return end(fields, kept[:rows], stage.logits(stage.backend.decode, stage.inbox.stream[:rows], fields, kinds))
