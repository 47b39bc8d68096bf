"""Hiding the tokens that a caller's text spells, so that only a template's own count as tokens."""

import io
from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from cogmill import limits
from cogmill.text.tokenizers.base import any_of

# No valid text holds this character. It is taken out again once the text has been split at its markers.
ESCAPE = "\udc80"
PRINTED_ESCAPE = "\\udc80"  # as it comes out of a template that prints a list, or JSON in ASCII


class MarkerEscaper:
    """Puts `ESCAPE` into each spelling of a marker, so that the tokenizer takes it for letters."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._spellings, self._pattern = spellings, any_of([*spellings, PRINTED_ESCAPE])

    def text(self, text: str) -> str:
        """A spelling that is cut short by the end of the text is hidden too, since the next text could complete it."""
        escaped, done = io.StringIO(newline=""), 0  # `pattern.sub` would hold a list of a million fragments
        while match := self._pattern.search(text, done):
            escaped.write(text[done : match.start() + 1] + ESCAPE)
            done = match.start() + 1
        end = len(text.rstrip())  # templates trim
        for start in range(max(done, end - self._longest), end):
            if text[start:end] in self._beginnings:
                escaped.write(text[done : start + 1] + ESCAPE)
                done = start + 1
        return escaped.getvalue() + text[done:]

    def spans(self, text: str, spans: Sequence[tuple[int, int]]) -> str:
        """Hides only the spellings that lie in one of the spans, or reach into one."""
        escaped, done, position, ends = io.StringIO(newline=""), 0, 0, [end for _, end in spans]
        while match := self._pattern.search(text, position):
            nearest = bisect_right(ends, match.start())
            if nearest < len(spans) and spans[nearest][0] < match.end():
                escaped.write(text[done : match.start() + 1] + ESCAPE)
                done = position = match.start() + 1
            else:
                position = match.end()
        return escaped.getvalue() + text[done:]

    def value(self, value: Any, param: str, depth: int = 0) -> Any:
        """A copy of a JSON value in which every text is escaped, keys included."""
        limits.check(depth, limits.NESTING, "levels or more", param)
        if isinstance(value, dict):
            return {self._key(key): self.value(item, param, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, param, depth + 1) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _key(self, key: str) -> str:
        """Qwen3-Coder's template makes tags of a schema's keys, so `|im_end|` would become a token."""
        completed = self._pattern.match(f"<{key}>") or self._pattern.match(f"</{key}>")
        return ESCAPE + self.text(key) if completed else self.text(key)

    @cached_property
    def _beginnings(self) -> frozenset[str]:
        """The spellings' proper prefixes. Those that begin with a letter are left out: templates compare words."""
        marks = [spelling for spelling in self._spellings if not spelling[:1].isalnum()]
        return frozenset(spelling[:n] for spelling in marks for n in range(1, len(spelling)))

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._spellings), default=0)
