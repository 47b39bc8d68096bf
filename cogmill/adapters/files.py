"""An adapter's files and their digest, which is its identity. Its name and its place only lead to it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cogmill.errors import ModelError
from cogmill.formats.identity import Stamp, content_files, sha256_of, stamps_of
from cogmill.formats.peft.adapter import WEIGHT_FILES


class AdapterFiles:
    """One copy of an adapter. Making this record hashes the files, which nothing else needs to do."""

    def __init__(self, path: Path) -> None:
        self.path, self.location = path, path.absolute()  # as it was given, and as it can be found again
        self._stamps = adapter_stamps(self.location)
        with _readable():
            self.digests = {role: sha256_of(stamp.path) for role, stamp in self._stamps.items()}
        self.digest = hashlib.sha256(repr(self.digests).encode()).digest()

    @property
    def unchanged(self) -> bool:
        return adapter_stamps(self.location) == self._stamps

    def check_unchanged(self) -> None:
        """Call this after reading them. If they have changed, what was read may not be what the digest names."""
        if not self.unchanged:
            raise ModelError(f"{self.path} changed while it was read; try again once it has been written")


def adapter_stamps(path: Path) -> dict[str, Stamp]:
    """The stamps of an adapter's files, with the weights first. `path` is its folder or its weights."""
    with _readable():
        if not path.is_dir():
            return stamps_of(content_files([path], path.parent))
        weights = [path / name for name in WEIGHT_FILES if (path / name).exists()]
        return stamps_of(content_files(weights, path)) if weights else {}


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"{error.filename} cannot be read: {error.strerror}") from None
