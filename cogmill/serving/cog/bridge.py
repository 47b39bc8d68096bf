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
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Generator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cog import CancelationException

import cogmill
from cogmill.options import options_from_environment
from cogmill.progress import log_to_stderr
from cogmill.serving.cog.files import from_data_url, hand_back
from cogmill.serving.cog.inputs import translate

if TYPE_CHECKING:
    from cogmill.llm import LLM

# Tokens are joined for this long. Each yield holds the GIL for 30 µs, and a webhook resends all the output so far.
CHUNK_SECONDS = 0.03

_cancelled: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancelled")
_run_coroutine = asyncio.run_coroutine_threadsafe


def start(weights: str | None) -> "LLM":
    """Load the model and its adapters, and run a short prediction with each."""
    log_to_stderr()
    asyncio.run_coroutine_threadsafe = _run_and_watch  # type: ignore[assignment]
    return warmed(options_from_environment(weights=weights and str(weights)))


def warmed(options: Mapping[str, Any]) -> "LLM":
    """The model, once it has left in the caches all that a later start needs."""
    try:
        llm = cogmill.LLM(**options)
        for lora in (None, *llm.loras):
            llm.generate([0], max_new_tokens=2, lora=lora)
    finally:
        with contextlib.suppress(OSError):  # a read-only mount, or a file system that has no owners
            hand_back(Path.cwd())
    return llm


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
    """The first text at once, the last as soon as it is there, and what lies between at intervals."""
    started = time.perf_counter()
    request = translate(llm, inputs)
    with llm.submit(request.prompt, request.params) as stream:
        print(request.note, file=sys.stderr)
        record_metric("seed", stream.seed)
        record_metric("input_token_count", stream.prompt_tokens)
        first_token, flowing = None, False
        try:
            while not stream.done:
                if flowing:
                    stream.wait(CHUNK_SECONDS)
                if cancelled.is_set():
                    raise CancelationException
                chunk = stream.read(0 if flowing else CHUNK_SECONDS)
                if first_token is None and stream.completion_tokens:
                    first_token = time.perf_counter()
                    record_metric("time_to_first_token", first_token - started)
                if chunk:
                    flowing = True
                    yield chunk.text
        finally:
            record_metric("output_token_count", stream.completion_tokens)
        record_metric("tokens_per_second", stream.completion_tokens / (time.perf_counter() - started))
        record_metric("tokens_per_step", stream.completion_tokens / stream.steps)
        record_metric("finish_reason", stream.result().finish_reason)
        record_metric("cache_pages_in_use", llm.stats.pages_in_use)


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
