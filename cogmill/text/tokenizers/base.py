"""What every tokenizer offers, whichever library is behind it."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self

MAX_TOKENS = 2**24
NO_MARKERS: frozenset[str] = frozenset()
MARKER_SETS = 16  # a tokenizer stays prepared for so many sets of markers; each caller's template may have its own
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class AddedToken(NamedTuple):
    """A token that is matched by its spelling before the rest of the text is cut up."""

    spelling: str
    special: bool
    matching: Mapping[str, bool]  # `lstrip` and its kin, as the tokenizers library names them


class Tokenizer(ABC):
    """Encoding is the library's. Decoding is ours, from the bytes of each token, so it costs the same at any length."""

    pieces: list[bytes]  # by id; a special token holds its spelling
    special: dict[str, int]  # spelling → id, for tokens that steer the model and are never printed
    added: dict[str, int]  # spelling → id, for the added tokens that are not special
    stripping: tuple[str, ...] = ()  # spellings of the tokens that swallow the whitespace beside them
    end_ids: frozenset[int]
    guessed_end_ids: frozenset[int] = frozenset()  # those of them that a library chose by their spelling alone
    bos_id: int | None  # only if prompts should begin with it
    adds_space: bool  # whether encoding puts a space before the text, as SentencePiece does
    chat_template: str | None = None
    tool_template: str | None = None  # in place of that one for requests with tools, if the model has two
    template_tokens: dict[str, str]  # `bos_token` and its kin, for the chat template

    @abstractmethod
    def encode_parts(self, parts: Sequence[str | int], markers: frozenset[str] = NO_MARKERS) -> list[int]:
        """Encode plain texts with special tokens between them. A text stays text, whatever it spells.

        `markers` are added tokens that count as special for this call.
        """

    def encode(self, text: str) -> list[int]:
        """Encode a text in which special tokens may be spelt out. No BOS is added."""
        return self.encode_parts(self.split(text))

    def split(self, text: str) -> list[str | int]:
        """Split a text into plain texts and the special tokens that it spells."""
        return split(text, self.special_pattern, self.special)

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        text = b"".join(map(self.piece if special else self.printed, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def piece(self, token: int) -> bytes:
        return self.pieces[token] if token < len(self.pieces) else b""  # models pad their vocabulary

    def printed(self, token: int) -> bytes:
        return b"" if token in self.special_ids else self.piece(token)

    def extensions(self, token: int) -> list[int]:
        """The tokens that begin with this one, itself included."""
        start, special = self.pieces[token], self.special_ids
        return [n for n, piece in enumerate(self.pieces) if piece.startswith(start) and n not in special]

    def with_template(self, template: str | None) -> Self:
        """A tokenizer with this vocabulary and another chat template, or this one if the template is not new."""
        if not template or template == self.chat_template:
            return self
        other = copy.copy(self)
        other.chat_template, other.tool_template = template, None
        return other

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.special.values())

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(self.special)

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.pieces))

    def _spelt_out(
        self, ids: Iterable[int], text: str, markers: frozenset[str], letter: Callable[[str], list[int]]
    ) -> dict[int, list[int]]:
        """The special tokens and markers that a library made of plain `text`, each with the ids of its letters.

        A special token that is also in the ordinary vocabulary can come out of merges, like any word.
        """
        found = set(ids)
        spellings = {n: marker for marker in markers if (n := self.added[marker]) in found}
        spellings |= {n: self.pieces[n].decode(errors="replace") for n in found & self.special_ids}
        return {n: [i for c in spelling for i in letter(c)] for n, spelling in spellings.items() if spelling in text}


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of the spellings, as its one group."""
    ordered = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, ordered)) or '(?!)'})")


def split(text: str, pattern: re.Pattern[str], ids: Mapping[str, int]) -> list[str | int]:
    return [ids[part] if n % 2 else part for n, part in enumerate(pattern.split(text)) if part]


def replaced(ids: list[int], replacements: Mapping[int, list[int]]) -> list[int]:
    return [new for old in ids for new in replacements.get(old, (old,))] if replacements else ids


def sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
