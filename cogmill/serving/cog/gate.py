"""What listens in front of Cog's server, which answers any web page, even at `/shutdown`, and has no hook to stop that.

The gate reads a request's head, and then only copies bytes. A connection carries one request, so that none passes
unread. Cog's server itself listens on an address that a page cannot guess.
"""

import asyncio
import contextlib
import http.client
import io
import json
import secrets
import socket
import threading
from asyncio import StreamReader, StreamWriter
from collections.abc import AsyncIterator, Iterator

from cogmill import limits
from cogmill.serving.access import Access

_BLOCK = 2**16
_LAST_SECONDS = 10.0  # for the replies that are still on their way when Cog's server has ended
_BROKEN = (OSError, ValueError, EOFError, asyncio.LimitOverrunError, http.client.HTTPException)


@contextlib.contextmanager
def gate(host: str, port: int, access: Access) -> Iterator[tuple[str, int]]:
    """Listens for the length of the block. Yields the address for Cog's server."""
    inner, loop = _secret_address(), asyncio.new_event_loop()
    relay = _Relay(inner, access.listening_on(host))
    server = loop.run_until_complete(
        loop.create_task(asyncio.start_server(relay, host.strip("[]"), port, backlog=1024))
    )
    threading.Thread(target=loop.run_forever, name="cogmill-gate", daemon=True).start()

    async def close() -> None:
        server.close()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=_LAST_SECONDS)

    try:
        yield inner
    finally:
        asyncio.run_coroutine_threadsafe(close(), loop).result()


def _secret_address() -> tuple[str, int]:
    """On Linux, all the addresses that begin with 127 are the loopback's. Elsewhere only the port is a secret."""
    try:
        probe = socket.create_server((f"127.{'.'.join(str(1 + secrets.randbelow(254)) for _ in range(3))}", 0))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        host, port = probe.getsockname()
    return host, port


class _Relay:
    def __init__(self, inner: tuple[str, int], access: Access) -> None:
        self._inner, self._access = inner, access

    async def __call__(self, from_client: StreamReader, to_client: StreamWriter) -> None:
        to_client.transport.set_write_buffer_limits(0)  # so that draining waits for the last byte
        try:
            with contextlib.suppress(*_BROKEN):
                await self._serve(from_client, to_client)
        finally:
            to_client.transport.abort()

    async def _serve(self, from_client: StreamReader, to_client: StreamWriter) -> None:
        deadline = asyncio.get_running_loop().time() + limits.UPLOAD_SECONDS
        async with asyncio.timeout_at(deadline):
            first_line, _, rest = (await from_client.readuntil(b"\r\n\r\n")).partition(b"\r\n")
            headers = http.client.parse_headers(io.BytesIO(rest))
            if refusal := self._access.refusal(headers["Origin"], headers["Host"]):
                body = json.dumps({"error": refusal, "status": "failed"}).encode()
                to_client.write(b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Type: application/json\r\n")
                to_client.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
                while await from_client.read(_BLOCK):  # closing on an unread body would reset the connection
                    pass
                return

        from_cog, to_cog = await asyncio.open_connection(*self._inner)

        async def upload() -> None:
            with contextlib.suppress(*_BROKEN), contextlib.closing(to_cog):
                async with asyncio.timeout_at(deadline):
                    async for block in _body(from_client, headers):
                        to_cog.write(block)
                        await to_cog.drain()
                while await from_client.read(_BLOCK):  # until the client leaves, which Cog takes for a cancel
                    pass

        kept = [line for line in rest.split(b"\r\n") if not line.lower().startswith(b"connection:")]
        to_cog.write(b"\r\n".join([first_line, b"Connection: close", *kept]))
        uploading = asyncio.create_task(upload())
        try:
            while block := await from_cog.read(_BLOCK):
                to_client.write(block)
                await asyncio.wait_for(to_client.drain(), limits.UNREAD_SECONDS)
        finally:
            uploading.cancel()
            to_cog.close()


async def _body(reader: StreamReader, headers: http.client.HTTPMessage) -> AsyncIterator[bytes]:
    """A request's body as it was sent, with the framing of its chunks if it has any."""

    async def blocks(size: int) -> AsyncIterator[bytes]:
        for start in range(0, size, _BLOCK):
            yield await reader.readexactly(min(_BLOCK, size - start))

    if "Transfer-Encoding" not in headers:
        async for block in blocks(int(headers["Content-Length"] or 0)):
            yield block
        return
    size = None
    while size != 0:
        yield (line := await reader.readuntil(b"\r\n"))
        size = int(line.partition(b";")[0], 16)
        async for block in blocks(size + len(b"\r\n")):
            yield block
