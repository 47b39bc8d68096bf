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
import contextlib
import contextvars
import secrets
import threading
from collections.abc import Callable, Coroutine, Generator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from cog import CancelationException

from cogmill.progress import log_to_stderr
from cogmill.serving.cog.files import from_data_url
from cogmill.serving.cog.prediction import answer, warmed
from cogmill.serving.request_log import RequestRecord

if TYPE_CHECKING:
    from cogmill.llm import LLM

_LIKE_A_FILE = ("https:", "data:")  # Replicate's clients take a chunk that begins so for a file, and not for text

_cancelled: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancelled")
_run_coroutine = asyncio.run_coroutine_threadsafe


def start(weights: str | None) -> "LLM":
    """Load the model and its adapters, and run a short prediction with each."""
    from cogmill.serving.cog.weights import cog_options  # which needs torch, and reading predict.py's inputs does not

    log_to_stderr()
    asyncio.run_coroutine_threadsafe = _run_and_watch  # type: ignore[assignment]
    return warmed(cog_options(weights=weights and str(weights)))


def prediction(llm: "LLM", inputs: Mapping[str, Any], record_metric: Callable[[str, Any], None]) -> Any:
    """The generator that `predict` returns. Call this inside the coroutine."""
    cancelled = _cancelled.get(threading.Event())

    def steps() -> Generator[str, None, None]:
        texts = {name: from_data_url(name, value) for name, value in inputs.items()}
        yield from chunks(llm, texts, record_metric, cancelled)

    return _in_context(contextvars.copy_context(), steps())


def chunks(
    llm: "LLM", inputs: Mapping[str, Any], record_metric: Callable[[str, Any], None], cancelled: threading.Event
) -> Generator[str, None, None]:
    """`answer` for a server, which can cancel it and logs a line for it."""
    record = RequestRecord()
    if not inputs.get("cache_salt"):  # callers are strangers, and a shared prefix would confirm a guess at a prompt
        inputs = {**inputs, "cache_salt": secrets.token_hex(16)}

    def poll() -> None:
        if cancelled.is_set():
            raise CancelationException

    try:
        with contextlib.closing(answer(llm, inputs, record_metric, record, poll)) as texts:
            for text in texts:
                if text.startswith(_LIKE_A_FILE):
                    yield text[0]
                    text = text[1:]
                yield text
    except Exception as error:  # a cancel is not one
        record.error = error
        raise
    finally:
        record.log()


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
