"""Predictions that outlive their requests: they wait for a slot, run on a thread, and are kept for a while."""

import asyncio
import contextlib
import logging
import secrets
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from cachetools import TTLCache

from cogmill import limits
from cogmill.errors import BusyError, CogmillError, brief
from cogmill.inputs.predictions import Predictions
from cogmill.request_log import RequestRecord
from cogmill.serving.http.admission import Admission
from cogmill.serving.http.errors import NotFoundError

log = logging.getLogger(__name__)

Status = Literal["starting", "processing", "succeeded", "failed", "canceled"]

_OVERHEAD = 4096  # bytes of a prediction besides its input and output


class _Cancelled(BaseException):
    pass


@dataclass
class Prediction:
    """Only the event loop changes a prediction. Whoever knows its id may read its stream."""

    model: str
    version: str
    input: str  # as JSON
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    status: Status = "starting"
    output: list[str] = field(default_factory=list)
    logs: str = ""
    error: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    started_at: datetime | None = None
    completed_at: datetime | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def done(self) -> bool:
        return self.completed_at is not None

    def size(self) -> int:
        return _OVERHEAD + sum(map(sys.getsizeof, (self.input, self.logs, self.output, *self.output)))

    async def changed(self, seconds: float) -> None:
        """Wait for more output or for the end, but no longer than that."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    async def ended(self, seconds: float) -> None:
        """Wait for the end, but no longer than that."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.done:
                    await self._changed.wait()

    def add_output(self, text: str) -> None:
        self.output.append(text)
        self._wake_readers()

    def add_log(self, line: str) -> None:
        self.logs += f"{line}\n"

    def end(self, status: Status, error: str | None = None) -> None:
        self.status, self.error, self.completed_at = status, error, datetime.now(UTC)
        if self.started_at is not None:
            self.metrics["predict_time"] = (self.completed_at - self.started_at).total_seconds()
        self.metrics["total_time"] = (self.completed_at - self.created_at).total_seconds()
        self._wake_readers()

    def _wake_readers(self) -> None:
        self._changed.set()
        self._changed.clear()


@dataclass
class _Run:
    prediction: Prediction
    record: RequestRecord
    task: asyncio.Task[Status]
    cancelled: threading.Event
    cleanup: contextlib.ExitStack


class PredictionQueue:
    """The queue has a slot for each of the engine's, as Cog's server does. Only the event loop uses it."""

    def __init__(self, predictions: Predictions, max_waiting: int) -> None:
        slots = predictions.llm.max_batch
        self._predictions, self._admission = predictions, Admission(slots + max_waiting)
        self._slots, self._threads = asyncio.Semaphore(slots), ThreadPoolExecutor(slots, "cogmill-prediction")
        self._unfinished: dict[str, _Run] = {}
        self._finished: TTLCache[str, Prediction] = TTLCache(
            limits.KEPT_BYTES, limits.KEPT_SECONDS, getsizeof=Prediction.size
        )

    def start(self, prediction: Prediction, inputs: dict[str, Any], record: RequestRecord, seconds: int | None) -> None:
        """Queue a prediction, which is cancelled if it has not ended after that many seconds."""
        held = sum(len(run.prediction.input) for run in self._unfinished.values())
        if held and held + len(prediction.input) > limits.UPLOAD_BYTES:
            raise BusyError(f"the server holds its limit of {limits.UPLOAD_BYTES:,} bytes of inputs; try again")
        cleanup, cancelled = contextlib.ExitStack(), threading.Event()
        cleanup.enter_context(self._admission.hold(1))
        if seconds is not None:
            cleanup.callback(asyncio.get_running_loop().call_later(seconds, self.cancel, prediction).cancel)
        task = asyncio.create_task(self._run(prediction, inputs, record, cancelled))
        run = self._unfinished[prediction.id] = _Run(prediction, record, task, cancelled, cleanup)
        task.add_done_callback(lambda _: self._retire(run))

    def get(self, identity: str) -> Prediction:
        if run := self._unfinished.get(identity):
            return run.prediction
        if prediction := self._finished.get(identity):
            return prediction
        kept = f"one that has ended is kept for {limits.KEPT_SECONDS:,} s, or until newer ones need its room"
        raise NotFoundError(f"there is no prediction {brief(identity)}; {kept}")

    def cancel(self, prediction: Prediction) -> None:
        if run := self._unfinished.get(prediction.id):
            run.cancelled.set()
            if prediction.status == "starting":  # one that runs keeps its slot until its thread has stopped
                run.task.cancel()

    async def _run(
        self, prediction: Prediction, inputs: dict[str, Any], record: RequestRecord, cancelled: threading.Event
    ) -> Status:
        loop = asyncio.get_running_loop()
        async with self._slots:
            prediction.status, prediction.started_at = "processing", datetime.now(UTC)
            generate = partial(self._generate, prediction, inputs, record, cancelled, loop.call_soon_threadsafe)
            return await loop.run_in_executor(self._threads, generate)

    def _generate(
        self,
        prediction: Prediction,
        inputs: dict[str, Any],
        record: RequestRecord,
        cancelled: threading.Event,
        on_loop: Callable[..., object],
    ) -> Status:
        """This runs on a thread."""

        def poll() -> None:
            if cancelled.is_set():
                raise _Cancelled

        def record_metric(name: str, value: Any) -> None:
            on_loop(prediction.metrics.update, {name: value})

        def note(line: str) -> None:
            on_loop(prediction.add_log, line)

        try:
            with contextlib.closing(self._predictions.serve(inputs, record_metric, poll, record, note)) as texts:
                for text in texts:
                    on_loop(prediction.add_output, text)
        except _Cancelled:
            return "canceled"
        return "succeeded"

    def _retire(self, run: _Run) -> None:
        prediction = run.prediction
        run.cancelled.set()  # when the server stops, the task is cancelled under its thread
        run.cleanup.close()
        if run.task.cancelled():
            if prediction.status == "starting":  # or its thread logs it
                run.record.log()
            prediction.end("canceled")
        elif (error := run.task.exception()) is None:
            prediction.end(run.task.result())
        elif isinstance(error, CogmillError):
            prediction.end("failed", str(error))
        else:
            log.error("A prediction failed unexpectedly", exc_info=error)
            prediction.end("failed", f"{type(error).__name__} in the server; its log has the details")
        del self._unfinished[prediction.id]
        self._finished[prediction.id] = prediction
