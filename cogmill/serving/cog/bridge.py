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
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cog import CancelationException

import cogmill
from cogmill.errors import ModelError
from cogmill.progress import log_to_stderr
from cogmill.serving.cog.files import from_data_url, hand_back
from cogmill.serving.cog.inputs import DEFAULT_ADAPTER, params_of, translate
from cogmill.serving.request_log import RequestRecord

if TYPE_CHECKING:
    from cogmill.llm import LLM
    from cogmill.stream import Stream

# Tokens are joined for this long. Each yield holds the GIL for 30 µs, and a webhook resends all the output so far.
CHUNK_SECONDS = 0.03

_cancelled: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancelled")
_run_coroutine = asyncio.run_coroutine_threadsafe


def start(weights: str | None) -> "LLM":
    """Load the model and its adapters, and run a short prediction with each."""
    from cogmill.serving.cog.weights import cog_options  # which needs torch, and reading predict.py's inputs does not

    log_to_stderr()
    asyncio.run_coroutine_threadsafe = _run_and_watch  # type: ignore[assignment]
    return warmed(cog_options(weights=weights and str(weights)))


def warmed(options: Mapping[str, Any]) -> "LLM":
    """The model, once it has left in the caches all that a later start needs."""
    try:
        llm = cogmill.LLM(**options)
        if DEFAULT_ADAPTER in llm.lora_errors:  # another may be left out, but this one is what is being served
            llm.close()
            raise ModelError(f"COG_WEIGHTS could not be loaded: {llm.lora_errors[DEFAULT_ADAPTER]}")
        for lora in (None, *llm.loras):
            llm.generate([0], max_new_tokens=2, lora=lora)
    finally:
        _hand_back()
    return llm


def _hand_back() -> None:
    with contextlib.suppress(OSError):  # a read-only mount, or a file system that has no owners
        hand_back(Path.cwd())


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

    def poll() -> None:
        if cancelled.is_set():
            raise CancelationException

    try:
        yield from answer(llm, inputs, record_metric, record, poll)
    except Exception as error:  # a cancel is not one
        record.error = error
        raise
    finally:
        record.log()


def answer(
    llm: "LLM",
    inputs: Mapping[str, Any],
    record_metric: Callable[[str, Any], None],
    record: RequestRecord,
    poll: Callable[[], None] = lambda: None,
) -> Generator[str, None, None]:
    """One prediction's text and metrics. It fills `record` in, and `poll` raises to end it early."""
    with _with_adapter(llm, inputs, record, poll) as named:
        request = translate(llm, named)
        record.lora = record.lora or request.params.lora
        with llm.submit(request.prompt, request.params) as stream:
            record.streams.append(stream)
            print(request.note, file=sys.stderr)
            yield from _paced(stream, record.arrived, record_metric, poll)
            record_metric("cache_pages_in_use", llm.stats.pages_in_use)


@contextlib.contextmanager
def _with_adapter(
    llm: "LLM", inputs: Mapping[str, Any], record: RequestRecord, poll: Callable[[], None]
) -> Iterator[Mapping[str, Any]]:
    """The inputs, with `replicate_weights` loaded for the block and named in `lora`."""
    if not inputs.get("replicate_weights"):
        yield inputs
        return
    from cogmill.serving.cog.weights import callers_adapter, callers_source

    params_of(inputs, [])  # a mistake should not wait for the download
    source = callers_source(llm, inputs["replicate_weights"])
    record.lora = str(source)
    try:
        with callers_adapter(llm, source, poll) as name:
            poll()
            yield {**inputs, "replicate_weights": None, "lora": name}
    finally:
        _hand_back()


def _paced(
    stream: "Stream", arrived: float, record_metric: Callable[[str, Any], None], poll: Callable[[], None]
) -> Iterator[str]:
    """The first text at once, the last as soon as it is there, and what lies between at intervals."""
    record_metric("seed", stream.seed)
    record_metric("input_token_count", stream.prompt_tokens)
    begun = flowing = False
    try:
        while not stream.done:
            if flowing:
                stream.wait(CHUNK_SECONDS)
            poll()
            chunk = stream.read(0 if flowing else CHUNK_SECONDS)
            if not begun and stream.completion_tokens:
                begun = True
                record_metric("time_to_first_token", time.monotonic() - arrived)
                record_metric("cached_token_count", stream.cached_tokens)
            if chunk:
                flowing = True
                yield chunk.text
    finally:
        record_metric("output_token_count", stream.completion_tokens)
    record_metric("tokens_per_second", stream.completion_tokens / (time.monotonic() - arrived))
    record_metric("tokens_per_step", stream.completion_tokens / stream.steps)
    record_metric("finish_reason", stream.result().finish_reason)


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
