"""Predictions, their streams and errors in Replicate's shapes."""

import json
import re
from collections.abc import AsyncIterator
from datetime import datetime
from http import HTTPStatus
from typing import Any

from cogmill.errors import CogmillError
from cogmill.serving.dialects.replicate.predictions import Prediction
from cogmill.serving.http.errors import status_of

_PING_SECONDS = 10  # the Python client gives up after 30 s of silence
# The clients end a line at each of these, and would lose the text after it.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def prediction_text(prediction: Prediction, base_url: str, *, as_starting: bool = False) -> str:
    """The prediction as JSON. `as_starting` shows it as it was before it ran."""
    url = f"{base_url}v1/predictions/{prediction.id}"
    fields = {
        "id": prediction.id,
        "model": prediction.model,
        "version": prediction.version,
        "status": prediction.status,
        "output": prediction.output if prediction.output or prediction.status == "succeeded" else None,
        "logs": prediction.logs,
        "error": prediction.error,
        "metrics": prediction.metrics,
        "created_at": timestamp(prediction.created_at),
        "started_at": timestamp(prediction.started_at),
        "completed_at": timestamp(prediction.completed_at),
        "data_removed": False,
        "urls": {"get": url, "cancel": f"{url}/cancel", "stream": f"{url}/stream", "web": url},
    }
    if as_starting:
        fields |= {"status": "starting", "output": None, "logs": "", "metrics": {}, "started_at": None}
    return f'{json.dumps(fields).removesuffix("}")}, "input": {prediction.input}}}'


async def events(prediction: Prediction, start: int) -> AsyncIterator[str]:
    """The server-sent events of a prediction, from the chunk of that index to the end."""
    sent = start
    while True:
        while sent < len(prediction.output):
            text = prediction.output[sent]
            if sent and prediction.output[sent - 1].endswith("\r"):  # which was sent as the line break
                text = text.removeprefix("\n")
            if text:
                yield _event("output", sent, text)
            sent += 1
        if prediction.done:
            break
        await prediction.changed(_PING_SECONDS)
        if sent >= len(prediction.output) and not prediction.done:
            yield ": ping\n\n"
    if prediction.status == "failed":
        yield _event("error", "error", json.dumps({"detail": prediction.error}))
    reasons = {"failed": {"reason": "error"}, "canceled": {"reason": "canceled"}}
    yield _event("done", "end", json.dumps(reasons.get(prediction.status, {})))


def error_body(error: CogmillError) -> dict[str, Any]:
    status = HTTPStatus(status_of(error))
    if status == HTTPStatus.BAD_REQUEST:
        return {"title": "Input validation failed", "detail": str(error), "status": 422}
    return {"title": status.phrase, "detail": str(error), "status": status.value}


def timestamp(moment: datetime | None) -> str | None:
    return None if moment is None else moment.isoformat().replace("+00:00", "Z")


def _event(name: str, identity: int | str, data: str) -> str:
    lines = "".join(f"data: {line}\n" for line in _LINE_BREAK.split(data))
    return f"event: {name}\nid: {identity}\n{lines}\n"
