"""A prediction's text and metrics, and the warm-up before the first. Cog's server and the commands share them."""

import contextlib
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cogmill
from cogmill.errors import EngineError, ModelError
from cogmill.result import Chunk
from cogmill.serving.cog.inputs import DEFAULT_ADAPTER, params_of, translate
from cogmill.serving.cog.ownership import hand_back
from cogmill.serving.request_log import RequestRecord

if TYPE_CHECKING:
    from cogmill.llm import LLM
    from cogmill.stream import Stream

# Tokens are joined for this long. Each yield holds the GIL for 30 µs, and a webhook resends all the output so far.
CHUNK_SECONDS = 0.03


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
            constraint = request.params.constraint
            for chunk in _paced(stream, record.arrived, record_metric, poll):
                # A program reads a constrained answer, so the thoughts before it are left out.
                if text := chunk.text if constraint is None else chunk.content:
                    yield text
            record_metric("cache_pages_in_use", llm.stats.pages_in_use)
            done = stream.result()
            if constraint is not None and done.finish_reason == "length" and done.reasoning_tokens and not done.content:
                raise EngineError(
                    f"the model spent all {done.completion_tokens:,} tokens on thinking, and never began the answer "
                    f"that {constraint} holds; raise max_new_tokens, or set enable_thinking=false"
                )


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
) -> Iterator[Chunk]:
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
                yield chunk
    finally:
        record_metric("output_token_count", stream.completion_tokens)
    record_metric("tokens_per_second", stream.completion_tokens / (time.monotonic() - arrived))
    record_metric("tokens_per_step", stream.completion_tokens / stream.steps)
    record_metric("finish_reason", stream.result().finish_reason)
