"""Finding the best launch settings for a model on this card.

Settings are tried one at a time, each on the steps that it can change. Whole steps are timed, from graphs, so that the
weights are as cold in L2 as they are when the model serves.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from cogmill.kernels.card import Card
from cogmill.kernels.comparison import last_line
from cogmill.kernels.tuning import Tile, Tuning

log = logging.getLogger(__name__)

SECONDS = 300.0
GAIN = 0.03  # that a candidate must bring to one of its steps
_NOISE = 0.01  # the most that it may seem to cost another
_ROUNDS = 2  # in which it must win, each time against a fresh timing of the settings that it would replace


@dataclass(frozen=True)
class Workload:
    """A step that is timed."""

    rows: int
    prompt: bool = False
    context: int = 128  # of a decode step's rows
    adapter: bool = False

    def __str__(self) -> str:
        if self.prompt:
            return f"a prompt of {self.rows:,}"
        streams = "one stream" if self.rows == 1 else f"{self.rows} streams"
        return f"{streams} at context {self.context:,}" + (" with an adapter" if self.adapter else "")


class Testbed(Protocol):
    def compile(self, tunings: Sequence[Tuning], workloads: Sequence[Workload]) -> None:
        """Compile their kernels side by side."""

    def seconds(self, tuning: Tuning, workload: Workload) -> float: ...

    def keeps_every_bit(self, tuning: Tuning) -> bool:
        """Whether steps of every size give the results that they give with the default settings."""


class Trial(NamedTuple):
    workloads: Sequence[Workload]
    candidates: Callable[[Tuning], Sequence[Tuning]]  # from the best settings so far


class Outcome(NamedTuple):
    tuning: Tuning
    seconds: Mapping[Workload, tuple[float, float]]  # before and after, for each step that gained
    finished: bool  # whether the time was enough for every trial


def search(
    testbed: Testbed, trials: Sequence[Trial], start: Tuning, clock: Callable[[], float], deadline: float
) -> Outcome:
    """No trial begins unless the time that is left would cover the longest one so far, and half as much again."""
    best, gains, longest = start, dict[Workload, tuple[float, float]](), 0.0
    for workloads, candidates in trials:
        if (began := clock()) + 1.5 * longest >= deadline:
            return Outcome(best, gains, finished=False)
        others = [other for other in candidates(best) if other != best]
        testbed.compile([best, *others], workloads)
        for other in _by_speed(testbed, best, others, workloads, lambda: clock() < deadline):
            if clock() < deadline and (times := _confirmed(testbed, best, other, workloads)) is not None:
                best = other
                gains |= {step: (gains.get(step, (old,))[0], new) for step, (old, new) in times.items()}
                break
        longest = max(longest, clock() - began)
    return Outcome(best, gains, finished=clock() < deadline)


def _by_speed(
    testbed: Testbed, best: Tuning, others: list[Tuning], workloads: Sequence[Workload], has_time: Callable[[], bool]
) -> list[Tuning]:
    """Those of `others` that seem to beat `best`, fastest first."""
    old, found = [testbed.seconds(best, step) for step in workloads], []
    for other in others:
        if not has_time():
            break
        try:
            shares = [testbed.seconds(other, step) / seconds for step, seconds in zip(workloads, old, strict=True)]
        except Exception as error:  # such as a tile that this card has too little shared memory for
            log.debug("Passing over %s: %s", other, last_line(error))
            continue
        if _wins(shares):
            found.append((sum(shares), other))
    return [other for _, other in sorted(found, key=lambda pair: pair[0])]


def _confirmed(
    testbed: Testbed, best: Tuning, other: Tuning, workloads: Sequence[Workload]
) -> dict[Workload, tuple[float, float]] | None:
    """The times of both, if `other` wins again and changes no bit. The fastest of many is often just the luckiest."""
    try:
        for _ in range(_ROUNDS):
            times = {step: (testbed.seconds(best, step), testbed.seconds(other, step)) for step in workloads}
            if not _wins([new / old for old, new in times.values()]):
                return None
        if not testbed.keeps_every_bit(other):
            return None
    except Exception as error:  # at another size than it was timed at
        log.debug("Passing over %s: %s", other, last_line(error))
        return None
    return {step: (old, new) for step, (old, new) in times.items() if new < (1 - _NOISE) * old}


def _wins(shares: Sequence[float]) -> bool:
    return min(shares) <= 1 - GAIN and max(shares) <= 1 + _NOISE


def trials_for(
    card: Card,
    heights: Mapping[int, int],
    context: int,
    prompts: Sequence[int],
    chunks: Sequence[int],
    *,
    adapter: bool,
) -> Iterator[Trial]:
    """The trials, those that matter most first.

    `heights` gives the tile's height for each size of batch, `prompts` the sizes of the short prompts' graphs, and
    `chunks` those of a long prompt's steps. `context` is the longest that is timed.
    """
    short, fullest = min(context, 128), max(heights)
    one, batch, far = Workload(1, context=short), Workload(fullest, context=short), Workload(1, context=context)
    short_prompts, long_prompts = ([Workload(rows, prompt=True) for rows in sizes] for sizes in (prompts, chunks))

    def step_tiles(rows: int) -> Trial:
        tiles = [Tile(heights[rows], *settings) for settings in _STEP_TILES]
        return Trial([Workload(rows, context=short)], _each_tile("step_tiles", heights[rows], tiles))

    def prompt_tiles(step: Workload) -> Trial:
        tiles = [tile for tile in _PROMPT_TILES if tile.height <= step.rows]
        return Trial([step], _each_tile("prompt_tiles", step.rows, tiles))

    yield step_tiles(1)
    if card.capability >= 90:
        yield Trial([one, batch], _each("dependent_launch", False))
    yield Trial([one, far, batch], _each("attention_stages", 2, 3))
    yield Trial([one, far, batch], _each("attention_programs", 2, 4, 16))
    if adapter:
        yield Trial([replace(one, adapter=True), replace(batch, adapter=True)], _each("shrink_beside", False))
    yield Trial(short_prompts, _each("kept_rows", *prompts))
    yield Trial(long_prompts, _each("gate_in_product", False))
    yield Trial(long_prompts, _each("fills_card", False))
    if card.capability >= 90:
        yield Trial(long_prompts, _each("tensor_memory_access", True))
    yield Trial(long_prompts, _each("dense_tile", *_DENSE_TILES))
    largest_of_height = {height: rows for rows, height in sorted(heights.items())}
    yield from (step_tiles(rows) for height, rows in reversed(largest_of_height.items()) if height != heights[1])
    yield from map(prompt_tiles, short_prompts)
    past_graphs = [Workload(prompts[-1] + 32, prompt=True), long_prompts[0]]
    yield Trial(past_graphs, _each("dense_rows", prompts[-1] + 1, chunks[0] + 1))


def _each(setting: str, *values: Any) -> Callable[[Tuning], list[Tuning]]:
    return lambda best: [replace(best, **{setting: value}) for value in values]


def _each_tile(setting: str, size: int, tiles: Sequence[Tile]) -> Callable[[Tuning], list[Tuning]]:
    return lambda best: _each(setting, *({**getattr(best, setting), size: tile} for tile in tiles))(best)


_STEP_TILES = [(128, 4, 2), (128, 4, 4), (128, 4, 5), (128, 8, 3), (128, 8, 4), (64, 4, 3), (64, 4, 4), (64, 4, 6)]
_PROMPT_TILES = [
    *(Tile(height, width) for height in (16, 32, 64) for width in (64, 128)),
    *(Tile(32, 64, stages=5), Tile(64, 64, stages=4), Tile(128, 64), Tile(128, 128, warps=8)),
]
_DENSE_TILES = [
    *(Tile(256, 128, 8, stages) for stages in (3, 4)),
    *(Tile(128, 256, 8, stages) for stages in (3, 4)),
    *(Tile(128, 128, warps, stages) for warps in (4, 8) for stages in (3, 5)),
]
