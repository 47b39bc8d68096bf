"""Ending a stream of text at a stop string without ever sending a part of it."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""  # the end of the text, while it could still grow into a stop string
        self.stopped = False

    def push(self, text: str, *, armed: bool = True) -> str:
        """The text that is now safe to send. A stop string that is completed while not armed is ordinary text."""
        old, text = len(self._held), self._held + text
        if armed:
            found = [at for stop in self._stops if (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0]
            if found:
                self._held, self.stopped = "", True
                return text[: min(found)]
        cut = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back, now that no more text will come."""
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that is a proper prefix of `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
