"""What the server needs to know of a protocol."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from cogmill.errors import CogmillError
from cogmill.params import Params, Prompt
from cogmill.result import Chunk, Completion
from cogmill.serving.http.keys import bearer_token

Event: TypeAlias = Mapping[str, object] | str  # a string is sent as it is


@dataclass(frozen=True)
class ApiRequest:
    """What a body asks for, in any protocol. A dialect's subclass adds what its reply needs."""

    model: str
    prompts: list[Prompt]
    params: Params
    n: int = 1  # answers to each prompt
    stream: bool = False

    @property
    def answers(self) -> int:
        return len(self.prompts) * self.n


class Reply(Protocol):
    """The reply to one request: `whole`, or the events of the other methods, in their order here."""

    def whole(self, completions: Sequence[Completion]) -> Iterator[str]:
        """The reply's JSON, in pieces."""

    def opening(self, prompt_tokens: int, cached_tokens: int) -> Iterator[Event]: ...

    def more(self, index: int, chunk: Chunk) -> Iterator[Event]: ...

    def ended(self, index: int, done: Completion) -> Iterator[Event]: ...

    def closing(self, completions: Sequence[Completion]) -> Iterator[Event]: ...

    def failed(self, error: CogmillError) -> Iterator[Event]:
        """The events that take the place of all the rest."""


R = TypeVar("R", bound=ApiRequest)


@dataclass(frozen=True)
class Dialect(Generic[R]):
    """`parse` takes a body, the models' names with the base's first, and the length of the context.

    A large body is parsed in another process, so `parse` must survive pickling. `recall` then adds what only the
    server's own process knows.
    """

    parse: Callable[[Any, Sequence[str], int], R]
    reply: Callable[[R], Reply]
    error_body: Callable[[CogmillError], Mapping[str, Any]]
    key: Callable[[Mapping[str, str]], str] = bearer_token
    recall: Callable[[R], R] = lambda request: request
