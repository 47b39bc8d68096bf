"""What every tokenizer offers, whichever library is behind it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property

MAX_TOKENS = 2**24
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer(ABC):
    """Encoding is the library's. Decoding is ours, from the bytes of each token, so it costs the same at any length."""

    pieces: list[bytes]  # by id; a special token holds its spelling
    special: dict[str, int]  # spelling → id, for tokens that steer the model and are never printed
    end_ids: frozenset[int]
    bos_id: int | None  # only if prompts should begin with it
    adds_space: bool  # whether encoding puts a space before the text, as SentencePiece does
    chat_template: str | None = None
    template_tokens: dict[str, str]  # `bos_token` and its kin, for the chat template

    @abstractmethod
    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """Ids for plain texts with special tokens between them. A text stays text, whatever it spells."""

    def encode(self, text: str) -> list[int]:
        """Ids for a text in which special tokens may be spelt out. No BOS is added."""
        return self.encode_parts(self.split(text))

    def split(self, text: str) -> list[str | int]:
        """Texts and special tokens, in their order."""
        parts = self.special_pattern.split(text)
        return [self.special[part] if n % 2 else part for n, part in enumerate(parts) if part]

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

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.special.values())

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        spellings = sorted(filter(None, self.special), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")


def sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
