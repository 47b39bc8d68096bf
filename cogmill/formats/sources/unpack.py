"""Tar and zip archives: telling one from a model's own file, and unpacking it with every check that it carries."""

import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Generator
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, Self

from cogmill.errors import ModelError, brief
from cogmill.formats.files import first_bytes

SUFFIX = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2|txz|zip)$", re.IGNORECASE)

_ZIP = b"PK\x03\x04"
_COMPRESSED = (b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ")
# zipfile raises RuntimeError for a password or a method that it lacks, and ValueError for a damaged name or offset.
_FAULTS = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, RuntimeError, ValueError),
)


class _Member(NamedTuple):
    name: str
    size: int
    content: IO[bytes] | None  # None for a link or a device


def is_archive(file: Path) -> bool:
    start = first_bytes(file, 512)
    if start[:4] == b"GGUF" or start[8:9] == b"{":  # a safetensors file begins with a length, which can spell anything
        return False
    if start.startswith(_ZIP):
        try:
            return not _is_pickle(file)
        except _FAULTS:  # damaged, so only its name can tell which reader should say so
            return SUFFIX.search(file.name) is not None
    return start.startswith(_COMPRESSED) or start[257:262] == b"ustar" or SUFFIX.search(file.name) is not None


def unpack(file: Path, folder: Path, source: str) -> None:
    """`folder` appears only if the whole archive is sound. `source` is its name in messages."""
    staging = folder.with_suffix(".unpacking")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir()
        with file.open("rb") as opened:
            zipped = opened.read(4) == _ZIP
        if zipped and _is_pickle(file):
            raise ModelError(f"{source} is a PyTorch file, not an archive: pack it with its config in a tar or a zip")
        with closing(_zip_members(file) if zipped else _tar_members(file)) as members:
            for member in members:
                _write(member, staging, source)
        staging.rename(folder)
    except _FAULTS as error:
        reason = brief(str(error).partition("\n")[0] or type(error).__name__)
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
        shutil.copyfileobj(member.content, out, 2**20)


def _is_pickle(file: Path) -> bool:
    """`torch.save` writes a zip too."""
    with zipfile.ZipFile(file) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
    return "data.pkl" in names and not names.isdisjoint({"version", ".data/version"})


def _zip_members(file: Path) -> Generator[_Member, None, None]:
    with zipfile.ZipFile(file) as archive:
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


def _tar_members(file: Path) -> Generator[_Member, None, None]:
    with tarfile.open(file, tarinfo=_StrictHeader) as archive:
        for info in archive:
            if not info.isdir():
                yield _Member(info.name, info.size, archive.extractfile(info) if info.isfile() else None)
        while block := archive.fileobj.read(2**20):  # a compressed stream has its checksum at the very end
            if block.strip(b"\0"):
                raise tarfile.ReadError("there is data after its end")
