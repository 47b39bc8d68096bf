"""An answer as a list of blocks, each opened, filled and closed by events of its own."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from cogmill.result import Chunk, Completion, ToolCallDelta
from cogmill.serving.http.dialect import Event

Kind = Literal["reasoning", "message", "call"]


@dataclass
class Block:
    kind: Kind
    call_id: str = ""
    name: str = ""  # of the tool that is called
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    texts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockReply(ABC):
    """The part of a `Reply` that sorts one answer into blocks. Only the last block is ever open."""

    def __init__(self, *, shows_thoughts: bool = True) -> None:
        self._blocks: list[Block] = []
        self._shows_thoughts = shows_thoughts

    def more(self, index: int, chunk: Chunk) -> Iterator[Event]:
        for call in chunk.tool_calls:
            if call.id is None:  # the rest of the open call, which came before any text of this chunk
                yield from self._add(call.arguments)
        if self._shows_thoughts:
            yield from self._write("reasoning", chunk.reasoning)
        yield from self._write("message", chunk.content)
        for call in chunk.tool_calls:
            if call.id is not None and call.name is not None:
                yield from self._open(Block("call", call.id, call.name))
                yield from self._add(call.arguments)

    def ended(self, index: int, done: Completion) -> Iterator[Event]:
        if done.finish_reason == "stop" and all(block.kind == "reasoning" for block in self._blocks):
            yield from self._open(Block("message"))  # an empty answer is still an answer
        yield from self._close(cut=done.finish_reason == "length")

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def _added(self, block: Block, text: str) -> Iterator[Event]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Event]: ...

    def _take_whole(self, done: Completion) -> None:
        """Make the blocks of an answer that was not streamed."""
        calls = [ToolCallDelta(n, call.arguments, call.id, call.name) for n, call in enumerate(done.tool_calls)]
        chunk = Chunk(done.text, [], reasoning=done.reasoning or "", content=done.content, tool_calls=calls)
        for _ in chain(self.more(0, chunk), self.ended(0, done)):
            pass

    def _write(self, kind: Kind, text: str) -> Iterator[Event]:
        if text and (not self._blocks or self._blocks[-1].kind != kind):
            yield from self._open(Block(kind))
        yield from self._add(text)

    def _open(self, block: Block) -> Iterator[Event]:
        yield from self._close(cut=False)
        self._blocks.append(block)
        yield from self._opened(block)

    def _add(self, text: str) -> Iterator[Event]:
        if text:
            self._blocks[-1].texts.append(text)
            yield from self._added(self._blocks[-1], text)

    def _close(self, *, cut: bool) -> Iterator[Event]:
        if self._blocks:
            self._blocks[-1].status = "incomplete" if cut else "completed"
            yield from self._closed(self._blocks[-1])
