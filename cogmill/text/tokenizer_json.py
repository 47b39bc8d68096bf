"""tokenizer.json, through the `tokenizers` library."""

import json
import secrets
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from cogmill.errors import ModelError, brief
from cogmill.formats.files import read_text
from cogmill.text.tokenizer import MAX_TOKENS, Tokenizer, sentencepiece_bytes


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path, named_special: set[str]) -> None:
        text = read_text(path)
        try:
            self._library = library = tokenizers.Tokenizer.from_str(text)
        except BaseException as error:  # the library raises bare Exceptions, and a Rust panic is not even that
            if isinstance(error, KeyboardInterrupt):
                raise
            raise ModelError(f"{path} is not a tokenizer that can be read: {error}") from None
        library.no_truncation()  # quantizers often save these switched on
        library.no_padding()
        if getattr(library.model, "dropout", None):
            library.model.dropout = None
        vocabulary = library.get_vocab()
        if not 0 < (size := max(vocabulary.values(), default=-1) + 1) <= MAX_TOKENS:
            raise ModelError(f"{path} has token ids up to {size - 1:,}; the limit is {MAX_TOKENS:,}")

        added = library.get_added_tokens_decoder()
        self.special = {token.content: n for n, token in added.items() if token.special}
        self.special |= {name: vocabulary[name] for name in named_special if name in vocabulary}
        self.end_ids = frozenset()
        marked = library.encode("a")  # shows whether the post-processor adds BOS
        self.bos_id = marked.ids[0] if marked.special_tokens_mask[:1] == [1] else None

        decoder = library.decoder.__getstate__().decode() if library.decoder else "none"
        if '"ByteLevel"' not in decoder and "▁" not in json.dumps(json.loads(decoder), ensure_ascii=False):
            raise ModelError(f"{path}: only byte-level and SentencePiece decoders are supported, not {brief(decoder)}")
        to_bytes = _byte_level_bytes if '"ByteLevel"' in decoder else sentencepiece_bytes
        self.pieces = [b""] * size
        for piece, n in vocabulary.items():
            self.pieces[n] = piece.encode() if n in added or piece in self.special else to_bytes(piece)
        self.adds_space = b"".join(map(self.piece, library.encode("a", add_special_tokens=False).ids)) == b" a"

        # Special tokens enter the library under names that nobody can guess, and their own spellings become text.
        # Splitting the text ourselves instead would lose its rules for the spaces around them.
        library.add_special_tokens([name for name, n in self.special.items() if n not in added])
        library.encode_special_tokens = True
        nonce = secrets.token_hex(8)
        self._aliases = {n: f"\ue000{nonce}{n}\ue001" for n in self.special.values()}
        sides = {n: {"lstrip": token.lstrip, "rstrip": token.rstrip} for n, token in added.items()}
        library.add_tokens(
            [tokenizers.AddedToken(name, normalized=False, **sides.get(n, {})) for n, name in self._aliases.items()]
        )
        self._real_ids = {library.token_to_id(name): n for n, name in self._aliases.items()}

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        text = "".join(part if isinstance(part, str) else self._aliases[part] for part in parts)
        (encoding,) = self._library.encode_batch_fast([text], add_special_tokens=False)  # this form frees the GIL
        return [self._real_ids.get(token, token) for token in encoding.ids]


def _byte_alphabet() -> dict[str, int]:
    """GPT-2 spells each byte as one visible character: itself if it is visible, else the next one from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}


_BYTE_OF = _byte_alphabet()


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:
        return piece.encode()
