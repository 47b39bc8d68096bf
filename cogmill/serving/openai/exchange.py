"""One request's streams, from their start to the last byte of the reply, or to the client's leaving."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cogmill.errors import CogmillError
from cogmill.llm import LLM
from cogmill.serving.openai.metrics import Metrics
from cogmill.serving.openai.replies import Reply, describe
from cogmill.serving.openai.requests import CompletionRequest
from cogmill.stream import Stream

_PATIENCE = 5.0  # seconds between looks at the engine's health, when nothing arrives


def json_response(status: int, body: dict[str, Any]) -> Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(body), status, headers, media_type="application/json")


class Exchange(Response):
    """The streams start and end inside `__call__`, so that no path leaves one running."""

    def __init__(
        self, llm: LLM, request: CompletionRequest, metrics: Metrics, admission: contextlib.AbstractContextManager[None]
    ) -> None:
        super().__init__()
        self._llm, self._request, self._metrics, self._admission = llm, request, metrics, admission
        self._arrived, self._reply = time.perf_counter(), Reply(request)
        self._streams: list[Stream] = []
        self._news: dict[int, None] = {}  # the streams with something to read
        self._wake = asyncio.Event()
        self._gone = self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            with self._admission:
                await asyncio.to_thread(self._submit, asyncio.get_running_loop().call_soon_threadsafe)
                async with contextlib.aclosing(self._chunks()) as chunks:
                    async for chunk in chunks:
                        await self._send_event(send, json.dumps(chunk))
            if self._gone:
                return None
            completions = [stream.result() for stream in self._streams]
            if not self._request.stream:
                return await json_response(200, self._reply.whole(completions))(scope, receive, send)
            if self._request.usage_chunk:
                await self._send_event(send, json.dumps(self._reply.usage(completions)))
            await self._send_event(send, "[DONE]", last=True)
        except CogmillError as error:
            if not self._streaming:
                return await json_response(*describe(error))(scope, receive, send)
            await self._send_event(send, json.dumps(describe(error)[1]), last=True)
        finally:
            self._gone = True
            watcher.cancel()
            for stream in self._streams:
                stream.close()

    def _submit(self, on_loop: Callable[[Callable[[], None]], object]) -> None:
        def notify(index: int, _last: bool) -> None:
            self._news[index] = None
            if not self._wake.is_set():  # the reader clears it before it looks at the news
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    on_loop(self._wake.set)

        request = self._request
        for prompt in request.prompts:
            ids = self._llm.tokenize(prompt, request.params.lora)
            for answer in range(request.n):
                params = request.params.for_answer(answer)
                stream = self._llm.submit(prompt, params, partial(notify, len(self._streams)), ids)
                self._streams.append(stream)
                if self._gone:
                    return stream.close()
            self._metrics.prompt_tokens.inc(stream.prompt_tokens)
        return None

    async def _chunks(self) -> AsyncGenerator[dict[str, Any], None]:
        """Reads the streams to their ends. Gives nothing, unless the reply is streamed."""
        sent, unfinished = [0] * len(self._streams), set(range(len(self._streams)))  # log-probabilities sent so far
        while unfinished and not self._gone:
            try:
                await asyncio.wait_for(self._wake.wait(), _PATIENCE)
            except TimeoutError:
                self._news |= dict.fromkeys(unfinished)
            self._wake.clear()
            for index in list(self._news):
                del self._news[index]
                if index not in unfinished:
                    continue
                stream = self._streams[index]
                before, chunk, done = stream.completion_tokens, stream.read(), stream.completion
                self._metrics.generated_tokens.inc(stream.completion_tokens - before)
                if stream.completion_tokens and not before:
                    self._metrics.first_token.observe(time.perf_counter() - self._arrived)
                if chunk and self._request.stream:
                    sent[index] += len(chunk.token_ids)
                    yield self._reply.chunk(index, chunk.text, chunk.logprobs, None)
                if done:
                    unfinished.remove(index)
                    if self._request.stream:
                        yield self._reply.chunk(
                            index, "", done.logprobs and done.logprobs[sent[index] :], done.finish_reason
                        )

    async def _send_event(self, send: Send, data: str, *, last: bool = False) -> None:
        if not self._streaming:  # not before now, so that an early error still has its status
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._streaming = True
        await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not last})

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._gone = True
        self._wake.set()
