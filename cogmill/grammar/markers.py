"""Where in an answer its grammar applies: after the thoughts, or from a trigger on. Reading changes no state."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from cogmill.text.answer.families import SPACE

Marker: TypeAlias = int | str  # a token's id, or a text of several tokens

_SPACE = SPACE.encode()


class Thoughts(NamedTuple):
    opening: Marker
    closing: Marker
    opened: bool  # by the prompt; otherwise the model may open them, before it writes anything else


class Trigger(NamedTuple):
    """What wakes a dormant grammar, whose start rule begins with it."""

    marker: Marker
    at_start: bool = False  # it counts only after nothing but whitespace


class Phase(Enum):
    UNDECIDED = auto()  # the model may yet open its thoughts
    THINKING = auto()
    WAITING = auto()  # for a trigger
    BOUND = auto()


class Place(NamedTuple):
    """A phase, and the parts of its text that a marker may yet grow from."""

    phase: Phase
    head: bytes | None = b""  # all of it, less the whitespace at its start
    tail: bytes = b""  # its end


class Move(NamedTuple):
    place: Place
    # If a marker has just woken the grammar, what that must read first: a trigger, and the rest of its last token.
    backlog: int | bytes | None = None


class Cue(NamedTuple):
    marker: int | bytes
    at_start: bool
    leads_to: Phase


class Markers:
    def __init__(self, thoughts: Thoughts | None, triggers: Sequence[Trigger]) -> None:
        def cue(marker: Marker, at_start: bool, leads_to: Phase) -> Cue:
            return Cue(marker.encode() if isinstance(marker, str) else marker, at_start, leads_to)

        answer, waking = Phase.WAITING if triggers else Phase.BOUND, [cue(*one, Phase.BOUND) for one in triggers]
        self._cues = {Phase.WAITING: waking, Phase.BOUND: []}
        self.binds = not triggers  # whether the answer must match, whatever the model draws
        self.start = Place(answer)
        if thoughts is not None:
            self._cues[Phase.UNDECIDED] = [cue(thoughts.opening, True, Phase.THINKING), *waking]
            self._cues[Phase.THINKING] = [cue(thoughts.closing, False, answer)]
            self.start = Place(Phase.THINKING if thoughts.opened else Phase.UNDECIDED)
        self._begun = {phase: _beginnings(cues) for phase, cues in self._cues.items()}

    def read(self, place: Place, token: int | None, text: bytes) -> Move:
        """The place after a token that prints `text`."""
        if not (cues := self._cues[place.phase]):
            return Move(place)
        head, tail = None if place.head is None else (place.head + text).lstrip(_SPACE), place.tail + text
        for marker, at_start, leads_to in cues:
            if isinstance(marker, int):
                if marker == token and (place.head == b"" or not at_start):
                    return self._enter(leads_to, marker, b"")
            elif (head and head.startswith(marker)) if at_start else marker in tail:
                return self._enter(leads_to, marker, ((head or b"") if at_start else tail).partition(marker)[2])

        begun = self._begun[place.phase]
        if head and (head, True) not in begun:
            head = None
        tail = next((tail[n:] for n in range(len(tail)) if (tail[n:], False) in begun), b"")
        return Move(Place(place.phase, head, tail))

    def progress(self, place: Place) -> Iterator[tuple[bytes, int]]:
        """The waking texts that the next token could complete, each with how many of its bytes are there."""
        for marker, at_start, leads_to in self._cues[place.phase]:
            if isinstance(marker, int) or leads_to is not Phase.BOUND:
                continue
            if not at_start:
                counts = range(min(len(marker), len(place.tail) + 1))
                yield from ((marker, n) for n in counts if place.tail.endswith(marker[:n]))
            elif place.head is not None and marker.startswith(place.head):
                yield marker, len(place.head)

    def _enter(self, phase: Phase, marker: int | bytes, rest: bytes) -> Move:
        if phase is not Phase.BOUND:
            return self.read(Place(phase), None, rest)
        return Move(Place(phase), rest if self.binds else marker if isinstance(marker, int) else marker + rest)


def _beginnings(cues: Sequence[Cue]) -> set[tuple[bytes, bool]]:
    """Each proper prefix of a text, with whether it counts only at the start. There may be a text for every tool."""
    texts = ((marker, at_start) for marker, at_start, _ in cues if isinstance(marker, bytes))
    return {(marker[:n], at_start) for marker, at_start in texts for n in range(1, len(marker))}
