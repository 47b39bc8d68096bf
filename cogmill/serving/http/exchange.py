"""One request's streams, from their start to the last byte of the reply, or to the client's leaving."""

import asyncio
import contextlib
import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from cogmill import limits
from cogmill.errors import CogmillError
from cogmill.llm import LLM
from cogmill.request_log import RequestRecord
from cogmill.serving.http.dialect import ApiRequest, Event, Reply
from cogmill.serving.http.json_text import json_pieces
from cogmill.serving.http.metrics import Metrics, StreamMeter

_HEALTH_SECONDS = 5.0  # between looks at the engine's health, when nothing arrives
_LIGHT_TOKENS = 2048  # with their alternatives: as many as the event loop itself turns into a reply, in about 10 ms
BLOCK_BYTES = 2**16  # sent at a time, so that a client that reads slowly is seen to be reading
# These are apart from the loop's own threads, which plain requests need in order to start.
_HEAVY_REPLIES = ThreadPoolExecutor(4, "cogmill-reply")
_COMPILING = ThreadPoolExecutor(8, "cogmill-compile")


class Exchange(Response):
    """The streams start and end inside `__call__`, so that no path leaves one running."""

    def __init__(
        self,
        llm: LLM,
        request: ApiRequest,
        reply: Reply,
        record: RequestRecord,
        metrics: Metrics,
        admission: contextlib.AbstractContextManager[None],
    ) -> None:
        super().__init__()
        self._llm, self._request, self._reply = llm, request, reply
        self._record, self._metrics, self._admission = record, metrics, admission
        self._streams = record.streams
        self._unfinished: dict[int, StreamMeter] = {}  # by stream
        self._unread: dict[int, int] = {}  # by stream, about how many tokens there are to read
        self._wake = asyncio.Event()
        self._gone = self._opened = self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            with self._admission:
                loop, params = asyncio.get_running_loop(), self._request.params
                threads = _COMPILING if params.constraint or params.tools else None
                await loop.run_in_executor(threads, self._submit, loop.call_soon_threadsafe)
                await self._read_streams(send)
            if not self._gone:
                await self._finish(send)
        except Exception as error:
            self._record.error = error
            if not (self._streaming and isinstance(error, CogmillError)):
                raise
            await self._send_events(send, [_event(event).encode() for event in self._reply.failed(error)], last=True)
        finally:
            self._gone = True
            watcher.cancel()
            for stream in self._streams:
                stream.close()
            self._metrics.ended(self._record)

    def _submit(self, on_loop: Callable[[Callable[[], None]], object]) -> None:
        """This runs on a thread, since it renders templates, encodes prompts and compiles schemas."""

        def notify(index: int, _last: bool) -> None:
            self._unread[index] = self._unread.get(index, 0) + 1
            if not self._wake.is_set():  # the reader clears it before it looks at what is unread
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    on_loop(self._wake.set)

        request, llm = self._request, self._llm.snapshot()  # all its prompts get one version of the adapter
        for given in request.prompts:
            if self._gone:
                break
            prompt = given.tolist() if isinstance(given, array) else given
            prepared = llm.prepare(prompt, request.params)
            for answer in range(request.n):
                stream = llm.submit(prepared.for_answer(answer), partial(notify, len(self._streams)))
                self._streams.append(stream)
                if self._gone:
                    return stream.close()
            self._metrics.prompt_tokens.inc(stream.prompt_tokens)
        return None

    async def _read_streams(self, send: Send) -> None:
        """Read the streams to their ends. Nothing is sent, unless the reply is streamed."""
        self._unfinished = {
            index: StreamMeter(self._metrics, stream, self._record.arrived, counts_prompt=index % self._request.n == 0)
            for index, stream in enumerate(self._streams)
        }
        while self._unfinished and not self._gone:
            try:
                async with asyncio.timeout(_HEALTH_SECONDS):
                    await self._wake.wait()
            except TimeoutError:
                self._unread |= dict.fromkeys(self._unfinished, 0)
            self._wake.clear()
            indices = list(self._unread)
            tokens = sum(map(self._unread.pop, indices))
            if self._request.params.echo:  # the prompt comes with the first token
                streams = (self._streams[index] for index in indices)
                tokens += sum(stream.prompt_tokens for stream in streams if not stream.completion_tokens)
            heavy, blocks = self._is_heavy(tokens), list[bytes]()
            try:
                await self._encode((_event(event, heavy) for event in self._events(indices)), blocks, heavy)
            except CogmillError:  # what came before it is still sent
                await self._send_events(send, blocks)
                raise
            await self._send_events(send, blocks)

    def _events(self, indices: list[int]) -> Iterator[Event]:
        for index in indices:
            if index not in self._unfinished:
                continue
            stream = self._streams[index]
            chunk, done = stream.read(), stream.completion
            self._unfinished[index].update()
            if done:
                del self._unfinished[index]
            if not self._request.stream or not (chunk or done):
                continue
            if not self._opened:  # not before there is text, so that an early error still has its status
                self._opened = True
                yield from self._reply.opening(stream.prompt_tokens, stream.cached_tokens)
            if chunk:
                yield from self._reply.more(index, chunk)
            if done:
                yield from self._reply.ended(index, done)

    async def _finish(self, send: Send) -> None:
        completions = [stream.result() for stream in self._streams]
        if self._request.stream:
            closing = "".join(map(_event, self._reply.closing(completions)))
            return await self._send_events(send, [closing.encode()], last=True)
        heavy, blocks = self._is_heavy(sum(len(done.token_ids) for done in completions)), list[bytes]()
        await self._encode(self._reply.whole(completions), blocks, heavy)
        headers = [(b"content-length", b"%d" % sum(map(len, blocks))), (b"content-type", b"application/json")]
        await self._send(send, {"type": "http.response.start", "status": 200, "headers": headers})
        return await self._send_blocks(send, blocks, last=True)

    def _is_heavy(self, tokens: int) -> bool:
        return tokens * (1 + (self._request.params.logprobs or 0)) > _LIGHT_TOKENS

    async def _encode(self, pieces: Iterable[str], blocks: list[bytes], heavy: bool) -> None:
        """Add `pieces` to `blocks`. They are made as they are taken, so heavy work happens on a thread."""

        def fill() -> None:
            pending = bytearray()
            try:
                for piece in pieces:
                    if self._gone:
                        break
                    pending += piece.encode()
                    while len(pending) > BLOCK_BYTES:
                        blocks.append(bytes(pending[:BLOCK_BYTES]))
                        del pending[:BLOCK_BYTES]
            finally:
                if pending:
                    blocks.append(bytes(pending))

        if heavy:
            await asyncio.get_running_loop().run_in_executor(_HEAVY_REPLIES, fill)
        else:
            fill()

    async def _send_events(self, send: Send, blocks: list[bytes], *, last: bool = False) -> None:
        if blocks and not self._streaming:
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await self._send(send, {"type": "http.response.start", "status": 200, "headers": headers})
            self._streaming = True
        await self._send_blocks(send, blocks, last=last)

    async def _send_blocks(self, send: Send, blocks: list[bytes], *, last: bool) -> None:
        for number, block in enumerate(blocks, 1):
            more = number < len(blocks)
            await self._send(send, {"type": "http.response.body", "body": block, "more_body": more or not last})
            if more:
                await asyncio.sleep(0)  # sending to a fast client never waits by itself

    async def _send(self, send: Send, message: Message) -> None:
        """A client that takes nothing for too long counts as gone."""
        if not self._gone:
            try:
                async with asyncio.timeout(limits.UNREAD_SECONDS):
                    await send(message)
            except TimeoutError:
                self._gone = True

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._gone = True
        self._wake.set()


def _event(event: Event, heavy: bool = False) -> str:
    """The text of a server-sent event, which is named by its type if it has one."""
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {''.join(json_pieces(event)) if heavy else json.dumps(event)}\n\n"
