"""What goes into a batch, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cogmill.errors import CogmillError, EngineError, InputError
from cogmill.params import Params, Prompt
from cogmill.prepare import Request
from cogmill.result import Completion


@dataclass(frozen=True)
class Row:
    place: str  # how errors name it
    prompt: Prompt = ""
    params: Params | None = None
    error: CogmillError | None = None  # why it has no prompt, or no parameters either
    n: int | None = None  # answers, in place of the batch's number
    seed_from_prompt: bool = False  # where `params` has none
    adapter_source: str | None = None  # of an adapter that the row itself brought
    inputs: Mapping[str, Any] | None = None  # Cog's, if the prompt was formatted from those


class Pause:
    """This stands in place of a row that cannot be made until a running answer has ended."""


@dataclass(eq=False)
class Answer:
    row: Row
    index: int  # among the row's answers
    request: Request | None  # None if the row was refused
    outcome: Completion | CogmillError | None = None
    key: bytes = b""  # in the cache

    @property
    def place(self) -> str:
        return f"{self.row.place} (answer {self.index + 1})" if self.index else self.row.place

    def completion(self) -> Completion:
        """The outcome, or else its error, raised with the row's place."""
        if isinstance(self.outcome, InputError):
            raise type(self.outcome)(f"{self.row.place}: {self.outcome}", self.outcome.param)
        if not isinstance(self.outcome, Completion):
            raise type(self.outcome or EngineError())(f"{self.row.place}: {self.outcome}")
        return self.outcome
