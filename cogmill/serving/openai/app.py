"""The routes."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from cogmill import limits
from cogmill.errors import BusyError, CogmillError, InputError, brief
from cogmill.llm import LLM
from cogmill.serving.openai import requests, wire
from cogmill.serving.openai.bodies import Parser
from cogmill.serving.openai.exchange import Exchange
from cogmill.serving.openai.metrics import Metrics
from cogmill.serving.openai.replies import describe, error_body, json_response
from cogmill.serving.openai.server import serve


class Admission:
    """Bounds the sequences in the server. Used from the event loop only."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0

    @contextmanager
    def hold(self, count: int) -> Iterator[None]:
        if self._held + count > self._limit:
            raise BusyError(f"the server holds {self._held:,} requests, and its limit is {self._limit:,}; try again")
        self._held += count
        try:
            yield
        finally:
            self._held -= count


def create_app(llm: LLM, *, api_key: str | None = None, max_waiting: int = limits.QUEUE_DEFAULT) -> FastAPI:
    if llm.name in llm.loras:
        raise InputError(f"the adapter {llm.name!r} has the model's name, so clients could not choose it", "loras")
    app = FastAPI(title="cogmill", openapi_url=None)
    models, started = [llm.name, *llm.loras], int(time.time())
    metrics, admission = Metrics(llm), Admission(llm.max_batch + max_waiting)
    parser = Parser([*models, *llm.lora_errors], llm.context_length, llm.max_batch + max_waiting)

    async def authorized(request: Request) -> None:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), api_key.encode())
        ):
            raise HTTPException(401, "the API key is missing or wrong")

    async def answer(request: Request, *, chat: bool) -> Response:
        parsed = await parser.parse(await _body(request), chat=chat)
        if not llm.healthy:
            raise HTTPException(503, "the engine has failed, and this server must be restarted")
        return Exchange(llm, parsed, metrics, admission.hold(parsed.choices))

    def card(name: str) -> wire.Model:
        parent = None if name == llm.name else llm.name
        return wire.Model(
            id=name,
            object="model",
            created=started,
            owned_by="cogmill",
            parent=parent,
            max_model_len=llm.context_length,
        )

    guarded = [Depends(authorized)]

    @app.post("/v1/completions", dependencies=guarded)
    async def completions(request: Request) -> Response:
        return await answer(request, chat=False)

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat_completions(request: Request) -> Response:
        return await answer(request, chat=True)

    @app.get("/v1/models", dependencies=guarded)
    async def list_models() -> Response:
        return json_response(200, {"object": "list", "data": [card(name) for name in models]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def retrieve_model(name: str) -> Response:
        if name not in models:
            raise requests.UnknownModelError(f"model={brief(name)} is not served here", "model")
        return json_response(200, card(name))

    @app.get("/health")
    async def health() -> Response:
        return json_response(200, {"status": "ok"}) if llm.healthy else json_response(503, {"status": "failed"})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(CogmillError)
    async def refused(_: Request, error: CogmillError) -> Response:
        return json_response(*describe(error))

    @app.exception_handler(HTTPException)
    async def failed(_: Request, error: HTTPException) -> Response:
        code = "invalid_api_key" if error.status_code == 401 else None
        return json_response(error.status_code, error_body(error.status_code, error.detail, code=code))

    return app


def run(llm: LLM, host: str, port: int, api_key: str | None, max_waiting: int) -> None:
    serve(create_app(llm, api_key=api_key, max_waiting=max_waiting), llm, host, port)


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body is larger than the limit of {limits.BODY_BYTES:,} bytes")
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
