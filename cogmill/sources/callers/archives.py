"""Keeping a caller's archive within its caps as it is unpacked.

`tarfile` and `zipfile` read into memory whatever a header or a list of members claims to need, before they yield a
member that could be counted. So they read through a meter.
"""

import os
import zipfile
from collections.abc import Callable
from pathlib import PurePosixPath
from tarfile import TarInfo
from typing import IO, cast

from cogmill.errors import ModelError, brief
from cogmill.sources.callers import caps
from cogmill.sources.unpack import BLOCK, Guard

_TAR_HEADER_BYTES = 8192  # some releases of Python take quadratic time over one


class CappedArchive(Guard):
    def __init__(self, name: str, reserve: Callable[[int], None], check: Callable[[], None]) -> None:
        """`reserve` is told of each file's size before it is written. `check` raises when it is time to stop."""
        self._name, self._reserve, self._check = name, reserve, check
        self._members = self._bytes = self._header_bytes = 0
        self._content = 0  # what is still to be read of the tar member that was admitted last

    def zip_file(self, file: IO[bytes]) -> IO[bytes]:
        return cast(IO[bytes], _Metered(file, self._read_zip))

    def tar_stream(self, stream: IO[bytes]) -> IO[bytes]:
        return cast(IO[bytes], _Metered(stream, self._read_tar))

    def admit(self, member: zipfile.ZipInfo | TarInfo) -> None:
        if isinstance(member, TarInfo):
            name, size = member.name, member.size if member.isfile() else 0
            if member.issparse() or member.size < 0:
                raise ModelError(f"{self._name}: {brief(name)} is not a plain file")
            self._content = size
        else:
            name, size = member.filename.replace("\\", "/"), member.file_size
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others inflate unbounded
                raise ModelError(f"{self._name}: {brief(name)} should be stored or deflated, as `zip` does by default")
        self._members, self._bytes = self._members + 1, self._bytes + size
        caps.check(self._members, caps.MEMBERS, "members", self._name)
        caps.check(len(PurePosixPath(name).parts), caps.DEPTH, "levels of folders", self._name)
        caps.check(self._bytes, caps.UNPACKED_BYTES, "bytes when unpacked", self._name)
        self._reserve(size)

    def _read_zip(self, size: int) -> None:
        """Content is read in blocks, and the list of members in one piece. -1 is for the last 64 KiB."""
        self._check()
        if size > BLOCK:
            raise ModelError(f"{self._name} has a list of {size:,} bytes; the limit is {caps.MEMBERS:,} members")

    def _read_tar(self, size: int) -> None:
        self._check()
        if 0 <= size <= self._content:
            self._content -= size
            return
        self._header_bytes += size
        if not 0 <= size <= _TAR_HEADER_BYTES or self._header_bytes > caps.TEXT_BYTES:
            raise ModelError(
                f"{self._name} has too much besides its files; the limit is {_TAR_HEADER_BYTES:,} bytes in one header, "
                f"and {caps.TEXT_BYTES:,} in all headers and padding"
            )


class _Metered:
    """As much of a file as the two libraries use."""

    def __init__(self, file: IO[bytes], before_read: Callable[[int], None]) -> None:
        self._file, self._before_read = file, before_read

    def read(self, size: int = -1) -> bytes:
        self._before_read(size)
        return self._file.read(size)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def seekable(self) -> bool:
        return True
