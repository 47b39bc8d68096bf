"""A request as the engine sees it, and what the engine sends back."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from cogmill.engine.guide import Guide
from cogmill.engine.sampling import Sampling
from cogmill.engine.scheduler import Sequence
from cogmill.errors import EngineError
from cogmill.result import FinishReason


class Score(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]


class Drawn(NamedTuple):
    token: int
    score: Score | None = None
    finish: FinishReason | None = None
    after_draft: bool = False  # the token before was an accepted draft, so this one took no step of its own


class PromptScores(NamedTuple):
    """Scores of the prompt's tokens from `start` on. They are sent again if the prompt is recomputed."""

    start: int
    scores: list[Score]


class PromptLogits(NamedTuple):
    start: int
    logits: Tensor


Event: TypeAlias = Drawn | PromptScores | PromptLogits | EngineError


@dataclass
class Times:
    """By `time.monotonic`. Each is None until it has happened."""

    submitted: float = field(default_factory=time.monotonic)
    started: float | None = None  # its first step was launched
    first_token: float | None = None
    last_token: float | None = None


@dataclass(eq=False, kw_only=True)
class Job(Sequence):
    sampling: Sampling
    adapter: int = 0  # its number among those given at start, where the runtime needs one; 0 is the base model
    vocabulary: int  # the width of its logits
    prompt_output: Literal["scores", "logits"] | None = None
    # Unbounded, so that no reader can stall a step. None wakes the reader of a cancelled job.
    events: SimpleQueue[Event | None] = field(default_factory=SimpleQueue)
    notify: Callable[[bool], object] | None = None  # called after each event, with whether it was the last
    over: threading.Event = field(default_factory=threading.Event)  # no more events will come
    times: Times = field(default_factory=Times)
    guide: Guide | None = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        constraint = self.sampling.constraint
        self.guide = None if constraint is None else Guide(constraint, self.sampling)

    def send(self, event: Event) -> None:
        if isinstance(event, Drawn):
            self.times.last_token = now = time.monotonic()
            self.times.first_token = self.times.first_token or now
        self.events.put(event)
        if last := self.ended or isinstance(event, EngineError):
            self.over.set()
        if self.notify is not None:
            self.notify(last)
