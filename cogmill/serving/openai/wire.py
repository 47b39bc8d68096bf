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


class Message(TypedDict):
    role: Literal["assistant"]
    content: str


class Delta(TypedDict):
    role: NotRequired[Literal["assistant"]]  # in an answer's first chunk
    content: str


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


Choice: TypeAlias = OpenAIChoice | ChatChoice | ChatChunkChoice
Kind: TypeAlias = Literal["text_completion", "chat.completion", "chat.completion.chunk"]


class Envelope(TypedDict):
    """A whole reply, or one chunk of a stream."""

    id: str
    object: Kind
    created: int
    model: str
    choices: list[Choice]
    usage: NotRequired[OpenAIUsage | None]  # a stream has it only on request, and then null until its last chunk


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


ErrorKind: TypeAlias = Literal["invalid_request_error", "rate_limit_error", "server_error"]


class Error(TypedDict):
    message: str
    type: ErrorKind
    param: str | None
    code: str | None


class Failure(TypedDict):
    error: Error


class Health(TypedDict):
    status: Literal["ok", "failed"]
