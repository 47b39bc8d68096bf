"""An answer as a response: a list of items, each opened, filled and closed by events of its own."""

import itertools
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from cogmill.errors import CogmillError
from cogmill.params import TOOL_MODES
from cogmill.result import Chunk, Completion, ToolCallDelta
from cogmill.serving.dialects.openai.errors import error_body
from cogmill.serving.dialects.responses.request import ResponseRequest
from cogmill.serving.http.dialect import Event
from cogmill.serving.http.json_text import json_pieces

Kind = Literal["reasoning", "message", "function_call"]
Status = Literal["in_progress", "completed", "incomplete", "failed"]

_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_CONTENTS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


@dataclass
class _Item:
    kind: Kind
    call: ToolCallDelta | None = None
    status: Status = "in_progress"
    texts: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.id = f"{_PREFIXES[self.kind]}_{uuid.uuid4().hex}"

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def part(self) -> dict[str, Any]:
        extras: dict[str, Any] = {"annotations": [], "logprobs": []} if self.kind == "message" else {}
        return {"type": _CONTENTS[self.kind], "text": self.text, **extras}

    def whole(self) -> dict[str, Any]:
        item = {"id": self.id, "type": self.kind, "status": self.status}
        if self.call is not None:
            return {**item, "call_id": self.call.id, "name": self.call.name, "arguments": self.text}
        extras: dict[str, Any] = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return {**item, **extras, "content": [self.part()] if self.texts or self.status != "in_progress" else []}


class ResponseReply:
    """The reply of /v1/responses. Only the last item is ever open."""

    def __init__(self, request: ResponseRequest) -> None:
        self._request, self._id, self._created = request, f"resp_{uuid.uuid4().hex}", int(time.time())
        self._items: list[_Item] = []
        self._numbers = itertools.count()

    def whole(self, completions: Sequence[Completion]) -> Iterator[str]:
        (done,) = completions
        calls = [ToolCallDelta(n, call.arguments, call.id, call.name) for n, call in enumerate(done.tool_calls)]
        chunk = Chunk(done.text, [], reasoning=done.reasoning or "", content=done.content, tool_calls=calls)
        deque(itertools.chain(self.more(0, chunk), self.ended(0, done)), maxlen=0)  # for the items that they build
        return json_pieces(self._response(_status(done), done))

    def opening(self) -> Iterator[Event]:
        response = self._response("in_progress")
        yield self._event("response.created", response=response)
        yield self._event("response.in_progress", response=response)

    def more(self, index: int, chunk: Chunk) -> Iterator[Event]:
        for call in chunk.tool_calls:
            if call.id is None:  # the rest of the open call, which came before any text of this chunk
                yield from self._add(call.arguments)
        texts: dict[Kind, str] = {"reasoning": chunk.reasoning, "message": chunk.content}
        for kind, text in texts.items():
            if text and (not self._items or self._items[-1].kind != kind):
                yield from self._open(_Item(kind))
            yield from self._add(text)
        for call in chunk.tool_calls:
            if call.id is not None:
                yield from self._open(_Item("function_call", call))
                yield from self._add(call.arguments)

    def ended(self, index: int, done: Completion) -> Iterator[Event]:
        if done.finish_reason == "stop" and all(item.kind == "reasoning" for item in self._items):
            yield from self._open(_Item("message"))  # an empty answer is still an answer
        yield from self._close(_status(done))

    def closing(self, completions: Sequence[Completion]) -> Iterator[Event]:
        (done,) = completions
        yield self._event(f"response.{_status(done)}", response=self._response(_status(done), done))

    def failed(self, error: CogmillError) -> Iterator[Event]:
        message = str(error)
        # The official client raises only for an event that has `error`.
        yield self._event("error", code="server_error", message=message, param=None, **error_body(error))
        response = self._response("failed") | {"error": {"code": "server_error", "message": message}}
        yield self._event("response.failed", response=response)

    def _open(self, item: _Item) -> Iterator[Event]:
        yield from self._close("completed")
        self._items.append(item)
        yield self._event("response.output_item.added", output_index=len(self._items) - 1, item=item.whole())
        if item.call is None:
            yield self._inner("content_part.added", part=item.part())

    def _add(self, text: str) -> Iterator[Event]:
        if text:
            self._items[-1].texts.append(text)
            yield self._inner(f"{_CONTENTS[self._items[-1].kind]}.delta", delta=text)

    def _close(self, status: Status) -> Iterator[Event]:
        if not self._items:
            return
        item = self._items[-1]
        item.status = status
        if item.call is None:
            yield self._inner(f"{_CONTENTS[item.kind]}.done", text=item.text)
            yield self._inner("content_part.done", part=item.part())
        else:
            yield self._inner(f"{_CONTENTS[item.kind]}.done", name=item.call.name, arguments=item.text)
        yield self._event("response.output_item.done", output_index=len(self._items) - 1, item=item.whole())

    def _inner(self, kind: str, **fields: object) -> Event:
        """An event inside the open item."""
        item = self._items[-1]
        if item.call is None:
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(f"response.{kind}", item_id=item.id, output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _response(self, status: Status, done: Completion | None = None) -> dict[str, Any]:
        params, choice = self._request.params, self._request.params.tool_choice
        tools = params.tools or ()
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._request.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [item.whole() for item in self._items],
            "usage": done and _usage(done),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [{"type": "function", "parameters": None, **tool["function"], "strict": True} for tool in tools],
            "tool_choice": choice if choice in TOOL_MODES else {"type": "function", "name": choice},
            "parallel_tool_calls": params.parallel_tool_calls,
            "store": False,
            **self._request.repeated,
        }


def _status(done: Completion) -> Status:
    return "incomplete" if done.finish_reason == "length" else "completed"


def _usage(done: Completion) -> dict[str, Any]:
    return {
        "input_tokens": done.prompt_tokens,
        "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},  # those that are billed
        "output_tokens": done.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        "total_tokens": done.prompt_tokens + done.completion_tokens,
    }
