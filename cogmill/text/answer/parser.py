"""Sorting an answer into thoughts, content and tool calls as it arrives."""

import hashlib
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from cogmill.result import ToolCall, ToolCallDelta
from cogmill.text.answer.arguments import read_json, read_tagged, tagged_values
from cogmill.text.answer.families import SPACE
from cogmill.text.answer.layout import Calls, Layout
from cogmill.text.answer.scanner import SIGILS, Reading, Scanner


class Sorted(NamedTuple):
    text: str
    reasoning: str
    content: str
    tool_calls: list[ToolCallDelta]


class _Pieces:
    """A text that grows, and is read both in steps and whole."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._sent = 0
        self.add = self._pieces.append

    def new(self) -> str:
        text, self._sent = "".join(self._pieces[self._sent :]), len(self._pieces)
        return text

    def whole(self) -> str:
        return "".join(self._pieces)


class Parser:
    """It is told of each token at once, and reads the text when the stop strings have let it pass.

    Text that could yet turn out to be a marker, or the space before one, is held back.
    """

    def __init__(self, layout: Layout, piece: Callable[[int], bytes], salt: bytes) -> None:
        """`piece` gives what a token prints. The ids of the calls follow from `salt`."""
        self._layout, self._salt, self._scanner = layout, hashlib.sha256(salt).digest(), Scanner()
        self._marked = {token: chr(SIGILS[n]) + piece(token).decode() for n, token in enumerate(layout.ids.values())}
        self._waiting = ""
        self._reasoning, self._content, self._calls = _Pieces(), _Pieces(), list[tuple[str, str, _Pieces]]()
        self._announced = 0
        self._triggers = [self._mark(text) for text in layout.calls.family.triggers] if layout.calls else []
        self._calling = self._answering = False
        self.thinking = layout.opened
        self._steps = self._read()

    def note(self, token: int | None, text: str) -> None:
        """A token has been drawn that prints `text`."""
        if token in self._marked and text.endswith(printed := self._marked[token][1:]):  # healing may have cut it
            text = text.removesuffix(printed) + self._marked[token]
        self._waiting += text

    def in_calls(self) -> bool:
        """Whether the calls have begun, in the text that has been read or in that which waits."""
        if self._calling or self._answering or self.thinking or self._layout.calls is None:
            return self._calling
        ahead = self._scanner.text + self._waiting
        if self._layout.calls.family.bare:
            return ahead.lstrip(SPACE).startswith(tuple(self._triggers))
        return any(trigger in ahead for trigger in self._triggers)

    def advance(self, characters: int) -> None:
        """Read so many more, and the markers among and after them that print nothing."""
        end = 0
        while end < len(self._waiting) and (characters or self._waiting[end] in self._marked.values()):
            if ord(self._waiting[end]) not in SIGILS:
                characters -= 1
            end += 1
        self._scanner.text += self._waiting[:end]
        self._waiting = self._waiting[end:]
        next(self._steps, None)

    def end(self) -> tuple[str | None, str, list[ToolCall]]:
        """The whole of the reasoning, the content and the calls."""
        self._scanner.ended = True
        next(self._steps, None)
        calls = [ToolCall(identity, name, arguments.whole()) for identity, name, arguments in self._calls]
        return self._reasoning.whole() or None, self._content.whole(), calls

    def new(self) -> Sorted:
        """What has been sorted since the last call."""
        text, deltas = "".join(self._scanner.taken), []
        self._scanner.taken.clear()
        for index in range(max(self._announced - 1, 0), len(self._calls)):
            identity, name, arguments = self._calls[index]
            if index >= self._announced:
                deltas.append(ToolCallDelta(index, arguments.new(), identity, name))
            elif more := arguments.new():
                deltas.append(ToolCallDelta(index, more))
        self._announced = len(self._calls)
        return Sorted(text, self._reasoning.new(), self._content.new(), deltas)

    def _mark(self, text: str) -> str:
        """A marker as the scanner has it."""
        return self._marked[self._layout.ids[text]] if text in self._layout.ids else text

    def _read(self) -> Reading[None]:
        layout, scanner = self._layout, self._scanner
        gap = "" if layout.constrained else SPACE  # under a grammar, a space may belong to the answer
        if layout.thoughts is not None:
            yield from self._read_thoughts(self._mark(layout.thoughts[0]), self._mark(layout.thoughts[1]), gap)
        if layout.calls is not None and (yield from self._reach_calls(layout.calls, gap)):
            self._calling = True
            yield from self._read_calls(layout.calls)
        else:
            self._answering = True
            yield from scanner.until([], self._content.add)

    def _read_thoughts(self, opening: str, closing: str, gap: str) -> Reading[None]:
        scanner = self._scanner
        if not self._layout.opened:
            if not (yield from scanner.starts([opening], gap)):
                return
            scanner.take(len(opening))
        self.thinking = True
        yield from scanner.skip("\n", math.inf)
        if (yield from scanner.until([closing], self._reasoning.add, "\n")):
            scanner.take(len(closing))
            self.thinking = False
            yield from scanner.skip("\n", 2)  # as many as a grammar allows here

    def _reach_calls(self, calls: Calls, gap: str) -> Reading[bool]:
        """Takes the content that comes before the calls, if there are any calls."""
        if calls.required:
            return True
        if calls.family.bare or self._layout.constrained:
            return (yield from self._scanner.starts(self._triggers, gap)) is not None
        markers = [self._mark(marker) for marker in calls.family.markers]
        while (marker := (yield from self._scanner.until(markers, self._content.add, gap))) not in self._triggers:
            if marker is None:
                return False
            self._scanner.take(len(marker))  # it closes nothing
        return True

    def _read_calls(self, calls: Calls) -> Reading[None]:
        """The grammar has vouched for all that stands between the names and the arguments, so it is passed over."""
        scanner, head = self._scanner, re.compile(calls.family.head(calls.tools, lambda t: re.escape(self._mark(t))))
        while match := (yield from scanner.past(head)):
            name, arguments = match[1], _Pieces()
            digest = hashlib.sha256(self._salt + str(len(self._calls)).encode()).hexdigest()
            self._calls.append((f"call_{digest[:24]}", name, arguments))
            if calls.family.tagged:
                values = {key: value for key, value, _ in tagged_values(name, calls.tools[name])}
                yield from read_tagged(scanner, arguments.add, values)
            else:
                yield from read_json(scanner, arguments.add)
        scanner.take(len(scanner.text))
