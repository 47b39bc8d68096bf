"""The routes."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse

from cogmill import limits
from cogmill.errors import BusyError, CogmillError, InputError, brief
from cogmill.llm import LLM
from cogmill.request_log import RequestRecord
from cogmill.serving.dialects import translate
from cogmill.serving.dialects.openai import wire
from cogmill.serving.dialects.vllm import lora_updates, tokens
from cogmill.serving.http import bodies
from cogmill.serving.http.exchange import Exchange
from cogmill.serving.http.failures import ForbiddenError, UnavailableError, UnknownModelError, describe, error_body
from cogmill.serving.http.fleet import Fleet
from cogmill.serving.http.guards import Guard, RequestIds, Uploads, check_key, json_response
from cogmill.serving.http.json_text import json_pieces
from cogmill.serving.http.server import serve
from cogmill.serving.options import DEFAULTS, ServerOptions

log = logging.getLogger(__name__)

_TOKENIZING = ThreadPoolExecutor(2, "cogmill-tokens")  # apart from the loop's own threads, which new requests need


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


class Routes:
    def __init__(self, fleet: Fleet, api_key: str | None, max_waiting: int, options: ServerOptions) -> None:
        self._fleet, self._llm, self._api_key, self._options = fleet, fleet.llm, api_key, options
        self._name, self._started = options.served_model_name or fleet.llm.name, int(time.time())
        if self._name in fleet.llm.loras:
            message = f"the adapter {self._name!r} has the model's name, so clients could not choose it"
            raise InputError(message, "loras")
        self._most_answers = fleet.llm.max_batch + max_waiting
        self._admission, self._updater = Admission(self._most_answers), lora_updates.Updater(fleet, self._name)
        self._uploads = Uploads()

    async def generate(self, route: str, request: Request) -> Response:
        llm, metrics, record = self._llm, self._fleet.metrics, RequestRecord(request.state.id)
        try:
            await self._admit(request)
            bounds = {"context": llm.context_length, "most_answers": self._most_answers}
            read = partial(bodies.bounded_request, route, models=self._nameable, **bounds)
            parsed = await self._uploads.parsed(request, read)
            record.lora, record.n = parsed.params.lora, parsed.n
            if not llm.healthy:
                raise UnavailableError("the engine has failed, and this server must be restarted")
        except BaseException as error:
            record.error = error if isinstance(error, Exception) else None  # or it was cancelled
            metrics.ended(record)
            raise
        reply = translate.reply_to(parsed, self._options.reasoning)
        return Exchange(llm, parsed, reply, record, metrics, self._admission.hold(parsed.choices))

    async def convert(
        self,
        read: Callable[..., tokens.TokenRequest],
        answer: Callable[[LLM, tokens.TokenRequest], dict[str, Any]],
        request: Request,
    ) -> Response:
        await self._admit(request)
        parsed = await self._uploads.parsed(request, partial(read, models=self._nameable))
        with self._admission.hold(1):
            loop = asyncio.get_running_loop()
            text = await loop.run_in_executor(_TOKENIZING, lambda: "".join(json_pieces(answer(self._llm, parsed))))
        return Response(text, media_type="application/json")

    async def update(self, read: Callable[[Any], lora_updates.Update], request: Request) -> Response:
        await self._admit(request)
        if not self._options.allow_lora_updates:
            raise HTTPException(404, "adapters are fixed: the server was started without --allow-lora-updates")
        if "origin" in request.headers and not self._api_key:  # even a page that may generate
            raise ForbiddenError("a web page may change adapters only if the server has an API key")
        update = await self._uploads.parsed(request, read)
        return PlainTextResponse(await self._updater.apply(update))

    async def list_models(self, request: Request) -> Response:
        await self._admit(request)
        return json_response(200, {"object": "list", "data": [self._card(name) for name in self._models]})

    async def retrieve_model(self, request: Request) -> Response:
        await self._admit(request)
        if (name := request.path_params["name"]) not in self._models:
            raise UnknownModelError(f"model={brief(name)} is not served here", "model")
        return json_response(200, self._card(name))

    async def health(self, _: Request) -> Response:
        return json_response(200, {"status": "ok"}) if self._llm.healthy else json_response(503, {"status": "failed"})

    async def metrics(self, _: Request) -> Response:
        return Response(await self._fleet.metrics_text(), media_type=CONTENT_TYPE_LATEST)

    async def _admit(self, request: Request) -> None:
        check_key(request, self._api_key)
        await self._fleet.catch_up()

    @property
    def _models(self) -> list[str]:
        return [self._name, *self._llm.loras]

    @property
    def _nameable(self) -> list[str]:
        """An adapter that failed to load answers with its error."""
        return [*self._models, *self._llm.lora_errors]

    def _card(self, name: str) -> wire.Model:
        return wire.Model(
            id=name,
            object="model",
            created=self._started,
            owned_by="cogmill",
            parent=None if name == self._name else self._name,
            max_model_len=self._llm.context_length,
        )


def create_app(
    llm: LLM,
    *,
    api_key: str | None = None,
    max_waiting: int = limits.QUEUE_DEFAULT,
    options: ServerOptions = DEFAULTS,
    fleet: Fleet | None = None,
) -> FastAPI:
    fleet = fleet or Fleet(llm)
    app, routes = FastAPI(title="cogmill", openapi_url=None), Routes(fleet, api_key, max_waiting, options)
    if options.allow_lora_updates and not api_key:
        log.warning("With no API key, anyone who reaches this server can load adapters from its files or any URL")

    for path in translate.ROUTES:
        app.add_route(path, partial(routes.generate, path), ["POST"])
    app.add_route("/tokenize", partial(routes.convert, tokens.parse_tokenize, tokens.tokenize), ["POST"])
    app.add_route("/detokenize", partial(routes.convert, tokens.parse_detokenize, tokens.detokenize), ["POST"])
    app.add_route("/v1/load_lora_adapter", partial(routes.update, lora_updates.parse_load), ["POST"])
    app.add_route("/v1/unload_lora_adapter", partial(routes.update, lora_updates.parse_unload), ["POST"])
    app.add_route("/v1/models", routes.list_models)
    app.add_route("/v1/models/{name:path}", routes.retrieve_model)
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.metrics)

    @app.exception_handler(CogmillError)
    async def refused(_: Request, error: CogmillError) -> Response:
        return json_response(*describe(error))

    @app.exception_handler(HTTPException)
    async def failed(request: Request, error: HTTPException) -> Response:
        message = error.detail
        if "endpoint" not in request.scope:  # no route has that path, most often since a base URL lacks /v1
            message += f": {brief(request.scope['path'])}; the routes that generate are {', '.join(translate.ROUTES)}"
        return json_response(error.status_code, error_body(error.status_code, message))

    if options.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(Guard, access=options, has_key=bool(api_key))
    app.add_middleware(RequestIds, on_reply=not fleet.behind_proxy)
    return app


def run(
    llm: LLM, host: str, port: int, api_key: str | None, max_waiting: int, options: ServerOptions = DEFAULTS
) -> None:
    app = create_app(llm, api_key=api_key, max_waiting=max_waiting, options=options.listening_on(host))
    serve(app, llm, host, port)
