"""tokenizer.model, through the `sentencepiece` library."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import sentencepiece

from cogmill.errors import ModelError
from cogmill.formats.files import first_bytes
from cogmill.text.tokenizers.base import (
    MARKER_SETS,
    NO_MARKERS,
    Tokenizer,
    any_of,
    replaced,
    sentencepiece_bytes,
    split,
)

# A protobuf's later fields override its earlier ones. This one is `normalizer_spec { add_dummy_prefix: false }`.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
# The library does not tell which pieces are user-defined. Training never joins brackets and letters, so these are.
_TAG = re.compile(r"<(?!0x).+>|\[.+\]")


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path, added: Mapping[int, tuple[str, bool]], config: dict[str, Any]) -> None:
        """`added` are the tokens that the folder's configs list, as id: (spelling, whether it is special)."""
        first_bytes(path)
        try:
            self._library = library = sentencepiece.SentencePieceProcessor(model_proto=(proto := path.read_bytes()))
            spellings = [library.id_to_piece(n) for n in range(library.get_piece_size())]
            self.adds_space = "".join(map(library.id_to_piece, library.encode("a"))).startswith("▁")
            self._spaceless = sentencepiece.SentencePieceProcessor(model_proto=proto + _NO_DUMMY_PREFIX)
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{path} is not a SentencePiece model: {error}") from None
        self._legacy = config.get("legacy") is True  # every text gets a space, even after a space or a special token
        self.pieces = [sentencepiece_bytes(spelling) for spelling in spellings]
        self.pieces += [b""] * (max(added, default=0) + 1 - len(spellings))
        self.special = {s: n for n, s in enumerate(spellings) if library.is_control(n) or library.is_unknown(n)}
        self.special |= {spelling: n for n, (spelling, special) in added.items() if special}
        self._listed = {spelling: n for n, (spelling, special) in added.items() if not special}
        self._patterns = lru_cache(MARKER_SETS)(self._pattern)
        tags = {s: n for n, s in enumerate(spellings) if _TAG.fullmatch(s)}
        self.added = {s: n for s, n in (tags | self._listed).items() if s not in self.special}
        self._own_tags = frozenset(self.added.values()) - set(self._listed.values())
        self._first_space = [library.piece_to_id("▁")] if self.adds_space else []
        for n, (spelling, special) in added.items():
            self.pieces[n] = spelling.encode() if special else sentencepiece_bytes(spelling)
        self.bos_id = library.bos_id() if library.bos_id() >= 0 else None
        self.end_ids = frozenset([library.eos_id()] if library.eos_id() >= 0 else [])

    def encode_parts(self, parts: Sequence[str | int], markers: frozenset[str] = NO_MARKERS) -> list[int]:
        ids: list[int] = []
        in_text = False  # The library reads its own tags as part of a text, so only the text's start can get a space.
        for whole in parts:
            for part in split(whole, self._patterns(markers), self._listed) if isinstance(whole, str) else [whole]:
                if isinstance(part, int) and part not in self._own_tags:
                    ids.append(part)
                    in_text = False
                    continue
                spaced = not in_text and (self._legacy or not (ids or str(part).startswith(" ")))
                in_text = True
                if isinstance(part, int):
                    ids += [*self._first_space, part] if spaced else [part]
                    continue
                new = (self._library if spaced else self._spaceless).encode(part)
                ids += replaced(new, self._spelt_out(new, part, markers, self._spaceless.encode))
        return ids

    def _pattern(self, markers: frozenset[str]) -> re.Pattern[str]:
        """A pattern for the added tokens that count wherever they stand."""
        return any_of(self._listed.keys() - markers - self.special.keys())
