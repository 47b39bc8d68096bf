"""Sorting an answer into thoughts, content and tool calls as it arrives."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from cogmill.result import ToolCall, ToolCallDelta
from cogmill.text.answer import unmarked
from cogmill.text.answer.arguments import read_json, read_quoted, read_tagged
from cogmill.text.answer.families import CHANNEL, END, MESSAGE, SPACE, START, Tags, ThoughtMarkers
from cogmill.text.answer.layout import Calls, Layout
from cogmill.text.answer.scanner import SIGILS, Reading, Scanner
from cogmill.text.tokenizers.base import any_of, split

Admits: TypeAlias = Callable[[Sequence[int | str]], bool]  # whether tokens and texts are whole, valid calls

_MOST_STARTS = 32  # of the triggers in unclosed thoughts, the last so many are tried as the start of calls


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

    def __init__(self, layout: Layout, piece: Callable[[int], bytes], salt: bytes, admits: Admits | None) -> None:
        """`piece` gives what a token prints. The ids of the calls follow from `salt`.

        `admits` judges the calls that no grammar has held, since only the end of the answer showed them to be calls.
        """
        self._layout, self._salt, self._scanner = layout, hashlib.sha256(salt).digest(), Scanner()
        self._marked = {token: chr(SIGILS[n]) + piece(token).decode() for n, token in enumerate(layout.ids.values())}
        self._admits, self._waiting = admits, ""
        self._reasoning, self._content, self._calls = _Pieces(), _Pieces(), list[tuple[str, str, _Pieces]]()
        self._texts: list[str] = []
        self._announced = 0
        self._triggers = [self._mark(text) for text in layout.calls.triggers()] if layout.calls else []
        self._calling = self._answering = self._is_whole = False
        self._header: str | None = None  # of a message in Harmony, while it is being drawn
        self.thinking = layout.opened or layout.channel == "analysis"
        # Where nothing would print to show the end of the thoughts, they are kept out of the answer's text.
        closing = MESSAGE if layout.channel is not None else layout.thoughts.closing if layout.thoughts else None
        self.thoughts_apart = closing is not None and closing in layout.ids and not piece(layout.ids[closing])
        self._steps = self._read()

    def note(self, token: int | None, text: str) -> None:
        """A token has been drawn that prints `text`."""
        if token in self._marked and text.endswith(printed := self._marked[token][1:]):  # healing may have cut it
            text = text.removesuffix(printed) + self._marked[token]
        self._waiting += text
        if self._layout.channel is not None:
            self._note_header(token, text)

    def is_unstoppable(self) -> bool:
        """Whether calls or a header have begun, in the text that has been read or in that which waits."""
        if self._layout.channel is not None:
            return self._calling or self._header is not None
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

    def end(self, *, is_whole: bool) -> tuple[str, str | None, str, list[ToolCall]]:
        """The whole of the text, the reasoning, the content and the calls. `is_whole` if the model ended the answer."""
        self._scanner.ended, self._is_whole = True, is_whole
        next(self._steps, None)
        calls = [ToolCall(identity, name, arguments.whole()) for identity, name, arguments in self._calls]
        return "".join(self._texts + self._scanner.taken), self._reasoning.whole() or None, self._content.whole(), calls

    def new(self) -> Sorted:
        """What has been sorted since the last call."""
        text, deltas = "".join(self._scanner.taken), []
        self._scanner.taken.clear()
        self._texts.append(text)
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

    def _note_header(self, token: int | None, text: str) -> None:
        ids = self._layout.ids
        if token == ids[MESSAGE]:
            self._calling, self._header = "to=" in (self._header or ""), None
        elif self._header is not None or token in (ids[END], ids[CHANNEL]) or self._is_first_recipient():
            self._header = (self._header or self._scanner.text + self._waiting.removesuffix(text)) + text

    def _is_first_recipient(self) -> bool:
        return not self._answering and (self._scanner.text + self._waiting).startswith(" to=")

    def _read(self) -> Reading[None]:
        layout, scanner = self._layout, self._scanner
        if layout.channel is not None:
            yield from self._read_messages(layout.channel)
            return
        gap = "" if layout.constrained else SPACE  # under a grammar, a space may belong to the answer
        if layout.thoughts is not None:
            yield from self._read_thoughts(layout.thoughts, gap)
        if layout.calls is not None and (yield from self._reach_calls(layout.calls, gap)):
            self._calling = True
            yield from self._read_calls(layout.calls)
        else:
            self._answering = True
            yield from scanner.until([], self._content.add)

    def _read_thoughts(self, markers: ThoughtMarkers, gap: str) -> Reading[None]:
        scanner, opening, closing = self._scanner, self._mark(markers.opening), self._mark(markers.closing)
        if not self._layout.opened and not (yield from scanner.starts([opening], gap)):
            return
        self.thinking, scanner.muted = True, self.thoughts_apart
        if not self._layout.opened:
            scanner.take(len(opening))
            if markers.label and (yield from scanner.starts([markers.label])):
                scanner.take(len(markers.label))
        yield from scanner.skip("\n", math.inf)
        triggers = self._triggers if self._admits is not None else []
        if (yield from scanner.before([closing, *triggers], self._reasoning.add, "\n")) in triggers:
            # Thoughts may mention a call or try one out. It is made only if the answer ends on it.
            while closing not in scanner.text and not scanner.ended:
                yield
            if closing not in scanner.text and (start := self._start_of_last_calls()) is not None:
                self._reasoning.add(scanner.take(len(scanner.text[:start].rstrip("\n"))))
                scanner.muted = False
                return
        if (yield from scanner.until([closing], self._reasoning.add, "\n")):
            scanner.take(len(closing))
            self.thinking = False
            yield from scanner.skip("\n", 2)  # as many as a grammar allows here
        scanner.muted = False

    def _start_of_last_calls(self) -> int | None:
        text, tokens = self._scanner.text.rstrip(SPACE), {mark: token for token, mark in self._marked.items()}
        starts = [match.start() for match in any_of(self._triggers).finditer(text)][-_MOST_STARTS:]
        return next((at for at in starts if self._are_calls(split(text[at:], any_of(tokens), tokens))), None)

    def _are_calls(self, parts: Sequence[int | str]) -> bool:
        return self._is_whole and self._admits is not None and self._admits(parts)

    def _read_messages(self, channel: str) -> Reading[None]:
        """An answer in Harmony. A message to anyone but a function that was offered counts as a thought."""
        scanner, calls = self._scanner, self._layout.calls
        message, end = self._mark(MESSAGE), self._mark(END)
        if not channel and not (yield from scanner.starts([self._mark(CHANNEL), self._mark(START), " to="])):
            channel = "final"  # the model has left the header out
        self._answering = True
        while True:
            if not channel:
                scanner.muted = self.thoughts_apart
                while message not in scanner.text and not scanner.ended:
                    yield
                header = scanner.text[: scanner.text.find(message) + len(message)] if message in scanner.text else ""
                scanner.take(len(header or scanner.text))
                if calls is not None and (match := self._head(calls).search(header)):
                    self.thinking = scanner.muted = False
                    yield from read_json(scanner, self._new_call(match[1]).add)
                    yield from scanner.until([], str)
                if not header or self._calls:
                    return
                channel = "analysis" if "analysis" in header or "to=" in header else "final"
            self.thinking = channel == "analysis"
            keep = self._reasoning if self.thinking else self._content
            scanner.muted = self.thinking and self.thoughts_apart
            if keep.whole() and (yield from scanner.more()) and not scanner.text.startswith(end):
                keep.add("\n\n")  # between two messages of one kind
                if self.thoughts_apart and not self.thinking:
                    scanner.taken.append("\n\n")
            if not (yield from scanner.until([end], keep.add)):
                return
            channel = ""

    def _reach_calls(self, calls: Calls, gap: str) -> Reading[bool]:
        """Takes the content that comes before the calls, if there are any calls."""
        scanner = self._scanner
        if calls.required:
            return True
        if calls.family.bare or self._layout.constrained:
            if (yield from scanner.starts(self._triggers, gap)):
                return True
            if self._admits is not None:
                yield from self._read_unmarked(calls)
            return False
        markers = list(dict.fromkeys([*map(self._mark, calls.family.markers), *self._triggers]))
        while (marker := (yield from scanner.until(markers, self._content.add, gap))) not in self._triggers:
            if marker is None:
                return False
            scanner.take(len(marker))  # it closes nothing
        return True

    def _read_unmarked(self, calls: Calls) -> Reading[None]:
        """Takes the whole answer, if it turns out to be valid calls in another spelling than the family's."""
        scanner = self._scanner
        while unmarked.may_be_calls(scanner.text, calls.tools):
            if not scanner.ended:
                yield
                continue
            if (found := unmarked.calls_in(scanner.text)) and self._are_calls([calls.family.written(found)]):
                scanner.take(len(scanner.text))
                for name, arguments in found:
                    self._new_call(name).add(arguments)
            return

    def _read_calls(self, calls: Calls) -> Reading[None]:
        """The grammar has vouched for all that stands between the names and the arguments, so it is passed over."""
        scanner, family, head = self._scanner, calls.family, self._head(calls)
        while match := (yield from scanner.past(head)):
            keep = self._new_call(name := match[1]).add
            if family.tags is not None:
                opening, middle, closing, end = ("".join(map(self._mark, family.parts(tag))) for tag in family.tags[:4])
                tags = Tags(opening, middle, closing, end, family.tags.lax)
                yield from read_tagged(scanner, keep, tags, calls.signatures[name])
            elif family.quote:
                yield from read_quoted(scanner, keep, self._mark(family.quote))
            else:
                yield from read_json(scanner, keep)
        scanner.take(len(scanner.text))

    def _head(self, calls: Calls) -> re.Pattern[str]:
        return re.compile(calls.family.head(calls.tools, lambda text: re.escape(self._mark(text))))

    def _new_call(self, name: str) -> _Pieces:
        """Gives the text of its arguments."""
        digest = hashlib.sha256(self._salt + str(len(self._calls)).encode()).hexdigest()
        self._calls.append((f"call_{digest[:24]}", name, arguments := _Pieces()))
        return arguments
