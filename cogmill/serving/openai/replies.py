"""Answers and errors in OpenAI's shapes, and their JSON."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence

from starlette.responses import Response

from cogmill.errors import BusyError, ContextLengthError, InputError
from cogmill.result import Completion, FinishReason, TokenLogprob, openai_choice, openai_usage
from cogmill.serving.openai import wire
from cogmill.serving.openai.requests import CompletionRequest, UnknownModelError

_ENTRIES = 128  # of a list that are encoded in one call: a few milliseconds' worth, with 20 alternatives each


class Reply:
    """The objects of one request, which share an id."""

    def __init__(self, request: CompletionRequest) -> None:
        self._request = request
        self._kind: wire.Kind = (
            "text_completion" if not request.chat else "chat.completion.chunk" if request.stream else "chat.completion"
        )
        self._id, self._created = f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid.uuid4().hex}", int(time.time())
        self._opened: set[int] = set()

    def whole(self, completions: Sequence[Completion]) -> Iterator[str]:
        """The JSON of a reply that is not streamed, in pieces. Only one choice exists as objects at a time."""
        before, _, after = json.dumps(self.usage(completions)).rpartition("[]")  # its empty `choices`
        yield before + "["
        for index, done in enumerate(completions):
            yield ", " if index else ""
            yield from json_pieces(self._choice(index, done.text, done.logprobs, done.finish_reason))
        yield "]" + after

    def chunk(
        self, index: int, text: str, logprobs: Sequence[TokenLogprob] | None, finish: FinishReason | None
    ) -> wire.Envelope:
        chunk = self._envelope([self._choice(index, text, logprobs, finish)])
        if self._request.usage_chunk:
            chunk["usage"] = None
        return chunk

    def usage(self, completions: Sequence[Completion]) -> wire.Envelope:
        prompts = sum(done.prompt_tokens for done in completions[:: self._request.n])
        envelope = self._envelope([])
        envelope["usage"] = openai_usage(prompts, sum(done.completion_tokens for done in completions))
        return envelope

    def _envelope(self, choices: list[wire.Choice]) -> wire.Envelope:
        model = self._request.model
        return {"id": self._id, "object": self._kind, "created": self._created, "model": model, "choices": choices}

    def _choice(
        self, index: int, text: str, logprobs: Sequence[TokenLogprob] | None, finish: FinishReason | None
    ) -> wire.Choice:
        if not self._request.chat:
            return openai_choice(index, text, logprobs, finish)
        scores: wire.ChatLogprobs | None = None
        if logprobs is not None:
            scores = {"content": [_chat_token(token) for token in logprobs], "refusal": None}
        if not self._request.stream:
            message: wire.Message = {"role": "assistant", "content": text}
            return {"index": index, "message": message, "logprobs": scores, "finish_reason": finish}
        delta: wire.Delta = {"content": text} if index in self._opened else {"role": "assistant", "content": text}
        self._opened.add(index)
        return {"index": index, "delta": delta, "logprobs": scores, "finish_reason": finish}


def json_pieces(value: object) -> Iterator[str]:
    """The text of `json.dumps(value)`, from many short calls. Each holds the GIL to its end, in any thread."""
    if isinstance(value, dict) and value:
        for n, (key, item) in enumerate(value.items()):
            yield f"{', ' if n else '{'}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list) and len(value) == 1:  # a chunk's `choices`
        yield "["
        yield from json_pieces(value[0])
        yield "]"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _ENTRIES):
            yield (", " if start else "[") + json.dumps(value[start : start + _ENTRIES])[1:-1]
        yield "]"
    else:
        yield json.dumps(value)


def json_response(status: int, body: wire.Model | wire.ModelList | wire.Health | wire.Failure) -> Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(body), status, headers, media_type="application/json")


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> wire.Failure:
    kind: wire.ErrorKind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe(error: Exception) -> tuple[int, wire.Failure]:
    """The status and body for one of cogmill's errors."""
    codes = {
        UnknownModelError: (404, "model_not_found"),
        ContextLengthError: (400, "context_length_exceeded"),
        BusyError: (429, "rate_limit_exceeded"),
    }
    status, code = codes.get(type(error), (400 if isinstance(error, InputError) else 500, None))
    return status, error_body(status, str(error), getattr(error, "param", None), code)


def _chat_token(token: TokenLogprob) -> wire.ChatToken:
    top: list[wire.Alternative] = [
        {"token": other.text, "logprob": other.logprob, "bytes": list(other.piece)} for other in token.top
    ]
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.piece), "top_logprobs": top}
