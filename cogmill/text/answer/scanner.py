"""Reading a text that arrives in pieces as if it were all there.

The methods that need more text are generators, which yield until it has come or the text has ended. So what they find
does not depend on where the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeAlias, TypeVar

from cogmill.text.answer.stops import start_of_partial

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]

# One of these goes before the text of a token that is a marker, to tell it from its letters. No valid text has them.
SIGILS = range(0xDA00, 0xDA10)
_UNMARK = dict.fromkeys(SIGILS)


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # not yet taken
        self.ended = False
        self.taken: list[str] = []
        self.muted = False  # what is taken meanwhile is left out of `taken`

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count].translate(_UNMARK), self.text[count:]
        if not self.muted:
            self.taken.append(taken)
        return taken

    def more(self) -> Reading[bool]:
        """Whether there is any text left."""
        while not self.text and not self.ended:
            yield
        return bool(self.text)

    def skip(self, character: str, most: float) -> Reading[None]:
        while most > 0 and (yield from self.more()) and self.text[0] == character:
            self.take(1)
            most -= 1

    def starts(self, options: Collection[str], gap: str = "") -> Reading[str | None]:
        """The option that comes next, after any of the characters of `gap`. Those are taken if there is one."""
        while True:
            rest = self.text.lstrip(gap)
            if found := next((option for option in options if rest.startswith(option)), None):
                self.take(len(self.text) - len(rest))
                return found
            if self.ended or not any(option.startswith(rest) for option in options):
                return None
            yield

    def until(self, markers: Collection[str], keep: Callable[[str], object], gap: str = "") -> Reading[str | None]:
        """Gives `keep` the text before the first marker, less the characters of `gap` that end it."""
        if found := (yield from self.before(markers, keep, gap)):
            self.take(self.text.find(found))
        return found

    def before(self, markers: Collection[str], keep: Callable[[str], object], gap: str = "") -> Reading[str | None]:
        """As `until`, but those characters are left in place."""
        while True:
            begun = [one for one in markers if one[0] in self.text]
            at, found = min(((at, one) for one in begun if (at := self.text.find(one)) >= 0), default=(0, None))
            if found is None and self.ended:
                keep(self.take(len(self.text)))
                return None
            if found is None:
                at = min((start_of_partial(self.text, one) for one in begun), default=len(self.text))
            keep(self.take(len(self.text[:at].rstrip(gap))))
            if found is not None:
                return found
            yield

    def past(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        """Takes the text to the end of the first match, which no further text may be able to lengthen."""
        while not (match := pattern.search(self.text)) and not self.ended:
            yield
        if match:
            self.take(match.end())
        return match
