"""The server of `--api openai`, and of each of Ray's replicas: its routes, and what they share."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from cogmill import limits
from cogmill.errors import CogmillError, InputError, ModelError, brief
from cogmill.llm import LLM
from cogmill.request_log import RequestRecord
from cogmill.serving.dialects import translate
from cogmill.serving.dialects.anthropic import reply as anthropic
from cogmill.serving.dialects.anthropic.request import parse_count
from cogmill.serving.dialects.fields import lora_of
from cogmill.serving.dialects.openai import wire
from cogmill.serving.dialects.responses.store import ResponseStore
from cogmill.serving.dialects.vllm import lora_updates, tokens
from cogmill.serving.http import bodies
from cogmill.serving.http.admission import Admission
from cogmill.serving.http.application import application, json_response
from cogmill.serving.http.dialect import Dialect
from cogmill.serving.http.errors import ForbiddenError, NotFoundError, UnavailableError, UnknownModelError, status_of
from cogmill.serving.http.exchange import Exchange
from cogmill.serving.http.json_text import json_pieces
from cogmill.serving.http.keys import check_key
from cogmill.serving.http.replicas import Replicas
from cogmill.serving.http.server import serve
from cogmill.serving.http.uploads import Uploads
from cogmill.serving.options import DEFAULTS, ServerOptions

log = logging.getLogger(__name__)

T = TypeVar("T")

_TOKENIZING = ThreadPoolExecutor(2, "cogmill-tokens")  # apart from the loop's own threads, which new requests need


class Endpoints:
    def __init__(self, replicas: Replicas, api_key: str | None, max_waiting: int, options: ServerOptions) -> None:
        self._replicas, self._llm, self._api_key, self._options = replicas, replicas.llm, api_key, options
        self._name, self._started = options.served_model_name or self._llm.name, int(time.time())
        if options.served_model_name is None and self._name in self._llm.loras:
            message = f"the adapter {self._name!r} has the model's name, so clients could not choose it"
            raise InputError(message, "loras")
        if reason := self._llm.lora_errors.get(self._name):
            raise ModelError(f"the adapter to be served could not be loaded: {reason}")
        self._admission = Admission(self._llm.max_batch + max_waiting)
        self._updater, self._uploads = lora_updates.Updater(replicas, self._name), Uploads()
        self._responses = ResponseStore()  # it stays empty under Ray
        openai = translate.openai_dialects(options.reasoning, self._responses if replicas.is_alone else None)
        self.dialects: dict[str, Dialect[Any]] = {**openai, "/v1/messages": translate.ANTHROPIC}

    def routes(self) -> list[Route]:
        posts: dict[str, Callable[..., Any]] = {
            **{path: partial(self._generate, dialect) for path, dialect in self.dialects.items()},
            "/v1/messages/count_tokens": partial(self._convert, parse_count, anthropic.count_tokens),
            "/tokenize": partial(self._convert, tokens.parse_tokenize, tokens.tokenize),
            "/detokenize": partial(self._convert, tokens.parse_detokenize, tokens.detokenize),
            "/v1/load_lora_adapter": partial(self._update, lora_updates.parse_load),
            "/v1/unload_lora_adapter": partial(self._update, lora_updates.parse_unload),
        }
        return [
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
            Route("/v1/responses/{id}", self._stored_response, methods=["GET", "DELETE"]),
            Route("/tokenizer_info", self._tokenizer_info),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._retrieve_model),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]

    def error_reply(self, request: Request, error: CogmillError) -> Response:
        return json_response(status_of(error), self._dialect_of(request).error_body(error))

    async def _generate(self, dialect: Dialect[Any], request: Request) -> Response:
        llm, metrics, record = self._llm, self._replicas.metrics, RequestRecord(request.state.id)
        try:
            await self._admit(request)
            read = partial(bodies.bounded, dialect.parse, self._nameable, llm.context_length, self._admission.limit)
            parsed = dialect.recall(await self._uploads.parsed(request, read))
            record.lora, record.n = parsed.params.lora, parsed.n
            if not llm.healthy:
                raise UnavailableError("the engine has failed, and this server must be restarted")
        except BaseException as error:
            record.error = error if isinstance(error, Exception) else None  # or it was cancelled
            metrics.ended(record)
            raise
        return Exchange(llm, parsed, dialect.reply(parsed), record, metrics, self._admission.hold(parsed.answers))

    async def _convert(
        self, parse: Callable[[Sequence[str], Any], T], answer: Callable[[LLM, T], object], request: Request
    ) -> Response:
        """The routes that need only the tokenizer."""
        await self._admit(request)
        parsed = await self._uploads.parsed(request, partial(parse, self._nameable))
        with self._admission.hold(1):
            loop = asyncio.get_running_loop()
            text = await loop.run_in_executor(_TOKENIZING, lambda: "".join(json_pieces(answer(self._llm, parsed))))
        return Response(text, media_type="application/json")

    async def _update(self, parse: Callable[[Any], lora_updates.Update], request: Request) -> Response:
        await self._admit(request)
        if not self._options.allow_lora_updates:
            raise NotFoundError("adapters are fixed: the server was started without --allow-lora-updates")
        if "origin" in request.headers and not self._api_key:  # even a page that may generate
            raise ForbiddenError("a web page may change adapters only if the server has an API key")
        update = await self._uploads.parsed(request, parse)
        return PlainTextResponse(await self._updater.apply(update))

    async def _stored_response(self, request: Request) -> Response:
        await self._admit(request)
        identity = request.path_params["id"]
        if request.method == "DELETE":
            self._responses.delete(identity)
            return json_response(200, {"id": identity, "object": "response.deleted", "deleted": True})
        if request.query_params.get("stream") == "true":
            raise InputError("stream=true is not supported for a stored response", "stream")
        return Response(self._responses.response(identity).body, media_type="application/json")

    async def _tokenizer_info(self, request: Request) -> Response:
        await self._admit(request)
        return json_response(200, tokens.tokenizer_info(self._llm, lora_of(request.query_params, self._nameable)))

    async def _list_models(self, request: Request) -> Response:
        await self._admit(request)
        cards = [self._card(request, name) for name in dict.fromkeys(self._models)]
        return json_response(200, {"object": "list", "data": cards, "has_more": False})

    async def _retrieve_model(self, request: Request) -> Response:
        await self._admit(request)
        if (name := request.path_params["name"]) not in self._models:
            raise UnknownModelError(f"model={brief(name)} is not served here", "model")
        return json_response(200, self._card(request, name))

    async def _health(self, _: Request) -> Response:
        return json_response(200, {"status": "ok"}) if self._llm.healthy else json_response(503, {"status": "failed"})

    async def _metrics(self, _: Request) -> Response:
        return Response(await self._replicas.metrics_text(), media_type=CONTENT_TYPE_LATEST)

    async def _admit(self, request: Request) -> None:
        check_key(self._dialect_of(request).key(request.headers), self._api_key)
        await self._replicas.catch_up()

    def _dialect_of(self, request: Request) -> Dialect[Any]:
        """Both protocols have /v1/models, so there the client's header decides."""
        if request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers:
            return translate.ANTHROPIC
        return self.dialects["/v1/completions"]

    @property
    def _models(self) -> list[str]:
        return [self._name, *self._llm.loras]

    @property
    def _nameable(self) -> list[str]:
        """The models, and the adapters that failed to load, which answer with their errors."""
        return [*self._models, *self._llm.lora_errors]

    def _card(self, request: Request, name: str) -> Mapping[str, Any]:
        if self._dialect_of(request) is translate.ANTHROPIC:
            return anthropic.model_card(name, self._started, self._llm.context_length)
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
    replicas: Replicas | None = None,
) -> Starlette:
    replicas = replicas or Replicas(llm)
    endpoints = Endpoints(replicas, api_key, max_waiting, options)
    if options.allow_lora_updates and not api_key:
        log.warning("With no API key, anyone who reaches this server can load adapters from its files or any URL")
    return application(
        endpoints.routes(),
        endpoints.error_reply,
        options,
        hint=f"the routes that generate are {', '.join(endpoints.dialects)}",  # most often, a base URL lacks /v1
        has_key=bool(api_key),
        behind_proxy=replicas.behind_proxy,
    )


def run(
    llm: LLM, host: str, port: int, api_key: str | None, max_waiting: int, options: ServerOptions = DEFAULTS
) -> None:
    app = create_app(llm, api_key=api_key, max_waiting=max_waiting, options=options.listening_on(host))
    serve(app, llm, host, port)
