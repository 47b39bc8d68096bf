"""An answer as a response, whose output is a list of items."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from cogmill.errors import CogmillError
from cogmill.params import TOOL_MODES
from cogmill.result import Completion
from cogmill.serving.dialects.blocks import Block, BlockReply
from cogmill.serving.dialects.items import Item
from cogmill.serving.dialects.openai.errors import error_body
from cogmill.serving.dialects.responses.request import ResponseRequest
from cogmill.serving.dialects.responses.store import ResponseStore
from cogmill.serving.http.dialect import Event
from cogmill.serving.http.json_text import json_pieces

_PREFIXES = {"reasoning": "rs", "message": "msg", "call": "fc"}
_CONTENTS = {"reasoning": "reasoning_text", "message": "output_text", "call": "function_call_arguments"}


class ResponseReply(BlockReply):
    """The reply of /v1/responses."""

    def __init__(self, request: ResponseRequest, store: ResponseStore | None = None) -> None:
        super().__init__()
        self._request, self._id, self._created = request, f"resp_{uuid.uuid4().hex}", int(time.time())
        self._store = store if request.store else None
        self._numbers = itertools.count()

    def whole(self, completions: Sequence[Completion]) -> Iterator[str]:
        (done,) = completions
        self._take_whole(done)
        return json_pieces(self._finished(done))

    def opening(self, prompt_tokens: int, cached_tokens: int) -> Iterator[Event]:
        response = self._response("in_progress")
        yield self._event("response.created", response=response)
        yield self._event("response.in_progress", response=response)

    def closing(self, completions: Sequence[Completion]) -> Iterator[Event]:
        (done,) = completions
        response = self._finished(done)
        yield self._event(f"response.{response['status']}", response=response)

    def failed(self, error: CogmillError) -> Iterator[Event]:
        message = str(error)
        # The official client raises only for an event that has `error`.
        yield self._event("error", code="server_error", message=message, param=None, **error_body(error))
        response = self._response("failed") | {"error": {"code": "server_error", "message": message}}
        yield self._event("response.failed", response=response)

    def _opened(self, block: Block) -> Iterator[Event]:
        yield self._event("response.output_item.added", output_index=len(self._blocks) - 1, item=self._item(block))
        if block.kind != "call":
            yield self._inner(block, "content_part.added", part=_part(block))

    def _added(self, block: Block, text: str) -> Iterator[Event]:
        yield self._inner(block, f"{_CONTENTS[block.kind]}.delta", delta=text)

    def _closed(self, block: Block) -> Iterator[Event]:
        item = self._item(block)
        if block.kind == "call":
            yield self._inner(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        else:
            yield self._inner(block, f"{_CONTENTS[block.kind]}.done", text=block.text)
            yield self._inner(block, "content_part.done", part=_part(block))
        yield self._event("response.output_item.done", output_index=len(self._blocks) - 1, item=item)

    def _inner(self, block: Block, kind: str, **fields: object) -> Event:
        """An event inside the open item."""
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(f"response.{kind}", item_id=_id_of(block), output_index=len(self._blocks) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block) -> dict[str, Any]:
        item: dict[str, Any] = {"id": _id_of(block), "type": block.kind, "status": block.status}
        if block.kind == "call":
            item |= {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}
            if block.name in self._request.namespaced:
                item["namespace"], item["name"] = self._request.namespaced[block.name]
            return item
        if block.kind == "message":
            item["role"] = "assistant"
        else:
            item["summary"] = []
        return item | {"content": [_part(block)] if block.texts or block.status != "in_progress" else []}

    def _finished(self, done: Completion) -> dict[str, Any]:
        """The last form of the response. It is stored before it is sent, since the next turn may follow at once."""
        response = self._response("completed") | {"usage": _usage(done)}
        if done.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if self._store is not None:
            output = {_id_of(one): Item(one.kind, one.text, call_id=one.call_id, name=one.name) for one in self._blocks}
            self._store.keep(self._id, "".join(json_pieces(response)), self._request.conversation, output)
        return response

    def _response(self, status: str) -> dict[str, Any]:
        params, choice = self._request.params, self._request.params.tool_choice
        unset = {"type": "function", "parameters": None, "strict": False}
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._request.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block) for block in self._blocks],
            "usage": None,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [unset | tool["function"] for tool in params.tools or ()],
            "tool_choice": choice if choice in TOOL_MODES else {"type": "function", "name": choice},
            "parallel_tool_calls": params.parallel_tool_calls,
            "instructions": self._request.instructions,
            "previous_response_id": self._request.previous_id,
            "store": self._store is not None,
            **self._request.repeated,
        }


def _id_of(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> dict[str, Any]:
    extras: dict[str, Any] = {"annotations": [], "logprobs": []} if block.kind == "message" else {}
    return {"type": _CONTENTS[block.kind], "text": block.text, **extras}


def _usage(done: Completion) -> dict[str, Any]:
    return {
        "input_tokens": done.prompt_tokens,
        "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},  # those that are billed
        "output_tokens": done.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        "total_tokens": done.prompt_tokens + done.completion_tokens,
    }
