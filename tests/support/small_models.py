"""The small random models that other projects' tools wrote: see tests/fixtures/README.md."""

import shutil

from bench.synthetic import write_tokenizer
from support.pocket import FIXTURES

LIBRARY, LIBRARY_IDS = FIXTURES / "library-models", list(range(1, 25))
CONVERTED, CONVERTED_IDS = FIXTURES / "converted-models", list(range(300, 312))


def from_library(name, folder):
    """A copy with a tokenizer."""
    write_tokenizer(folder := shutil.copytree(LIBRARY / name, folder / name), 32)
    return folder
