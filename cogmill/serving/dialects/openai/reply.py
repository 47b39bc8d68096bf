"""Answers in the shapes of OpenAI's completion and chat routes."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import cast

from cogmill.errors import CogmillError
from cogmill.result import Chunk, Completion, FinishReason, TokenLogprob, ToolCallDelta, openai_choice, openai_usage
from cogmill.serving.dialects.openai import wire
from cogmill.serving.dialects.openai.errors import error_body
from cogmill.serving.dialects.openai.request import CompletionRequest
from cogmill.serving.http.dialect import Event
from cogmill.serving.http.json_text import json_pieces


class TextReply:
    """The reply of /v1/completions."""

    _prefix = "cmpl"

    def __init__(self, request: CompletionRequest, *, separate: bool = False) -> None:
        """`separate` keeps thoughts out of the text. Tools and constraints do too, since a program reads it then."""
        self._request, self._id, self._created = request, f"{self._prefix}-{uuid.uuid4().hex}", int(time.time())
        self._sent = [0] * request.answers  # tokens of each answer
        self._separate = separate or bool(request.params.tools or request.params.constraint)

    def whole(self, completions: Sequence[Completion]) -> Iterator[str]:
        """Only one choice exists as objects at a time."""
        before, _, after = json.dumps(self._usage(completions)).rpartition("[]")  # its empty `choices`
        yield before + "["
        for index, done in enumerate(completions):
            yield ", " if index else ""
            yield from json_pieces(self._choice(index, done))
        yield "]" + after

    def opening(self, prompt_tokens: int, cached_tokens: int) -> Iterator[Event]:
        yield from ()

    def more(self, index: int, chunk: Chunk) -> Iterator[Event]:
        self._sent[index] += len(chunk.token_ids)
        yield from self._chunks(index, chunk, None)

    def ended(self, index: int, done: Completion) -> Iterator[Event]:
        unsent = Chunk("", [], done.logprobs and done.logprobs[self._sent[index] :])
        yield from self._chunks(index, unsent, done.finish_reason)

    def closing(self, completions: Sequence[Completion]) -> Iterator[Event]:
        if self._request.usage_chunk:
            yield self._usage(completions)
        yield "[DONE]"

    def failed(self, error: CogmillError) -> Iterator[Event]:
        yield error_body(error)

    @property
    def _kind(self) -> wire.Kind:
        return "text_completion"

    def _choice(self, index: int, done: Completion) -> wire.Choice:
        return self._text_choice(index, done, done.finish_reason)

    def _chunks(self, index: int, chunk: Chunk, finish: FinishReason | None) -> Iterator[wire.Envelope]:
        yield self._envelope([self._text_choice(index, chunk, finish)])

    def _text_choice(self, index: int, part: Chunk | Completion, finish: FinishReason | None) -> wire.TextChoice:
        choice = cast(wire.TextChoice, openai_choice(index, self._text(part), part.logprobs, finish))
        if thoughts := self._thoughts(part):
            choice["reasoning_content"] = choice["reasoning"] = thoughts
        return choice

    def _text(self, part: Chunk | Completion) -> str:
        return part.content if self._separate else part.text

    def _thoughts(self, part: Chunk | Completion) -> str | None:
        return part.reasoning if self._separate or part.thoughts_apart else None

    def _usage(self, completions: Sequence[Completion]) -> wire.Envelope:
        prompts, envelope = completions[:: self._request.n], self._envelope([])
        drawn = sum(done.completion_tokens for done in completions)
        envelope["usage"] = {
            **openai_usage(sum(done.prompt_tokens for done in prompts), drawn),
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in prompts)},
        }
        return envelope

    def _envelope(self, choices: list[wire.Choice]) -> wire.Envelope:
        envelope: wire.Envelope = {
            "id": self._id,
            "object": self._kind,
            "created": self._created,
            "model": self._request.model,
            "choices": choices,
        }
        if self._request.usage_chunk:
            envelope["usage"] = None
        return envelope


class ChatReply(TextReply):
    """The reply of /v1/chat/completions."""

    _prefix = "chatcmpl"

    def opening(self, prompt_tokens: int, cached_tokens: int) -> Iterator[Event]:
        """Clients append a choice when they first see it, so all are opened in order before any has text."""
        for index in range(self._request.answers):
            delta: wire.Delta = {"role": "assistant", "content": ""}
            yield self._envelope([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])

    @property
    def _kind(self) -> wire.Kind:
        return "chat.completion.chunk" if self._request.stream else "chat.completion"

    def _choice(self, index: int, done: Completion) -> wire.Choice:
        message: wire.Message = {"role": "assistant", "content": self._text(done)}
        if thoughts := self._thoughts(done):
            message["reasoning_content"] = message["reasoning"] = thoughts
        if done.tool_calls:
            message["content"] = done.content or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in done.tool_calls
            ]
        scores = _chat_logprobs(done.logprobs)
        return {"index": index, "message": message, "logprobs": scores, "finish_reason": done.finish_reason}

    def _chunks(self, index: int, chunk: Chunk, finish: FinishReason | None) -> Iterator[wire.Envelope]:
        delta: wire.Delta = {}
        if thoughts := self._thoughts(chunk):
            delta["reasoning_content"] = delta["reasoning"] = thoughts
        if (content := self._text(chunk)) or finish:
            delta["content"] = content
        if delta or chunk.logprobs:
            scores = _chat_logprobs(chunk.logprobs)
            yield self._envelope([{"index": index, "delta": delta, "logprobs": scores, "finish_reason": finish}])
        for call in chunk.tool_calls:  # one to a chunk, since clients take the next call's start for this one's end
            calls: wire.Delta = {"tool_calls": [_call_delta(call)]}
            yield self._envelope([{"index": index, "delta": calls, "logprobs": None, "finish_reason": None}])


def _call_delta(call: ToolCallDelta) -> wire.CallDelta:
    if call.id is None or call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function: wire.Function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _chat_logprobs(tokens: Sequence[TokenLogprob] | None) -> wire.ChatLogprobs | None:
    return None if tokens is None else {"content": [_chat_token(token) for token in tokens], "refusal": None}


def _chat_token(token: TokenLogprob) -> wire.ChatToken:
    top: list[wire.Alternative] = [
        {"token": other.text, "logprob": other.logprob, "bytes": list(other.piece)} for other in token.top
    ]
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.piece), "top_logprobs": top}
