"""Token ids to text, one token at a time."""

import codecs

from cogmill.text.tokenizers.base import Tokenizer


class Decoder:
    """A decoder gives whole characters only. It drops an unfinished one, and turns invalid bytes into U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, skip: int = 0, *, special: bool = False) -> None:
        """`skip` bytes are left out at the start. `special` prints special tokens."""
        self.piece = tokenizer.piece if special else tokenizer.printed
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._skip = skip

    def push(self, token: int) -> str:
        piece = self.piece(token)
        if self._skip:
            piece, self._skip = piece[self._skip :], max(0, self._skip - len(piece))
        return self._utf8.decode(piece)
