"""What every route shares: the request's id, the API key, the body's limit, and JSON replies."""

import json
import secrets
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cogmill import limits
from cogmill.errors import InputError
from cogmill.serving.openai import wire
from cogmill.serving.openai.failures import TooLargeError, UnauthorizedError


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


def check_key(request: Request, api_key: str | None) -> None:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if api_key and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), api_key.encode())):
        raise UnauthorizedError("the API key is missing or wrong")


async def read_body(request: Request) -> bytes:
    too_large = TooLargeError(f"the body is larger than the limit of {limits.BODY_BYTES:,} bytes")
    if (declared := request.headers.get("Content-Length", "")).isdecimal() and int(declared) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > limits.BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise InputError("the body was cut short") from None
    return bytes(body)


def json_response(status: int, body: wire.Model | wire.ModelList | wire.Health | wire.Failure) -> Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(body), status, headers, media_type="application/json")
