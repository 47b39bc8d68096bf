"""tokenizer.json, through the `tokenizers` library."""

import json
import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import tokenizers

from cogmill.errors import ModelError, brief
from cogmill.formats.files import read_text
from cogmill.text.tokenizers.base import (
    MARKER_SETS,
    MAX_TOKENS,
    NO_MARKERS,
    AddedToken,
    Tokenizer,
    replaced,
    sentencepiece_bytes,
)

MATCHING = ("lstrip", "rstrip", "single_word", "normalized")
_MAX_GAPS = 2**16


class _Pipeline(NamedTuple):
    library: tokenizers.Tokenizer
    aliases: dict[int, str]  # our id → the name by which the library knows a special token or marker
    real_ids: dict[int, list[int]]  # the library's id for an added token → ours


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path, named_special: set[str], listed: Mapping[int, AddedToken] | None = None) -> None:
        """`named_special` are the tokens that the folder's configs give a role, and `listed` those that they add."""
        self._library = library = _read(path)
        listed = listed or {}
        vocabulary, words = library.get_vocab(), library.get_vocab(with_added_tokens=False)
        if not 0 < (size := max(vocabulary.values(), default=-1) + 1) <= MAX_TOKENS:
            raise ModelError(f"{path} has token ids up to {size - 1:,}; the limit is {MAX_TOKENS:,}")
        self._gaps = max(words.values(), default=-1) + 1 - len(words)
        if self._gaps > _MAX_GAPS:
            raise ModelError(f"{path} leaves {self._gaps:,} token ids unused; the limit is {_MAX_GAPS:,}")

        own = library.get_added_tokens_decoder().values()
        self._matching = {token.spelling: token.matching for token in listed.values()}
        self._matching |= {token.content: {key: getattr(token, key) for key in MATCHING} for token in own}
        special = {token.content for token in own if token.special} | (named_special & vocabulary.keys())
        special |= {token.spelling for token in listed.values() if token.special}
        vocabulary |= {token.spelling: n for n, token in listed.items() if token.spelling not in vocabulary}
        self.special = {name: vocabulary[name] for name in special}
        self.added = {name: vocabulary[name] for name in self._matching if name not in self.special}
        self.stripping = tuple(name for name, how in self._matching.items() if how.get("lstrip") or how.get("rstrip"))
        self.end_ids = frozenset()
        marked = library.encode("a")  # shows whether the post-processor adds BOS
        self.bos_id = marked.ids[0] if marked.special_tokens_mask[:1] == [1] else None

        decoder = library.decoder.__getstate__().decode() if library.decoder else "none"
        if '"ByteLevel"' not in decoder and "▁" not in json.dumps(json.loads(decoder), ensure_ascii=False):
            raise ModelError(f"{path}: only byte-level and SentencePiece decoders are supported, not {brief(decoder)}")
        to_bytes = byte_level_bytes if '"ByteLevel"' in decoder else sentencepiece_bytes
        self.pieces = [b""] * (max(vocabulary.values()) + 1)
        for piece, n in vocabulary.items():
            self.pieces[n] = piece.encode() if piece in self.special else to_bytes(piece)
        for piece, n in self.added.items():
            if piece not in words and "\ufffd" in self.pieces[n].decode(errors="replace"):
                self.pieces[n] = piece.encode()  # an added `é` is that letter, not the byte that it stands for
        self.adds_space = b"".join(map(self.piece, library.encode("a", add_special_tokens=False).ids)) == b" a"
        self._pipelines = lru_cache(MARKER_SETS)(self._pipeline)
        self._pipelines(NO_MARKERS)

    def encode_parts(self, parts: Sequence[str | int], markers: frozenset[str] = NO_MARKERS) -> list[int]:
        library, aliases, real_ids = self._pipelines(markers)
        text = "".join(part if isinstance(part, str) else aliases[part] for part in parts)
        (encoding,) = library.encode_batch_fast([text], add_special_tokens=False)  # this form frees the GIL
        ids = encoding.ids
        reached = self._spelt_out(ids, text, markers, lambda letter: [t.id for t in library.model.tokenize(letter)])
        return replaced(ids, reached | real_ids)

    def _pipeline(self, markers: frozenset[str]) -> _Pipeline:
        """The file's steps, in which special tokens and `markers` have names that nobody can guess.

        Their own spellings are then text. Splitting the text ourselves would lose the rules for the spaces around them.
        """
        library, nonce = tokenizers.Tokenizer(self._library.model), secrets.token_hex(8)  # the model is not copied
        library.normalizer, library.pre_tokenizer = self._library.normalizer, self._library.pre_tokenizer
        # The library numbers added tokens from the count of its words, so gaps would make their ids clash.
        library.add_tokens([f"\ue001{nonce}{n}\ue000" for n in range(self._gaps)])
        tokens, aliases = {}, {}
        for name, n in (self.added | self.special).items():
            matching = self._matching.get(name, {})
            if name in self.special or name in markers:
                name = aliases[n] = f"\ue000{nonce}{n}\ue001"
                matching = {**matching, "normalized": False, "single_word": False}
            tokens[name] = (n, tokenizers.AddedToken(name, **matching))
        library.add_tokens([token for _, token in tokens.values()])
        given = {token.content: n for n, token in library.get_added_tokens_decoder().items()}
        return _Pipeline(library, aliases, {given[name]: [n] for name, (n, _) in tokens.items() if name in given})


def _read(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        library = tokenizers.Tokenizer.from_str(text)
    except BaseException as error:  # the library raises bare Exceptions, and a Rust panic is not even that
        if isinstance(error, KeyboardInterrupt):
            raise
        raise ModelError(f"{path} is not a tokenizer that can be read: {error}") from None
    library.no_truncation()  # quantizers often save these switched on
    library.no_padding()
    if getattr(library.model, "dropout", None):
        library.model.dropout = None
    return library


def _byte_alphabet() -> dict[str, int]:
    """GPT-2 spells each byte as one visible character: itself if it is visible, else the next one from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}


_BYTE_OF = _byte_alphabet()


def byte_level_bytes(piece: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:
        return piece.encode()
