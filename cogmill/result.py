"""What a caller gets back."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypedDict

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]

_ALL_OF_IT = "\ud800"  # the default of `content`. No text holds it.


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token and its log-probability under the model, before penalties, bias and temperature."""

    id: int
    piece: bytes  # may be part of a character
    logprob: float | None  # the first token of a prompt has none
    offset: int = 0  # where the token starts in the text, in characters
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at this position, best first

    @property
    def text(self) -> str:
        """The token as text. Part of a character is spelt out as in OpenAI's API: `bytes:\\xf0\\x9f`."""
        try:
            return self.piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.piece)


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text. It is whole, unless the answer was cut inside it


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of a call's arguments. The first delta of each call has its id and name, and the later ones do not."""

    index: int  # of the call, in `Completion.tool_calls`
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Chunk:
    """New text, with the tokens drawn since the last chunk. The text is empty only beside calls or thoughts.

    `reasoning`, `content` and `tool_calls` are that text sorted by kind, less its markers. Any of them may be empty.
    """

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    reasoning: str = ""
    content: str = _ALL_OF_IT
    tool_calls: list[ToolCallDelta] = field(default_factory=list)  # one for each call at most
    thoughts_apart: bool = field(default=False, compare=False, repr=False)  # as in `Completion`

    def __post_init__(self) -> None:
        if self.content == _ALL_OF_IT:
            object.__setattr__(self, "content", self.text)


class OpenAILogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class OpenAIChoice(TypedDict):
    index: int
    text: str
    logprobs: OpenAILogprobs | None
    finish_reason: FinishReason | None


class OpenAIUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class OpenAICompletion(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[OpenAIChoice]
    usage: OpenAIUsage


@dataclass(frozen=True, slots=True)
class Completion:
    """A whole answer. With `echo`, the text, token ids and log-probabilities begin with the prompt's."""

    text: str
    token_ids: list[int]  # includes the end token, or the tokens of the stop string
    finish_reason: FinishReason
    seed: int
    prompt_tokens: int
    completion_tokens: int
    logprobs: list[TokenLogprob] | None = None
    model: str = ""
    # The steps that drew its tokens: fewer than those if drafts were accepted, and 0 for an answer from a cache.
    steps: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, those that came from the prefix cache
    reasoning: str | None = None  # the thoughts with which `text` begins, if it has any
    content: str = _ALL_OF_IT  # `text` without the thoughts and the calls
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = field(default=0, compare=False)  # those drawn up to the end of the thoughts
    stop_string: str | None = field(default=None, compare=False)  # the one that ended it
    # The model's markers print nothing, so `text` leaves its thoughts out, and only `reasoning` has them.
    thoughts_apart: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.content == _ALL_OF_IT:
            object.__setattr__(self, "content", self.text)

    def to_message(self) -> dict[str, Any]:
        """This answer as the assistant's message, to go on with the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}

    def to_openai(self) -> OpenAICompletion:
        """This answer as an OpenAI `text_completion` object."""
        return {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [openai_choice(0, self.text, self.logprobs, self.finish_reason)],
            "usage": openai_usage(self.prompt_tokens, self.completion_tokens),
        }


def openai_choice(
    index: int, text: str, logprobs: Sequence[TokenLogprob] | None, finish_reason: FinishReason | None
) -> OpenAIChoice:
    table: OpenAILogprobs | None = None
    if logprobs is not None:
        table = {
            "tokens": [token.text for token in logprobs],
            "token_logprobs": [token.logprob for token in logprobs],
            "top_logprobs": [_alternatives(token) for token in logprobs],
            "text_offset": [token.offset for token in logprobs],
        }
    return {"index": index, "text": text, "logprobs": table, "finish_reason": finish_reason}


def openai_usage(prompt_tokens: int, completion_tokens: int) -> OpenAIUsage:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _alternatives(token: TokenLogprob) -> dict[str, float | None] | None:
    """The top tokens and the chosen one, by text. Where two read alike, the likelier stands."""
    if token.logprob is None:
        return None
    table: dict[str, float | None] = {}
    for other in (*token.top, token):
        table.setdefault(other.text, other.logprob)
    return table
