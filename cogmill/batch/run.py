"""Keeping the engine's batch full from a stream of rows, and giving the answers back in their order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from datetime import datetime
from queue import Empty, SimpleQueue

from cogmill import limits
from cogmill.batch.cache import AnswerCache
from cogmill.batch.keys import Seeds
from cogmill.batch.stored import StoredAnswers
from cogmill.batch.work import Answer, Pause, Row
from cogmill.errors import BusyError, CacheMissError, CogmillError, EngineError, InputError, brief
from cogmill.loaded import LoadedModel
from cogmill.prepare import Request
from cogmill.progress import progress as progress_bar
from cogmill.result import Completion
from cogmill.stream import Stream

_READ_AHEAD = 8192  # answers that may wait behind a slow one


def run_batch(
    llm: LoadedModel,
    rows: Iterable[Row | Pause],
    total: int | None,
    *,
    n: int = 1,
    progress: bool = False,
    cache: str | os.PathLike[str] | None = None,
    force: bool = False,
    cache_only: bool = False,
    eager: bool = False,
) -> Iterator[Answer]:
    """A row that fails gives answers that hold its error, and the others go on. A failed engine raises.

    A row is taken from `rows` only when the one before has had all its answers started. With `eager`, all rows
    are prepared first, and a bad one raises before anything runs.
    """
    if type(n) is not int or not 1 <= n <= limits.ANSWERS:
        raise InputError(f"n={brief(n)}: should be a whole number from 1 to {limits.ANSWERS}", "n")
    if force and cache_only:
        raise InputError("force and cache_only contradict each other", "force")
    if cache is None and (force or cache_only):
        raise InputError(f"{'force' if force else 'cache_only'} needs a cache", "cache")

    llm = llm.snapshot()

    def answers() -> Iterator[Answer]:
        with ExitStack() as stack:
            store = None
            if cache is not None:
                file = stack.enter_context(closing(AnswerCache(cache)))
                store = stack.enter_context(closing(StoredAnswers(llm, file, force=force, cache_only=cache_only)))
            wanted = _wanted(llm, rows, n, None if store is None else store.now)
            if eager and not cache_only:  # which may have an earlier release's answer to a row that is now refused
                wanted = _all_checked(wanted)
            advance = stack.enter_context(progress_bar("Answers", total and total * n, show=progress))
            window = stack.enter_context(closing(_Window(llm, store, advance, cache_only=cache_only)))
            yield from window.run(wanted)

    return answers()


def _wanted(llm: LoadedModel, rows: Iterable[Row | Pause], n: int, now: datetime | None) -> Iterator[Answer | Pause]:
    """The answers that the rows ask for. A row is prepared once for all of them."""
    seeds = Seeds()
    for row in rows:
        if isinstance(row, Pause):
            yield row
            continue
        request, error = None, row.error
        if error is None and row.params is not None:
            params = seeds.given(row.prompt, row.params, row.adapter_source) if row.seed_from_prompt else row.params
            try:
                request = llm.prepare(row.prompt, params, now)
            except (InputError, EngineError) as refusal:  # the second, if the chat template's process was killed
                if not llm.healthy:
                    raise
                error = refusal
        for index in range(row.n or n):
            yield Answer(row, index, request and request.for_answer(index), error)


def _all_checked(wanted: Iterable[Answer | Pause]) -> Iterator[Answer | Pause]:
    checked = deque[Answer | Pause]()
    for answer in wanted:
        if isinstance(answer, Answer) and answer.request is None:
            answer.completion()  # which raises its error
        checked.append(answer)
    while checked:
        yield checked.popleft()


class _Window:
    """The answers that are under way, and those that wait for an earlier one to be passed on."""

    def __init__(
        self, llm: LoadedModel, store: StoredAnswers | None, advance: Callable[[int], None], *, cache_only: bool
    ) -> None:
        self._llm, self._store, self._advance, self._cache_only = llm, store, advance, cache_only
        self._streams: dict[Answer, Stream] = {}
        self._ready: SimpleQueue[Answer] = SimpleQueue()  # those whose streams have news
        self._missing: list[str] = []

    def run(self, upcoming: Iterator[Answer | Pause]) -> Iterator[Answer]:
        queue: deque[Answer] = deque()
        while True:
            # Twice the batch, so that a slot that falls free always finds a request waiting.
            has_room = len(self._streams) < 2 * self._llm.max_batch and len(queue) < _READ_AHEAD
            answer = next(upcoming, None) if has_room else Pause()
            if isinstance(answer, Answer):
                if self._start(answer):
                    queue.append(answer)
            elif self._streams:
                self._wait()
            elif answer is None and not queue:
                break
            while queue and queue[0].outcome is not None:
                yield queue.popleft()
        if self._missing:
            raise CacheMissError(self._missing)

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()

    def _start(self, answer: Answer) -> bool:
        """Whether the answer is to be passed on. After a cache miss none is, or they would be out of place."""
        if self._store is not None and (found := self._store.find(answer)):
            self._settle(answer, found)
        elif answer.request is None:  # it has its error already
            self._advance(1)
        elif self._cache_only:
            self._missing.append(answer.place)
        else:
            self._submit(answer, answer.request)
        return not self._missing

    def _submit(self, answer: Answer, request: Request) -> None:
        def notify(last: bool) -> None:
            if last or request.params.stop:  # a stop string is found only by reading
                self._ready.put(answer)

        while True:
            try:
                self._streams[answer] = self._llm.submit(request, notify)
            except InputError as error:
                self._settle(answer, error)
            except BusyError:  # other callers fill the queue
                self._wait()
                continue
            return

    def _wait(self) -> None:
        try:
            answers = [self._ready.get(timeout=1)]
        except Empty:
            answers = list(self._streams)  # reading them also checks the engine's health
        for answer in answers:
            if (stream := self._streams.get(answer)) is None:
                continue
            try:
                stream.read()
            except EngineError as error:
                if not self._llm.healthy:
                    raise
                self._settle(answer, error)
            if stream.completion is not None:
                if self._store is not None:
                    self._store.keep(answer, stream.completion)
                self._settle(answer, stream.completion)

    def _settle(self, answer: Answer, outcome: Completion | CogmillError) -> None:
        answer.outcome = outcome
        self._streams.pop(answer, None)
        self._advance(1)
