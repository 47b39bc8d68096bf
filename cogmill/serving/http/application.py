"""What every route of a server shares: the request's id, who may call, and errors as replies."""

import json
import uuid
from collections.abc import Callable, Sequence
from typing import TypeAlias

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cogmill.errors import CogmillError, brief
from cogmill.serving.access import Access, is_loopback
from cogmill.serving.http.errors import ForbiddenError, NotFoundError, WrongMethodError

ErrorReply: TypeAlias = Callable[[Request, CogmillError], Response]

_HEADERS = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def application(
    routes: Sequence[Route], error_reply: ErrorReply, access: Access, *, hint: str, has_key: bool, behind_proxy: bool
) -> Starlette:
    """`hint` is told to a caller who asks for a path that no route has."""

    async def refused(request: Request, error: Exception) -> Response:
        assert isinstance(error, CogmillError)
        return error_reply(request, error)

    async def no_route(request: Request, _: Exception) -> Response:
        return error_reply(request, NotFoundError(f"Not Found: {brief(request.scope['path'])}; {hint}"))

    async def wrong_method(request: Request, _: Exception) -> Response:
        return error_reply(request, WrongMethodError("Method Not Allowed"))

    app = Starlette(routes=routes, exception_handlers={CogmillError: refused, 404: no_route, 405: wrong_method})
    if access.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allow_origin,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(OriginGuard, access=access, has_key=has_key, error_reply=error_reply)
    app.add_middleware(RequestIds, on_reply=not behind_proxy)
    return app


def json_response(status: int, body: object) -> Response:
    return Response(json.dumps(body), status, _HEADERS.get(status), media_type="application/json")


class RequestIds:
    """Middleware that puts the client's `x-request-id`, or a new one, in `request.state.id` and on the reply."""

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


class OriginGuard:
    """Middleware that refuses the web pages that were not allowed.

    `Host` matters only with no key, since a key keeps out the pages that hide behind another name.
    """

    def __init__(self, app: ASGIApp, access: Access, has_key: bool, error_reply: ErrorReply) -> None:
        self._app, self._access, self._has_key, self._error_reply = app, access, has_key, error_reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request, (address, _) = Request(scope), scope.get("server") or ("", None)
            host = request.headers.get("Host") if is_loopback(address) and not self._has_key else None
            if refusal := self._access.refusal(request.headers.get("Origin"), host):
                return await self._error_reply(request, ForbiddenError(refusal))(scope, receive, send)
        return await self._app(scope, receive, send)
