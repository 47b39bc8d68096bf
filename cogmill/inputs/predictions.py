"""From a prediction's inputs to its text and metrics."""

import contextlib
import json
import secrets
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from cogmill.errors import EngineError, InputError
from cogmill.inputs.files import from_data_url
from cogmill.inputs.ownership import hand_back
from cogmill.inputs.translate import params_of, translate
from cogmill.llm import LLM
from cogmill.request_log import RequestRecord
from cogmill.result import Chunk, Completion
from cogmill.sources.callers.downloads import Downloads
from cogmill.sources.callers.sources import parse_source
from cogmill.stream import Stream

RecordMetric: TypeAlias = Callable[[str, Any], None]
Note: TypeAlias = Callable[[str], None]  # takes a line for the prediction's logs
Poll: TypeAlias = Callable[[], None]  # called every `CHUNK_SECONDS` or so; it raises to end the prediction

# Tokens are joined for this long. Each yield holds the GIL for 30 µs, and a webhook resends all the output so far.
CHUNK_SECONDS = 0.03
_LIKE_A_FILE = ("https:", "data:")  # Replicate's clients take a chunk that begins so for a file, and not for text


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


class Predictions:
    """Runs predictions on a model. Each blocks the thread that reads it, and any number may run at once."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self._downloads = Downloads(llm.options)

    def serve(
        self,
        inputs: Mapping[str, Any],
        record_metric: RecordMetric,
        poll: Poll,
        record: RequestRecord | None = None,
        note: Note = _to_stderr,
    ) -> Generator[str, None, None]:
        """`answer` for a server: files come as `data:` URLs, callers are strangers, and each gets a line in the log."""
        record = record or RequestRecord()
        try:
            inputs = {name: from_data_url(name, value) for name, value in inputs.items()}
            if not inputs.get("cache_salt"):  # a shared prefix would confirm a guess at another's prompt
                inputs["cache_salt"] = secrets.token_hex(16)
            with contextlib.closing(self.answer(inputs, record_metric, poll, record, note)) as texts:
                for text in texts:
                    if text.startswith(_LIKE_A_FILE):
                        yield text[0]
                        text = text[1:]
                    yield text
        except Exception as error:  # a cancel is a BaseException
            record.error = error
            raise
        finally:
            record.log()

    def answer(
        self,
        inputs: Mapping[str, Any],
        record_metric: RecordMetric,
        poll: Poll,
        record: RequestRecord,
        note: Note = _to_stderr,
    ) -> Generator[str, None, None]:
        """The text of one prediction, in chunks. `inputs` are those of `Predictor.predict`."""
        with self._with_adapter(inputs, poll, record) as named:
            request = translate(self.llm, named)
            record.lora = record.lora or request.params.lora
            with self.llm.submit(self.llm.prepare(request.prompt, request.params)) as stream:
                record.streams.append(stream)
                note(request.note)
                # A program reads a constrained answer or a call, so the thoughts and the markers are left out.
                for_program = request.params.constraint or request.params.callable_tools()
                for chunk in _paced(stream, record.arrived, record_metric, poll):
                    if text := chunk.content if for_program else chunk.text:
                        yield text
                record_metric("cache_pages_in_use", self.llm.stats.pages_in_use)
                done = stream.result()
        if for_program and done.finish_reason == "length":
            _check_usable(done)
        if done.tool_calls:
            yield calls_line(done)

    @contextlib.contextmanager
    def _with_adapter(
        self, inputs: Mapping[str, Any], poll: Poll, record: RequestRecord
    ) -> Iterator[Mapping[str, Any]]:
        """The inputs, with `replicate_weights` loaded for the block and named in `lora`."""
        if not inputs.get("replicate_weights"):
            yield inputs
            return
        params_of(inputs, [])  # a mistake should not wait for the download
        if self.llm.runtime != "native":
            message = f"replicate_weights needs the native runtime; {self.llm.runtime} takes adapters only at start"
            raise InputError(message, "replicate_weights")
        source = parse_source(inputs["replicate_weights"], self.llm.options.lora_hosts, "replicate_weights")
        record.lora = str(source)
        try:
            with self._downloads.opened(source, self.llm.borrow_lora, poll) as name:
                poll()
                yield {**inputs, "replicate_weights": None, "lora": name}
        finally:
            hand_back(Path.cwd())


def calls_line(done: Completion) -> str:
    """An answer that has calls as one line of JSON, on a line of its own. It is the assistant's next message."""
    line = json.dumps(done.to_message())
    return f"\n{line}" if done.content and not done.content.endswith("\n") else line


def _check_usable(cut: Completion) -> None:
    """Raises if the limit on tokens has left a program nothing that it can use."""
    spent = f"the model spent all {cut.completion_tokens:,} tokens"
    if cut.tool_calls:
        raise EngineError(f"{spent} before it had finished its calls; raise max_new_tokens")
    if cut.reasoning_tokens and not cut.content:
        raise EngineError(
            f"{spent} on thinking, and never began its answer; raise max_new_tokens, or set enable_thinking=false"
        )


def _paced(stream: Stream, arrived: float, record_metric: RecordMetric, poll: Poll) -> Iterator[Chunk]:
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
