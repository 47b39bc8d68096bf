"""OpenAI's objects as the server sends them. Those of a text completion are in `cogmill.result`.

They are `TypedDict`s: mypy checks every field, and a streamed chunk pays for no validation or conversion.
"""

from typing import Literal, NotRequired, TypeAlias, TypedDict

from cogmill.result import FinishReason, OpenAIChoice, OpenAIUsage


class Alternative(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class ChatToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(TypedDict):
    content: list[ChatToken]
    refusal: None


class Function(TypedDict):
    name: NotRequired[str]  # in a stream, only at the start of a call
    arguments: str


class Call(TypedDict):
    id: str
    type: Literal["function"]
    function: Function


class CallDelta(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: Function


class Thoughts(TypedDict, total=False):
    """The same text twice: llama.cpp's clients read the first name, and vLLM's the second."""

    reasoning_content: str
    reasoning: str


class TextChoice(OpenAIChoice, Thoughts):
    pass


class Message(Thoughts):
    role: Literal["assistant"]
    content: str | None  # None if there are only calls
    tool_calls: NotRequired[list[Call]]


class Delta(Thoughts, total=False):
    role: Literal["assistant"]  # in an answer's first chunk
    content: str
    tool_calls: list[CallDelta]


class ChatChoice(TypedDict):
    index: int
    message: Message
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatChunkChoice(TypedDict):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


Choice: TypeAlias = TextChoice | ChatChoice | ChatChunkChoice
Kind: TypeAlias = Literal["text_completion", "chat.completion", "chat.completion.chunk"]


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(OpenAIUsage):
    prompt_tokens_details: PromptDetails


class Envelope(TypedDict):
    """A whole reply, or one chunk of a stream."""

    id: str
    object: Kind
    created: int
    model: str
    choices: list[Choice]
    usage: NotRequired[Usage | None]  # a stream has it only on request, and then null until its last chunk


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int


ErrorKind: TypeAlias = Literal["invalid_request_error", "rate_limit_error", "server_error"]


class Error(TypedDict):
    message: str
    type: ErrorKind
    param: str | None
    code: str | None


class Failure(TypedDict):
    error: Error
