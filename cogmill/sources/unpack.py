"""Tar and zip archives: telling one from a model's own file, and unpacking it with every check that it carries."""

import bz2
import gzip
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, Self

from cogmill.errors import ModelError, brief
from cogmill.formats.files import first_bytes

SUFFIX = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2|txz|zip)$", re.IGNORECASE)
BLOCK = 2**20  # the most of a member's content that is read at once

_ZIP = b"PK\x03\x04"
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x5d\x00\x00": lzma.open,
}
# zipfile raises RuntimeError for a password or a method that it lacks, and ValueError for a damaged name or offset.
_FAULTS = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, RuntimeError, ValueError),
)


class _Member(NamedTuple):
    name: str
    size: int
    content: IO[bytes] | None  # None for a link or a device


class Guard:
    """Sees what is read of an archive, and raises to refuse it. This one, for the operator's, lets all of it pass."""

    def zip_file(self, file: IO[bytes]) -> IO[bytes]:
        return file

    def tar_stream(self, stream: IO[bytes]) -> IO[bytes]:
        """The stream is past any compression."""
        return stream

    def admit(self, member: zipfile.ZipInfo | tarfile.TarInfo) -> None:
        """Called before the member's content is read. Folders are members too."""


def is_archive(file: Path) -> bool:
    start = first_bytes(file, 512)
    if start[:4] == b"GGUF" or start[8:9] == b"{":  # a safetensors file begins with a length, which can spell anything
        return False
    if start.startswith(_ZIP):
        try:
            with zipfile.ZipFile(file) as archive:
                return not _is_pickle(archive)
        except _FAULTS:  # damaged, so only its name can tell which reader should say so
            return SUFFIX.search(file.name) is not None
    return start.startswith(tuple(_COMPRESSED)) or _is_tar(start) or SUFFIX.search(file.name) is not None


def unpack(file: Path, folder: Path, source: str, guard: Guard | None = None) -> None:
    """`folder` appears only if the whole archive is sound. `source` is its name in messages."""
    staging = folder.with_suffix(".unpacking")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir()
        with file.open("rb") as opened:
            start, guard = opened.peek(512), guard or Guard()
            members = _zip_members(opened, guard, source) if start[:4] == _ZIP else _tar_members(opened, start, guard)
            with closing(members):
                for member in members:
                    _write(member, staging, source)
        staging.rename(folder)
    except _FAULTS as error:
        reason = brief(getattr(error, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__)
        raise ModelError(f"{source} could not be unpacked as a tar or zip archive ({reason}); is it whole?") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write(member: _Member, folder: Path, source: str) -> None:
    path = PurePosixPath(member.name)
    if member.content is None or path.is_absolute() or ".." in path.parts:
        raise ModelError(f"{source}: {brief(member.name)} is not a plain file inside the archive's folder")
    if member.size > shutil.disk_usage(folder).free:
        raise ModelError(f"{source}: {brief(member.name)} has {member.size:,} bytes, more than the disk has")
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    with (folder / path).open("wb") as out:
        shutil.copyfileobj(member.content, out, BLOCK)


def _is_tar(start: bytes) -> bool:
    return start[257:262] == b"ustar"


def _is_pickle(archive: zipfile.ZipFile) -> bool:
    """`torch.save` writes a zip too."""
    names = {name.partition("/")[2] for name in archive.namelist()}
    return "data.pkl" in names and not names.isdisjoint({"version", ".data/version"})


def _zip_members(file: IO[bytes], guard: Guard, source: str) -> Generator[_Member, None, None]:
    with zipfile.ZipFile(guard.zip_file(file)) as archive:
        if _is_pickle(archive):
            raise ModelError(f"{source} is a PyTorch file, not an archive: pack it with its config in a tar or a zip")
        for info in archive.infolist():  # all of them first, so that a refusal comes before any work
            guard.admit(info)
        for info in archive.infolist():
            if b"PK\x01\x02" in info.comment:  # a damaged length has swallowed the entries after it
                raise zipfile.BadZipFile("its list of files is damaged")
            name = info.filename.replace("\\", "/")  # as Windows PowerShell writes it
            with archive.open(info) as content:  # which checks the name now, and the CRC at the last byte
                if not name.endswith("/"):
                    yield _Member(name, info.file_size, None if stat.S_ISLNK(info.external_attr >> 16) else content)


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a missing or damaged header for the end of the archive. Only a block of zeros is that."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError:
            raise tarfile.ReadError("a header is damaged or missing") from None


def _tar_members(file: IO[bytes], start: bytes, guard: Guard) -> Generator[_Member, None, None]:
    opener = next((opener for magic, opener in _COMPRESSED.items() if start.startswith(magic)), None)
    with (
        file if opener is None or _is_tar(start) else opener(file) as stream,
        tarfile.open(fileobj=guard.tar_stream(stream), mode="r:", tarinfo=_StrictHeader) as archive,
    ):
        for info in archive:
            guard.admit(info)
            if not info.isdir():
                yield _Member(info.name, info.size, archive.extractfile(info) if info.isfile() else None)
        while block := archive.fileobj.read(2**13):  # a compressed stream has its checksum at the very end
            if block.strip(b"\0"):
                raise tarfile.ReadError("there is data after its end")
