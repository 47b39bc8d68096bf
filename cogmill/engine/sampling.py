"""A request's part in its draws."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cogmill.grammar.constraints import Constraint
from cogmill.params import Params


@dataclass(frozen=True)
class Sampling:
    """Everything that decides a request's draws, apart from the logits."""

    params: Params
    seed: int
    end_ids: Collection[int]
    vocabulary: int  # ids from here on are the model's padding, and have no text
    first_tokens: Sequence[int] | None = None  # token healing: what the first token must be one of
    constraint: Constraint | None = None
    banned: Collection[int] = ()  # never drawn
