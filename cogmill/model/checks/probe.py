"""A short made-up sequence, run through each kind of step.

It has a page of the cache and a row of the sampler to itself, so it can also run between the steps of real requests.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from cogmill.adapters.pool import Lora
from cogmill.engine.job import Job
from cogmill.engine.pages import PROBE_PAGE
from cogmill.engine.sampling import Sampling
from cogmill.engine.scheduler import Piece
from cogmill.kernels.ops import SiteKinds, Span
from cogmill.model import graphs
from cogmill.model.rows import Row, made_up_prompt, padding, rows_of
from cogmill.model.runner import ModelRunner
from cogmill.params import Params

Results: TypeAlias = Sequence[Tensor]  # on the host

LONG_PROMPT = 512  # takes the dense product, which no graph holds
_STEPS = 2


class Probe:
    def __init__(self, runner: ModelRunner, kinds: SiteKinds | None = None, lora: Lora | None = None) -> None:
        """The steps launch the adapters' kernels at `kinds` of site, and the sequence takes `lora`."""
        self._runner, self._forward, self._kinds = runner.on_cards(), runner.forward, kinds
        vocabulary, self._length = runner.forward.config.vocabulary, graphs.PROMPT_SIZES[0]
        tokens = torch.randint(vocabulary, [self._length + _STEPS], generator=torch.Generator().manual_seed(0))
        self._job = Job(
            tokens=tokens.tolist(),
            limit=len(tokens) + 1,
            sampling=Sampling(Params(temperature=1), 0, (), vocabulary),
            vocabulary=vocabulary,
            lora=lora,
            seq_id=runner.spare_seq_id,
            pages=[PROBE_PAGE],
        )

    def prompt(self, *, beside_a_long_one: bool = False) -> Results:
        """Begin the sequence afresh, and return the hidden states of its prompt."""
        job = self._job
        self._forward.clear(range(job.pages[0], job.pages[0] + 1))
        self._runner.sampler.assign(job.seq_id, job.sampling, job.tokens[: self._length], self._length)
        rows, spans = self._rows(0, self._length), [Span(0, self._length, job.pages)]
        if beside_a_long_one:
            other_rows, other_spans = made_up_prompt(LONG_PROMPT, job.vocabulary)
            rows, spans = rows + other_rows, spans + other_spans
        return [_on_host(self._runner.prefill(rows, spans, self._kinds)[: self._length])]

    def steps(self, *, in_a_full_batch: bool = False) -> Results:
        """The logits and the draws of the plain steps that follow a prompt."""
        others = self._runner.decode.sizes[-1] - 1 if in_a_full_batch else 0
        company = [padding(token=n % self._job.vocabulary) for n in range(others)]
        results = []
        for at in range(self._length, self._length + _STEPS):
            outputs = self._runner.decode([*company, *self._rows(at, at + 1)], self._kinds)
            results.append([_on_host(output[others]) for output in outputs])
        return [torch.stack(each) for each in zip(*results, strict=True)]

    def verifying_step(self) -> Results:
        """The same from one step, in which the later tokens are drafts."""
        assert self._runner.verify is not None
        rows = self._rows(self._length, self._length + 1, self._job.tokens[self._length + 1 :])
        logits, tokens, _ = self._runner.verify(rows, self._kinds)
        return [_on_host(logits[:_STEPS]), _on_host(tokens[:_STEPS])]

    def _rows(self, start: int, stop: int, drafts: Sequence[int] = ()) -> list[Row]:
        return rows_of(Piece(self._job, start, stop, draws=start >= self._length), self._forward.rope, drafts)


def same_bits(first: Results, second: Results) -> bool:
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(first, second, strict=True))


def _on_host(tensor: Tensor) -> Tensor:
    """A copy, since a graph's results last only until it is replayed again."""
    return tensor.to("cpu", copy=True).contiguous()
