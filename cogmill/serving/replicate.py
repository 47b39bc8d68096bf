"""The server of `--api replicate`. It has one model, which answers to every name, version and deployment."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from cogmill import limits
from cogmill.errors import CogmillError
from cogmill.inputs import schema
from cogmill.inputs.predictions import Predictions
from cogmill.llm import LLM
from cogmill.request_log import RequestRecord
from cogmill.serving.access import Access
from cogmill.serving.dialects.replicate.predictions import Prediction, PredictionQueue
from cogmill.serving.dialects.replicate.reply import error_body, events, prediction_text, timestamp
from cogmill.serving.dialects.replicate.request import cancel_after, parse_prediction, wait_seconds
from cogmill.serving.http.application import application, json_response
from cogmill.serving.http.errors import UnavailableError
from cogmill.serving.http.keys import bearer_token, check_key
from cogmill.serving.http.server import serve
from cogmill.serving.http.uploads import Uploads
from cogmill.serving.predict import Predictor

_EARLY_SECONDS = 0.3  # the Python client stops reading half a second after the wait that it asked for
_CANCEL_SECONDS = 5  # for which a cancel waits, so that its reply shows the prediction as ended


class Endpoints:
    def __init__(self, llm: LLM, api_key: str | None, max_waiting: int) -> None:
        self._llm, self._api_key, self._uploads = llm, api_key, Uploads()
        self._queue = PredictionQueue(Predictions(llm), max_waiting)
        self._parse = partial(parse_prediction, schema.input_properties(Predictor.predict))
        self._model = f"local/{llm.name.rpartition('/')[2]}"
        openapi = schema.openapi(Predictor.predict)
        self._version: dict[str, Any] = {
            "id": hashlib.sha256(json.dumps([llm.name, openapi]).encode()).hexdigest(),
            "created_at": timestamp(datetime.now(UTC)),
            "cog_version": metadata.version("cog"),
            "openapi_schema": openapi,
        }

    def routes(self) -> list[Route]:
        """Clients differ in whether their base URL has /v1, so each route is there with it and without."""
        table: list[tuple[str, str, Callable[[Request], Awaitable[Response]]]] = [
            ("POST", "/predictions", self._create),
            ("POST", "/models/{owner}/{name}/predictions", self._create),
            ("POST", "/deployments/{owner}/{name}/predictions", self._create),
            ("GET", "/predictions/{id}", self._get),
            ("POST", "/predictions/{id}/cancel", self._cancel),
            ("GET", "/predictions/{id}/stream", self._stream),
            ("GET", "/models/{owner}/{name}", self._get_model),
            ("GET", "/models/{owner}/{name}/versions", self._list_versions),
            ("GET", "/models/{owner}/{name}/versions/{id}", self._get_version),
            ("GET", "/deployments/{owner}/{name}", self._get_deployment),
            ("GET", "/health-check", self._health),
        ]
        return [
            Route(prefix + path, endpoint, methods=[method])
            for method, path, endpoint in table
            for prefix in ("/v1", "")
        ]

    async def _create(self, request: Request) -> Response:
        record, names = RequestRecord(request.state.id), request.path_params
        try:
            self._check_key(request)
            parsed = await self._uploads.parsed(request, self._parse)
            if not self._llm.healthy:
                raise UnavailableError("the engine has failed, and this server must be restarted")
            model = f"{names['owner']}/{names['name']}" if names else self._model
            prediction = Prediction(model, parsed.version or self._version["id"], parsed.given)
            self._queue.start(prediction, parsed.inputs, record, cancel_after(request.headers))
        except CogmillError as error:
            record.error = error
            record.log()
            raise
        if seconds := wait_seconds(request.headers):
            await prediction.ended(seconds - _EARLY_SECONDS)
        # After a wait, clients take any status but `starting` as final, and would return a part of the output.
        return _shown(prediction, request, 201, as_starting=not prediction.done)

    async def _get(self, request: Request) -> Response:
        self._check_key(request)
        return _shown(self._queue.get(request.path_params["id"]), request)

    async def _cancel(self, request: Request) -> Response:
        self._check_key(request)
        prediction = self._queue.get(request.path_params["id"])
        self._queue.cancel(prediction)
        await prediction.ended(_CANCEL_SECONDS)
        return _shown(prediction, request)

    async def _stream(self, request: Request) -> Response:
        """It needs no key, since the JavaScript client sends none. The id cannot be guessed."""
        prediction, last = self._queue.get(request.path_params["id"]), request.headers.get("Last-Event-ID", "")
        start = int(last) + 1 if last.isdecimal() and len(last) < 10 else 0
        start = min(start, len(prediction.output))
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(events(prediction, start), headers=headers, media_type="text/event-stream")

    async def _get_model(self, request: Request) -> Response:
        self._check_key(request)
        model = {"url": str(request.url), "visibility": "private", "run_count": 0, "latest_version": self._version}
        return json_response(200, request.path_params | model)

    async def _list_versions(self, request: Request) -> Response:
        self._check_key(request)
        return json_response(200, {"results": [self._version], "next": None, "previous": None})

    async def _get_version(self, request: Request) -> Response:
        self._check_key(request)
        return json_response(200, self._version | {"id": request.path_params["id"]})

    async def _get_deployment(self, request: Request) -> Response:
        self._check_key(request)
        release = {
            "number": 1,
            "model": self._model,
            "version": self._version["id"],
            "created_at": self._version["created_at"],
            "configuration": {"hardware": self._llm.device.type, "min_instances": 1, "max_instances": 1},
        }
        return json_response(200, request.path_params | {"current_release": release})

    async def _health(self, _: Request) -> Response:
        """Cog's route, with Cog's words."""
        if self._llm.healthy:
            return json_response(200, {"status": "READY"})
        return json_response(503, {"status": "DEFUNCT"})

    def _check_key(self, request: Request) -> None:
        check_key(bearer_token(request.headers), self._api_key)


def create_app(
    llm: LLM, *, api_key: str | None = None, max_waiting: int = limits.QUEUE_DEFAULT, access: Access | None = None
) -> Starlette:
    routes = Endpoints(llm, api_key, max_waiting).routes()
    hint = "this server has predictions, and models, versions and deployments to create them by"
    return application(routes, _error_reply, access or Access(), hint=hint, has_key=bool(api_key), behind_proxy=False)


def run(llm: LLM, host: str, port: int, api_key: str | None, max_waiting: int, access: Access) -> None:
    serve(create_app(llm, api_key=api_key, max_waiting=max_waiting, access=access.listening_on(host)), llm, host, port)


def _shown(prediction: Prediction, request: Request, status: int = 200, *, as_starting: bool = False) -> Response:
    text = prediction_text(prediction, str(request.base_url), as_starting=as_starting)
    return Response(text, status, media_type="application/json")


def _error_reply(_: Request, error: CogmillError) -> Response:
    body = error_body(error)
    return json_response(body["status"], body)
