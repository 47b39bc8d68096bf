"""Ending a stream of text at a stop string without ever sending a part of it."""

from collections.abc import Sequence

from cogmill.text.tokenizers.base import Tokenizer

_SURROGATES = range(0xD800, 0xD880)  # decoded text never holds these
_SHIFT, _UNSHIFT = dict(enumerate(_SURROGATES)), dict.fromkeys(_SURROGATES)


class Stops:
    """A request's stop strings. One that spells out a special token also matches that token, printed or not."""

    def __init__(self, stops: Sequence[str], tokenizer: Tokenizer, *, special: bool = False) -> None:
        """`special` says that special tokens are printed, so that their text is matched like any other."""
        with_tokens = {stop: parts for stop in stops if not special and (parts := tokenizer.split(stop)) != [stop]}
        spelt = with_tokens.values()
        self._stand_ins = {n: f"<{n}>".translate(_SHIFT) for parts in spelt for n in parts if isinstance(n, int)}
        marked = ["".join(p if isinstance(p, str) else self._stand_ins[p] for p in parts) for parts in spelt]
        self._printed, self._marked = StopMatcher(stops), StopMatcher(marked)
        self._spellings = dict(zip(marked, with_tokens, strict=True))
        self._held = ""
        self._passed = [0, 0]  # how much of it each matcher has let through
        self.stopped = False

    @property
    def matched(self) -> str | None:
        """The stop string that ended the text."""
        return self._printed.matched or self._spellings.get(self._marked.matched or "")

    def push(self, token: int, text: str, *, armed: bool) -> str:
        """`text` is what the token printed. Returns the text that is now safe to send."""
        if not self._stand_ins:
            text, self.stopped = self._printed.push(text, armed=armed), self._printed.stopped
            return text
        self._held += text
        self._passed[0] += len(self._printed.push(text, armed=armed))
        self._passed[1] += len(self._marked.push(self._stand_ins.get(token, text), armed=armed).translate(_UNSHIFT))
        ends = [at for at, matcher in zip(self._passed, (self._printed, self._marked), strict=True) if matcher.stopped]
        cut, self.stopped = min(ends or self._passed), bool(ends)
        text, self._held, self._passed = self._held[:cut], self._held[cut:], [at - cut for at in self._passed]
        return text

    def flush(self) -> str:
        """What was held back, now that no more text will come."""
        return self._held if self._stand_ins else self._printed.flush()


class StopMatcher:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""  # the end of the text, while it could still grow into a stop string
        self.stopped = False
        self.matched: str | None = None

    def push(self, text: str, *, armed: bool = True) -> str:
        """The text that is now safe to send. A stop string that is completed while not armed is ordinary text."""
        old, text = len(self._held), self._held + text
        if armed:
            found = {stop: at for stop in self._stops if (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0}
            if found:
                self._held, self.stopped, self.matched = "", True, min(found, key=found.__getitem__)
                return text[: found[self.matched]]
        cut = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back, now that no more text will come."""
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that is a proper prefix of `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
