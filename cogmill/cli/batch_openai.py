"""`cogmill batch` on a file in the shape of OpenAI's Batch API: each line is a request, with the server's reply."""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cogmill.batch.columns import PROMPTS, plain
from cogmill.batch.keys import digest_of
from cogmill.batch.output import Write
from cogmill.batch.rows import RowFile
from cogmill.batch.run import run_batch
from cogmill.batch.work import Row
from cogmill.errors import CogmillError, InputError, brief, kind_of
from cogmill.llm import LLM
from cogmill.params import NO_LIMIT
from cogmill.progress import progress
from cogmill.result import Completion
from cogmill.serving.dialects import translate
from cogmill.serving.dialects.openai.errors import error_body
from cogmill.serving.http.dialect import ApiRequest
from cogmill.serving.http.errors import UnknownModelError, status_of
from cogmill.serving.options import ServerOptions
from cogmill.settings import unknown_name

log = logging.getLogger(__name__)

_KEYS = ["custom_id", "method", "url", "body"]


@dataclass
class _Line:
    number: int
    custom_id: Any
    request: ApiRequest | InputError
    route: str = ""
    outcomes: list[Completion | CogmillError] = field(default_factory=list)


def holds_requests(source: RowFile) -> bool:
    """By the first object. A data set may have a `url` and a `body`, but then the body is text."""
    if source.kind != "jsonl" or source.template:
        return False
    first = next((value for _, value in source.values() if isinstance(value, dict)), {})
    is_request = isinstance(first.get("body"), dict) and ("custom_id" in first or "url" in first)
    return is_request and set(PROMPTS).isdisjoint(map(plain, first))


def answer(llm: LLM, source: RowFile, total: int, write: Write, server: ServerOptions, **settings: Any) -> int:
    """Returns how many requests failed."""
    failed, pending = 0, deque[_Line]()

    def rows() -> Iterator[Row]:
        for line in _lines(llm, source, server):
            pending.append(line)
            place, request = f"line {line.number}", line.request
            if isinstance(request, InputError):
                yield Row(place, error=request)
            else:
                yield from (
                    Row(place, one, request.params, n=request.n, seed_from_prompt=True) for one in request.prompts
                )

    with progress("Requests", total) as advance:
        for result in run_batch(llm, rows(), None, **settings):
            assert result.outcome is not None
            (line := pending[0]).outcomes.append(result.outcome)
            if not isinstance(line.request, InputError) and len(line.outcomes) < line.request.answers:
                continue
            status, body = _response(pending.popleft(), server)
            if status != 200:
                failed += 1
                log.error("%s, line %d: %s", source.path, line.number, body["error"]["message"])
            write(_record(line, status, body))
            advance(1)
    return failed


def _lines(llm: LLM, source: RowFile, server: ServerOptions) -> Iterator[_Line]:
    first_use: dict[str, int] = {}
    for number, value in source.values():
        custom_id = value.get("custom_id") if isinstance(value, dict) else None
        try:
            if isinstance(custom_id, str) and (first := first_use.setdefault(custom_id, number)) != number:
                raise InputError(f"custom_id={brief(custom_id)} is also that of line {first}", "custom_id")
            line = _Line(number, custom_id, _request(llm, value, server), value["url"])
        except InputError as error:
            line = _Line(number, custom_id, error)
        yield line


def _request(llm: LLM, value: Any, server: ServerOptions) -> ApiRequest:
    if isinstance(value, InputError):
        raise value
    if not isinstance(value, dict):
        raise InputError(f"it should be an object with a custom_id, a url and a body, not {kind_of(value)}")
    if unknown := [name for name in value if name not in _KEYS]:
        raise unknown_name(unknown[0], _KEYS)
    if not isinstance(custom_id := value.get("custom_id"), str):
        raise InputError(f"custom_id={brief(custom_id)}: should be text", "custom_id")
    if str(method := value.get("method", "POST")).upper() != "POST":
        raise InputError(f"method={brief(method)}: should be POST", "method")
    models = [server.served_model_name or llm.name, *llm.loras, *llm.lora_errors]
    try:
        # An answer's key holds its limit, which must therefore not be the context.
        request = translate.parse(value.get("url", ""), value.get("body"), models, NO_LIMIT)
    except UnknownModelError as error:
        raise UnknownModelError(f"{error}. --served-model-name renames the first", "model") from None
    if request.stream:
        raise InputError("stream=true has no meaning in a batch", "stream")
    return request


def _response(line: _Line, server: ServerOptions) -> tuple[int, Any]:
    """A request with several answers fails if any of them does."""
    done = [outcome for outcome in line.outcomes if isinstance(outcome, Completion)]
    if isinstance(line.request, InputError) or len(done) < len(line.outcomes):
        error = next(outcome for outcome in line.outcomes if not isinstance(outcome, Completion))
        return status_of(error), error_body(error)
    return 200, translate.whole_reply(line.route, line.request, done, server.reasoning)


def _record(line: _Line, status: int, body: Any) -> dict[str, Any]:
    """OpenAI reports a refusal in `response`, and vLLM in `error`. Programs look at either, so both tell of it."""
    key, fault = digest_of([line.number, line.custom_id]).hex()[:32], body.get("error")
    return {
        "id": f"batch_req_{key}",
        "custom_id": line.custom_id,
        "response": {"status_code": status, "request_id": key, "body": body},
        "error": fault and {"code": fault["code"] or fault["type"], "message": fault["message"]},
    }
