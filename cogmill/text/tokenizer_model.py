"""tokenizer.model, through the `sentencepiece` library."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from cogmill.errors import ModelError
from cogmill.formats.files import first_bytes
from cogmill.text.tokenizer import Tokenizer, sentencepiece_bytes

# A protobuf's later fields override its earlier ones. This one is `normalizer_spec { add_dummy_prefix: false }`.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path, added: dict[int, tuple[str, bool]], config: dict[str, Any]) -> None:
        first_bytes(path)
        try:
            library = sentencepiece.SentencePieceProcessor(model_proto=(proto := path.read_bytes()))
            spellings = [library.id_to_piece(n) for n in range(library.get_piece_size())]
            self.adds_space = "".join(map(library.id_to_piece, library.encode("a"))).startswith("▁")
            self._library = sentencepiece.SentencePieceProcessor(model_proto=proto + _NO_DUMMY_PREFIX)
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{path} is not a SentencePiece model: {error}") from None
        self._legacy = config.get("legacy") is True  # a space after every special token, not only at the start
        self.pieces = [sentencepiece_bytes(spelling) for spelling in spellings]
        self.pieces += [b""] * (max(added, default=0) + 1 - len(spellings))
        self.special = {s: n for n, s in enumerate(spellings) if library.is_control(n) or library.is_unknown(n)}
        self.special |= {spelling: n for n, (spelling, special) in added.items() if special}
        self._plain_added = {spelling: n for n, (spelling, special) in added.items() if not special}
        for n, (spelling, _) in added.items():
            self.pieces[n] = spelling.encode()
        self.bos_id = library.bos_id() if library.bos_id() >= 0 else None
        self.end_ids = frozenset([library.eos_id()] if library.eos_id() >= 0 else [])

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        for spelling in sorted(self._plain_added, key=len, reverse=True):
            parts = [piece for part in parts for piece in _cut(part, spelling, self._plain_added[spelling])]
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            else:
                space = self.adds_space and (self._legacy or not ids) and not part.startswith(" ")
                ids += self._library.encode(" " * space + part)
        return ids


def _cut(part: str | int, spelling: str, token: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    pieces: list[str | int] = []
    for text in part.split(spelling):
        pieces += [text, token]
    return [piece for piece in pieces[:-1] if piece != ""]
