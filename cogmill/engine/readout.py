"""Bringing a step's results to the host, without waiting for them until they are asked for."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cogmill.engine.job import Drawn, Event, Job, PromptLogits, PromptScores, Score
from cogmill.kernels.transfer import to_device, to_host

_IMPOSSIBLE = -9999.0  # stands for a log-probability of -inf, which JSON cannot hold


class Readout:
    def __init__(self) -> None:
        self._pending: list[Callable[[], list[tuple[Job, Event]]]] = []
        self._deferred: list[Callable[[], None]] = []

    def defer(self, work: Callable[[], None]) -> None:
        """Leave a part of the launch until the step before has been delivered."""
        self._deferred.append(work)

    def finish_launch(self) -> None:
        """It must come before the next step's launch, which reads this one's tokens and overwrites its logits."""
        while self._deferred:
            self._deferred.pop(0)()

    def collect(self) -> list[tuple[Job, Event]]:
        return [event for finish in self._pending for event in finish()]

    def add_prompt(self, job: Job, start: int, logits: Tensor) -> None:
        """`logits` are those of the prompt's positions from `start` on."""
        if job.prompt_output == "logits":
            copy = to_host([logits[:, : job.vocabulary]])
            self._pending.append(lambda: [(job, PromptLogits(start, copy()[0]))])
        elif following := job.tokens[start + 1 : min(start + 1 + len(logits), job.prompt_length)]:
            scores = _scores(job, logits[: len(following)], to_device(following, torch.int64, logits.device))
            self._pending.append(lambda: [(job, PromptScores(start + 1, scores()))])

    def add_draws(
        self, rows: Sequence[tuple[int, Job]], logits: Tensor, tokens: Tensor, inputs: Tensor | None = None
    ) -> None:
        """`rows` pairs each row of `logits` and `tokens` that draws with its job.

        A job's rows after its first have drafts as their `inputs`, and count for as long as those were drawn.
        """
        copies = to_host([tokens] if inputs is None else [tokens, inputs])
        scores = {
            row: _scores(job, logits[row : row + 1], tokens[row : row + 1].long().clamp_(min=0))
            for row, job in rows
            if job.sampling.params.logprobs is not None
        }

        def finish() -> list[tuple[Job, Event]]:
            ids, *drafts = (copy.tolist() for copy in copies())
            events: list[tuple[Job, Event]] = []
            kept: dict[Job, int] = {}  # each job's last row that counts
            for row, job in rows:
                if not (after_draft := job in kept) or (kept[job] == row - 1 and drafts[0][row] == ids[row - 1]):
                    score = scores[row]()[0] if row in scores else None
                    events.append((job, Drawn(ids[row], score, after_draft=after_draft)))
                    kept[job] = row
            return events

        self._pending.append(finish)


def _scores(job: Job, logits: Tensor, tokens: Tensor) -> Callable[[], list[Score]]:
    logprobs = logits[:, : job.vocabulary].log_softmax(1).clamp_(min=_IMPOSSIBLE)
    best = logprobs.topk(min(job.sampling.params.logprobs or 0, job.vocabulary))
    copies = to_host([logprobs.gather(1, tokens[:, None])[:, 0], best.indices, best.values])

    def finish() -> list[Score]:
        rows = zip(*(copy.tolist() for copy in copies()), strict=True)
        return [Score(own, list(zip(ids, values, strict=True))) for own, ids, values in rows]

    return finish
