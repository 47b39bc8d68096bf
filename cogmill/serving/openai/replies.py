"""Answers and errors in OpenAI's shapes."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from cogmill.errors import BusyError, ContextLengthError, InputError
from cogmill.result import Completion, FinishReason, TokenLogprob, openai_choice, openai_usage
from cogmill.serving.openai.requests import CompletionRequest, UnknownModelError


class Reply:
    """The objects of one request, which share an id."""

    def __init__(self, request: CompletionRequest) -> None:
        self._request = request
        kind = (
            "text_completion" if not request.chat else "chat.completion.chunk" if request.stream else "chat.completion"
        )
        identity = f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._envelope = {"id": identity, "object": kind, "created": int(time.time()), "model": request.model}
        self._opened: set[int] = set()

    def whole(self, completions: Sequence[Completion]) -> dict[str, Any]:
        choices = [self._choice(n, done.text, done.logprobs, done.finish_reason) for n, done in enumerate(completions)]
        return self.usage(completions) | {"choices": choices}

    def chunk(
        self, index: int, text: str, logprobs: Sequence[TokenLogprob] | None, finish: FinishReason | None
    ) -> dict[str, Any]:
        usage = {"usage": None} if self._request.usage_chunk else {}
        return {**self._envelope, "choices": [self._choice(index, text, logprobs, finish)], **usage}

    def usage(self, completions: Sequence[Completion]) -> dict[str, Any]:
        prompts = sum(done.prompt_tokens for done in completions[:: self._request.n])
        counts = openai_usage(prompts, sum(done.completion_tokens for done in completions))
        return {**self._envelope, "choices": [], "usage": counts}

    def _choice(
        self, index: int, text: str, logprobs: Sequence[TokenLogprob] | None, finish: FinishReason | None
    ) -> dict[str, Any]:
        if not self._request.chat:
            return openai_choice(index, text, logprobs, finish)
        message = {"content": text} if index in self._opened else {"role": "assistant", "content": text}
        self._opened.add(index)
        entries = [_entry(token) | {"top_logprobs": [_entry(other) for other in token.top]} for token in logprobs or ()]
        return {
            "index": index,
            "delta" if self._request.stream else "message": message,
            "logprobs": None if logprobs is None else {"content": entries, "refusal": None},
            "finish_reason": finish,
        }


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and body for one of cogmill's errors."""
    codes = {
        UnknownModelError: (404, "model_not_found"),
        ContextLengthError: (400, "context_length_exceeded"),
        BusyError: (429, "rate_limit_exceeded"),
    }
    status, code = codes.get(type(error), (400 if isinstance(error, InputError) else 500, None))
    return status, error_body(status, str(error), getattr(error, "param", None), code)


def _entry(token: TokenLogprob) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.piece)}
