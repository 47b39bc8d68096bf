"""A tokenizer as llguidance needs to see it, and sets of its tokens as masks."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import TypeAlias

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from cogmill.errors import CogmillError
from cogmill.text.tokenizers.base import Tokenizer

Mask: TypeAlias = NDArray[np.int32]  # bit n % 32 of word n // 32 allows token n

_TAG = re.compile(r"<.+>|\[.+\]")


class Spelling:
    """The ids of a text that continues another. The attributes are the ones that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Added tokens such as <tool_call> steer the model as special ones do, so no string may hold them.
        self._tokenizer, self._tags = tokenizer, frozenset(filter(_TAG.fullmatch, tokenizer.added))
        reserved = {*tokenizer.special_ids, *tokenizer.end_ids, *(tokenizer.added[tag] for tag in self._tags)}
        # Each request has its own end tokens, so llguidance gets one that no model has.
        self.tokens, self.eos_token_id = [*tokenizer.pieces, b"<end>"], len(tokenizer.pieces)
        self.reserved = frozenset({*reserved, self.eos_token_id})
        self.special_token_ids = sorted(n for n in self.reserved if n < len(self.tokens))
        self.ids = {piece: n for n, piece in enumerate(self.tokens) if piece and n not in self.reserved}
        # The space that SentencePiece adds goes before this, and is dropped with it.
        self._lead = "\n" if tokenizer.adds_space else ""
        self._lead_length = len(tokenizer.encode_parts([self._lead])) if self._lead else 0

    def __call__(self, text: bytes) -> list[int]:
        """The tokenizer's own ids for the text, if they give the same bytes. Any others make llguidance panic."""
        try:
            ids = self._tokenizer.encode_parts([self._lead + text.decode()], self._tags)[self._lead_length :]
        except (CogmillError, UnicodeDecodeError):
            return self.greedily(text)
        same = b"".join(map(self._tokenizer.piece, ids)) == text and self.reserved.isdisjoint(ids)
        return ids if same else self.greedily(text)

    def greedily(self, text: bytes) -> list[int]:
        """A byte that no token spells becomes the end token, which no mask lets through and no matcher reads past."""
        ids, start = [], 0
        while start < len(text):
            stops = range(min(len(text), start + self._tokenizer.longest_piece), start, -1)
            stop = next((stop for stop in stops if text[start:stop] in self.ids), start + 1)
            ids.append(self.ids.get(text[start:stop], self.eos_token_id))
            start = stop
        return ids


class Lexicon:
    """The tokens of one tokenizer, in llguidance's trie. Building it takes about a second for 128,000 tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.printed, self.spelling = tokenizer.printed, Spelling(tokenizer)
        self.library = LLTokenizer(TokenizerWrapper(self.spelling))
        self.words = -(-len(self.spelling.tokens) // 32)

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        bits = np.zeros(self.words * 32, np.bool_)
        bits[[token for token in tokens if token < len(bits)]] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def mask_below(self, bound: int) -> Mask:
        return np.packbits(np.arange(self.words * 32) < bound, bitorder="little").view(np.int32)

    def overruns(self, marker: bytes, count: int) -> dict[int, bytes]:
        """The tokens that would complete a marker after `count` of its bytes and go on, each with what it adds."""
        pieces, rest = self._sorted, marker[count:]
        if count:
            near = pieces[bisect_left(pieces, rest) : bisect_left(pieces, rest + b"\xff" * 2)]
        else:
            near = [piece for piece in pieces if marker in piece] if marker in self._joined else []
        return {n: more for piece in near if (more := piece.partition(rest)[2]) for n in self._ids[piece]}

    @cached_property
    def _ids(self) -> dict[bytes, list[int]]:
        ids = defaultdict(list)
        for n in range(len(self.spelling.tokens) - 1):
            ids[self.printed(n)].append(n)
        return ids

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self._ids)

    @cached_property
    def _joined(self) -> bytes:
        return b"\xff".join(self._ids)


def allows(mask: Mask, token: int) -> bool:
    return token // 32 < len(mask) and bool(int(mask[token // 32]) >> token % 32 & 1)
