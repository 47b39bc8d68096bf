"""Answers, errors and models in Anthropic's shapes."""

import json
import uuid
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from cogmill.errors import CogmillError
from cogmill.result import Completion
from cogmill.serving.dialects.anthropic.request import MessageRequest
from cogmill.serving.dialects.blocks import Block, BlockReply
from cogmill.serving.http.dialect import Event
from cogmill.serving.http.errors import status_of
from cogmill.serving.http.json_text import json_pieces

if TYPE_CHECKING:
    from cogmill.llm import LLM

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_DELTAS = {  # the type of each block's delta, and the field that has its text
    "reasoning": ("thinking_delta", "thinking"),
    "message": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    """The reply of /v1/messages."""

    def __init__(self, request: MessageRequest) -> None:
        super().__init__(shows_thoughts=request.shows_thoughts)
        self._request, self._id = request, f"msg_{uuid.uuid4().hex}"

    def whole(self, completions: Sequence[Completion]) -> Iterator[str]:
        (done,) = completions
        self._take_whole(done)
        usage = _usage(done.prompt_tokens, done.cached_tokens, done.completion_tokens)
        return json_pieces(self._message(usage) | self._stop(done))

    def opening(self, prompt_tokens: int, cached_tokens: int) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._message(_usage(prompt_tokens, cached_tokens, 0))}

    def closing(self, completions: Sequence[Completion]) -> Iterator[Event]:
        (done,) = completions
        usage = _usage(done.prompt_tokens, done.cached_tokens, done.completion_tokens)
        yield {"type": "message_delta", "delta": self._stop(done), "usage": usage}
        yield {"type": "message_stop"}

    def failed(self, error: CogmillError) -> Iterator[Event]:
        yield error_body(error)

    def _opened(self, block: Block) -> Iterator[Event]:
        yield self._event("start", content_block=_content(block))

    def _added(self, block: Block, text: str) -> Iterator[Event]:
        kind, field = _DELTAS[block.kind]
        yield self._event("delta", delta={"type": kind, field: text})

    def _closed(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": block.id})
        yield self._event("stop")

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}

    def _message(self, usage: dict[str, int]) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._request.model,
            "content": [_content(block) for block in self._blocks],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _stop(self, done: Completion) -> dict[str, str | None]:
        if done.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if done.finish_reason == "stop":
            reason = "end_turn" if done.stop_string is None else "stop_sequence"
            return {"stop_reason": reason, "stop_sequence": done.stop_string}
        reached = done.completion_tokens == self._request.params.max_new_tokens
        return {"stop_reason": "max_tokens" if reached else "model_context_window_exceeded", "stop_sequence": None}


def count_tokens(llm: "LLM", request: MessageRequest) -> dict[str, int]:
    return {"input_tokens": len(llm.tokenize(request.prompts[0], request.params.lora, request.params))}


def error_body(error: CogmillError) -> dict[str, Any]:
    kind = _ERRORS.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def model_card(name: str, created: int, context: int) -> dict[str, Any]:
    return {
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
    }


def _content(block: Block) -> dict[str, Any]:
    """Some clients send thoughts back only if they have a signature. Ours is a label, and is never checked."""
    if block.kind == "message":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.texts else ""}
    try:
        arguments = json.loads(block.text)
    except (ValueError, RecursionError):  # the call has only begun, or it was cut
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> dict[str, int]:
    """Anthropic's `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }
