"""Reading a request's body from its client."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from cogmill import limits
from cogmill.errors import BusyError, InputError
from cogmill.serving.http import bodies
from cogmill.serving.http.errors import TooLargeError, TooSlowError

T = TypeVar("T")


class Uploads:
    """The bodies that are arriving, within bounds on their time and memory. Only the event loop uses it.

    Small bodies do not count against the memory, so that callers who fill it cannot shut out the others.
    """

    def __init__(self) -> None:
        self._held = 0

    async def parsed(self, request: Request, read: Callable[[Any], T]) -> T:
        """What `read` makes of the request's JSON."""
        too_large = TooLargeError(f"the body is larger than the limit of {limits.BODY_BYTES:,} bytes")
        if (declared := request.headers.get("Content-Length", "")).isdecimal() and int(declared) > limits.BODY_BYTES:
            raise too_large
        body, counted = bytearray(), 0
        try:
            async for part in _parts(request):
                body += part
                if len(body) > limits.BODY_BYTES:
                    raise too_large
                if len(body) > bodies.SMALL_BYTES:
                    self._held += len(body) - counted
                    counted = len(body)
                    if self._held > limits.UPLOAD_BYTES:
                        raise BusyError(
                            f"the server holds its limit of {limits.UPLOAD_BYTES:,} bytes of bodies; try again"
                        )
            return await bodies.parse(body, read)
        finally:
            self._held -= counted
            del body  # an error's traceback would keep it


async def _parts(request: Request) -> AsyncIterator[bytes]:
    parts, deadline = request.stream(), asyncio.get_running_loop().time() + limits.UPLOAD_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                part = await anext(parts, None)
        except TimeoutError:
            raise TooSlowError(f"the body did not arrive within the limit of {limits.UPLOAD_SECONDS} seconds") from None
        except ClientDisconnect:
            raise InputError("the body was cut short") from None
        if part is None:
            return
        yield part
