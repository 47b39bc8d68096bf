"""Streaming through Cog with several slots. This is the only module that leans on coglet's internals.

With more than one slot, `predict` must be a coroutine. But coglet collects an async generator into a list before it
sends anything, so the coroutine returns a plain generator, which coglet runs on the prediction's own thread. That
leaves two things to mend:

- The thread lacks the prediction's context, so its logs are lost and its metrics land on other predictions.
  Every step of the generator runs in a copy of the coroutine's context.
- To cancel, coglet calls `cancel()` on the coroutine's future, which has finished by then. That call is made to set
  an event too, which the generator watches.
"""

import asyncio
import contextvars
import threading
from collections.abc import Coroutine, Generator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from cog import CancelationException

from cogmill.progress import log_to_stderr

if TYPE_CHECKING:
    from cogmill.inputs.predictions import Predictions, RecordMetric

_cancelled: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancelled")
_run_coroutine = asyncio.run_coroutine_threadsafe


def start(weights: str | None) -> "Predictions":
    """Load the model and its adapters, and run a short prediction with each."""
    # These need torch, and reading predict.py's inputs does not.
    from cogmill.inputs.predictions import Predictions
    from cogmill.inputs.startup import cog_options, warmed

    log_to_stderr()
    asyncio.run_coroutine_threadsafe = _run_and_watch  # type: ignore[assignment]
    return Predictions(warmed(cog_options(weights=weights and str(weights))))


def predict(predictions: "Predictions", inputs: Mapping[str, Any], record_metric: "RecordMetric") -> Any:
    """The generator that `Predictor.predict` returns. Call this inside the coroutine."""
    cancelled = _cancelled.get(threading.Event())

    def poll() -> None:
        if cancelled.is_set():
            raise CancelationException

    return _in_context(contextvars.copy_context(), predictions.serve(inputs, record_metric, poll))


def _in_context(context: contextvars.Context, steps: Generator[str, None, None]) -> Generator[str, None, None]:
    try:
        while (text := context.run(next, steps, None)) is not None:
            yield text
    finally:
        context.run(steps.close)


def _run_and_watch(coroutine: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Future[Any]:
    cancelled = threading.Event()

    async def watched() -> Any:
        _cancelled.set(cancelled)
        return await coroutine

    def cancel() -> bool:
        cancelled.set()
        return Future.cancel(future)

    try:
        future = _run_coroutine(watched(), loop)
    except CancelationException:  # until coglet has the future, it cancels by raising this, and would report a failure
        future = Future()
        cancel()
    future.cancel = cancel  # type: ignore[method-assign]
    return future
