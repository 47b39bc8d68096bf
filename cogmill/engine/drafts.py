"""Which tokens to draft for a decode step. Drafts decide how many steps an answer takes, and never its tokens."""

from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from statistics import median
from typing import Protocol
from weakref import WeakKeyDictionary

from cogmill.engine.job import Job
from cogmill.engine.lookup import HitRate, Lookup
from cogmill.engine.scheduler import Sequence

ON_DEVICE = -1  # in place of a draft that the draft model has yet to draw
_MARGIN = 1.05  # the expected gain below which a plain step is the safer bet
_IDLE_SAMPLES = 15


@dataclass(frozen=True)
class StepCosts:
    """The seconds that the parts of a decode step take on this device."""

    by_rows: tuple[float, ...]  # a whole step, from no rows on; a padded one costs as much as the size it is padded to
    context: float  # each cached token that a row reads
    draft_step: float = 0  # one step of the draft model


class Source(Protocol):
    def guess(self, sequence: Sequence, count: int) -> tuple[list[int], list[float]]:
        """Up to `count` drafts, and for each the chance that it is accepted if those before it are."""


class OwnText:
    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()

    def guess(self, sequence: Sequence, count: int) -> tuple[list[int], list[float]]:
        """A token that is still in flight is guessed too, and the drafts follow on from that guess."""
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = Lookup()
        tokens, chances = lookup.guess(sequence.tokens, (skip := sequence.in_flight) + count)
        return tokens[skip:], [chances[0] * chances[1], *chances[2:]] if skip and tokens else chances


class SmallerModel:
    """Only drafting shows how good its drafts are, so a poor record fades, and drafting is tried again."""

    def __init__(self) -> None:
        self._records: WeakKeyDictionary[Sequence, tuple[HitRate, int, int]] = WeakKeyDictionary()

    def guess(self, sequence: Sequence, count: int) -> tuple[list[int], list[float]]:
        rate, drafted, accepted = self._records.get(sequence) or (HitRate(0.8), 0, 0)
        drafted, accepted = sequence.drafted - drafted, sequence.accepted - accepted
        for right in [True] * accepted + [False] * (accepted < drafted):
            rate.note(right)
        rate.fade(1 if drafted else 0.98)
        self._records[sequence] = rate, sequence.drafted, sequence.accepted
        return [ON_DEVICE] * count, [rate.value] * count


class Drafter:
    def __init__(self, source: Source, most: int, rows: int, costs: StepCosts | None, idle: float = 0) -> None:
        """`most` is the drafts of one sequence, and `rows` those of a step, drafts included.

        With no `costs`, it drafts whether that pays or not. `idle` is a first guess at what `note_idle` will be told.
        """
        self.source, self.most, self.rows, self.costs = source, most, rows, costs
        self._idle = deque([idle], maxlen=_IDLE_SAMPLES)

    def note_idle(self, seconds: float) -> None:
        """The device waited so long after a step with drafts. After a plain step, the next would have been queued."""
        self._idle.append(seconds)

    def __call__(self, sequences: list[Sequence], rows: int, *, full: bool) -> list[list[int]]:
        """Each sequence's drafts, for a step that has `rows` without them. `full` is whether the batch is."""
        if rows >= self.rows or (full and self.costs is not None):
            return [[] for _ in sequences]
        drafts, candidates = [], []
        for n, sequence in enumerate(sequences):
            count = min(self.most, sequence.limit - sequence.length - 1)
            tokens, chances = self._guess(sequence, count) if count > 0 else ([], [])
            drafts.append(tokens)
            candidates += [(chance, depth, n) for depth, chance in enumerate(accumulate(chances, mul), 1)]
        candidates.sort(key=lambda candidate: (-candidate[0], candidate[1]))  # each after those that it needs
        del candidates[self.rows - rows :]
        if self.costs is not None:
            del candidates[_worthwhile(candidates, drafts, sequences, rows, self.costs, median(self._idle)) :]
        depths = {n: depth for _, depth, n in candidates}
        return [tokens[: depths.get(n, 0)] for n, tokens in enumerate(drafts)]

    def _guess(self, sequence: Sequence, count: int) -> tuple[list[int], list[float]]:
        """Text that a grammar forces is certain. The source goes on from it, unless it had guessed otherwise."""
        tokens, chances = self.source.guess(sequence, count)
        guide = sequence.guide if isinstance(sequence, Job) else None
        if guide is None or not (forced := guide.forced()[sequence.in_flight :][:count]):
            return tokens, chances
        if any(token not in (own, ON_DEVICE) for token, own in zip(tokens, forced, strict=False)):
            tokens, chances = [], []
        return forced + tokens[len(forced) :], [1.0] * len(forced) + chances[len(forced) :]


def _worthwhile(
    candidates: list[tuple[float, int, int]],
    drafts: list[list[int]],
    sequences: list[Sequence],
    rows: int,
    costs: StepCosts,
    idle: float,
) -> int:
    """How many of the candidates, likeliest first, give the most expected tokens for the step's cost."""
    tokens, context = float(len(sequences)), sum(sequence.length for sequence in sequences)
    best, count, deepest = _MARGIN * tokens / (costs.by_rows[rows] + context * costs.context), 0, 0
    for taken, (chance, depth, n) in enumerate(candidates, 1):
        tokens += chance
        context += sequences[n].length
        deepest = max(deepest, drafts[n][:depth].count(ON_DEVICE))
        seconds = costs.by_rows[rows + taken] + context * costs.context + deepest * costs.draft_step + idle
        if tokens / seconds > best:
            best, count = tokens / seconds, taken
    return count
