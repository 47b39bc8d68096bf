"""A model's tokenizer, wherever its container keeps it."""

from collections.abc import Sequence
from pathlib import Path

from cogmill.formats import gguf
from cogmill.formats.files import kind_of
from cogmill.text.tokenizers.base import Tokenizer
from cogmill.text.tokenizers.folder import load_tokenizer
from cogmill.text.tokenizers.gguf_vocabulary import GgufTokenizer


def open_tokenizer(folder: Path, files: Sequence[Path]) -> Tokenizer:
    """A GGUF file has its own, and whatever lies beside it may belong to another model."""
    return GgufTokenizer(gguf.read_header(files[0])) if kind_of(files[0]) == "gguf" else load_tokenizer(folder)
