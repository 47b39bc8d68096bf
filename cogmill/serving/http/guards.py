"""What every route shares: the request's id, who may call, the body's limits, and JSON replies."""

import asyncio
import json
import secrets
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cogmill import limits
from cogmill.errors import BusyError, InputError
from cogmill.serving.access import Access, is_loopback
from cogmill.serving.dialects.openai import wire
from cogmill.serving.http import bodies
from cogmill.serving.http.failures import TooLargeError, TooSlowError, UnauthorizedError, error_body

T = TypeVar("T")

_HEADERS = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class RequestIds:
    """Puts the client's `x-request-id`, or a new one, in `request.state.id` and on the reply."""

    def __init__(self, app: ASGIApp, on_reply: bool) -> None:
        self._app, self._on_reply = app, on_reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        identity = Headers(scope=scope).get("x-request-id") or uuid.uuid4().hex
        scope["state"] = {**scope.get("state", {}), "id": identity}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = identity
            await send(message)

        return await self._app(scope, receive, send_with_id if self._on_reply else send)


class Guard:
    """Refuses web pages that were not allowed. A key keeps out those that hide behind another name in `Host`."""

    def __init__(self, app: ASGIApp, access: Access, has_key: bool) -> None:
        self._app, self._access, self._has_key = app, access, has_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers, (address, _) = Headers(scope=scope), scope.get("server") or ("", None)
            host = headers.get("Host") if is_loopback(address) and not self._has_key else None
            if refusal := self._access.refusal(headers.get("Origin"), host):
                return await json_response(403, error_body(403, refusal))(scope, receive, send)
        return await self._app(scope, receive, send)


def check_key(request: Request, api_key: str | None) -> None:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if api_key and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), api_key.encode())):
        raise UnauthorizedError("the API key is missing or wrong")


class Uploads:
    """Reads bodies, within bounds on their time and memory. Used from the event loop only.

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


def json_response(status: int, body: wire.Model | wire.ModelList | wire.Health | wire.Failure) -> Response:
    return Response(json.dumps(body), status, _HEADERS.get(status), media_type="application/json")
