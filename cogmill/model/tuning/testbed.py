"""A loaded model's steps, as the tuner times and compares them. Nothing else may use the model meanwhile."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

from torch import Tensor

from cogmill.adapters.pool import Lora
from cogmill.engine.job import Job
from cogmill.engine.pages import RESERVED_PAGES, pages_for
from cogmill.engine.sampling import Sampling
from cogmill.engine.scheduler import Piece
from cogmill.engine.windows import WindowPages
from cogmill.kernels.card import card_of
from cogmill.kernels.ops import Span
from cogmill.kernels.triton.common import row_tile
from cogmill.kernels.triton.launch import compile_only
from cogmill.kernels.tuning import Tuning
from cogmill.model.checks.probe import same_bits
from cogmill.model.rows import Row, rows_of
from cogmill.model.runner import ModelRunner
from cogmill.model.tuning import tuner
from cogmill.model.tuning.tuner import Trial, Workload
from cogmill.params import Params

_FAR = 3800  # the longest context that is timed
_TIMED_SECONDS = 0.03  # for each of a timing's three runs


class ModelTestbed:
    def __init__(self, runner: ModelRunner, lora: Lora | None, threads: int, clock: Callable[[], float]) -> None:
        """`lora` must be in the pool."""
        self._runner, self._lora, self._threads, self._clock = runner, lora, threads, clock
        self._capacity, self._vocabulary = runner.forward.capacity, runner.forward.config.vocabulary
        self._sampling = Sampling(Params(), 0, (), self._vocabulary)
        self._context = min(_FAR, self._capacity.context - 1)
        runner.sampler.assign(runner.spare_seq_id, self._sampling, [0], 1)
        runner.forward.clear(range(RESERVED_PAGES + self._capacity.pages))

    def trials(self) -> list[Trial]:
        runner, capacity, card = self._runner, self._capacity, card_of(self._runner.forward.backend.device)
        heights = {rows: row_tile(card, rows) for rows in runner.decode.sizes}
        prompts, chunks = runner.prefill.sizes, (capacity.busy_chunk, capacity.chunk)
        return list(tuner.trials_for(card, heights, self._context, prompts, chunks, adapter=self._lora is not None))

    def compile(self, tunings: Sequence[Tuning], workloads: Sequence[Workload]) -> None:
        with compile_only(self._threads):
            for tuning in tunings:
                for workload in workloads:
                    self._step(tuning, workload, graphs=False)()

    def seconds(self, tuning: Tuning, workload: Workload) -> float:
        step = self._step(tuning, workload, graphs=self._runner.forward.backend.capturable)

        def timed(count: int) -> float:
            started = self._clock()
            for _ in range(count):
                result = step()
            result[0, 0].item()  # waits for the card
            return (self._clock() - started) / count

        timed(1)
        count = max(1, round(_TIMED_SECONDS / timed(1)))
        return min(timed(count) for _ in range(3))

    def keeps_every_bit(self, tuning: Tuning) -> bool:
        self.compile([tuning], self._every_size)
        return all(same_bits([got], [want]) for got, want in zip(self._results(tuning), self._expected, strict=True))

    @cached_property
    def _every_size(self) -> list[Workload]:
        """The long prompts go first, since they fill the pages that the decode steps read."""
        timed = {workload for trial in self.trials() for workload in trial.workloads}
        timed |= {Workload(rows, context=min(self._context, 128)) for rows in self._runner.decode.sizes}
        return sorted(timed, key=lambda step: (not step.prompt, -step.rows, step.context, step.adapter))

    @cached_property
    def _expected(self) -> list[Tensor]:
        return list(self._results(self._runner.forward.backend.tuning))

    def _results(self, tuning: Tuning) -> Iterator[Tensor]:
        self._runner.forward.clear(range(RESERVED_PAGES + self._capacity.pages))
        for workload in self._every_size:
            yield self._step(tuning, workload, graphs=False, shared=True)().cpu().contiguous()

    def _step(self, tuning: Tuning, workload: Workload, *, graphs: bool, shared: bool = False) -> Callable[[], Tensor]:
        """A function that launches the step. With `shared`, a decode step's rows all belong to one sequence."""
        runner, lora = self._runner.retuned(tuning).on_cards(), self._lora if workload.adapter else None
        kinds = None if lora is None else lora.kinds
        if workload.prompt:
            rows, spans = self._prompts(workload.rows)
            if graphs and workload.rows in runner.prefill.sizes:
                runner.prefill.record(kinds, [workload.rows])
            return partial(runner.prefill, rows, spans, kinds)
        rows = self._decode_rows(workload, lora, shared=shared)
        if graphs:
            runner.decode.record(kinds, [workload.rows])
        return lambda: runner.decode(rows, kinds)[0]

    def _prompts(self, count: int) -> tuple[list[Row], list[Span]]:
        """Where the context is shorter, the same prompt is given several times."""
        rows, spans = list[Row](), list[Span]()
        while length := min(count - len(rows), self._context):
            job = self._job(length, 0, None)
            rows += rows_of(Piece(job, 0, length, draws=False), self._runner.forward.rope)
            spans.append(Span(0, length, job.pages))
        return rows, spans

    def _decode_rows(self, workload: Workload, lora: Lora | None, *, shared: bool) -> list[Row]:
        rows = []
        for n in range(workload.rows):
            length = max(1, workload.context - n) if shared else workload.context
            job = self._job(length, 0 if shared else n, lora)
            rows += rows_of(Piece(job, length - 1, length, draws=True), self._runner.forward.rope)
        return rows

    def _job(self, length: int, number: int, lora: Lora | None) -> Job:
        """Sequences of different numbers have different tokens and, as far as the cache goes, different pages."""
        own, capacity = range(number * pages_for(length), (number + 1) * pages_for(length)), self._capacity
        return Job(
            tokens=[(7919 * at + number) % self._vocabulary for at in range(length)],
            limit=length + 1,
            salt=None,
            sampling=self._sampling,
            vocabulary=self._vocabulary,
            lora=lora,
            seq_id=self._runner.spare_seq_id,
            pages=[page % capacity.pages for page in own],
            window=WindowPages([page % capacity.window_pages for page in own] if capacity.window else []),
        )
