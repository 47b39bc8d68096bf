"""Weights as the URL of a tar archive, the way Replicate passes them in COG_WEIGHTS."""

import hashlib
import json
import shutil
import tarfile
import time
import zlib
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qsl, urlsplit

import requests
from filelock import FileLock

from cogmill.errors import ModelError, brief
from cogmill.options import cache_home
from cogmill.progress import progress

_PAUSES = (0.5, 1, 2, 4)  # seconds before each further try that follows no progress
_SIGNATURE_PARTS = ("x-amz-", "x-goog-", "sig", "expires", "policy", "key-pair-id", "token", "awsaccesskeyid")


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def public(url: str) -> str:
    """A URL without its credentials and query, fit for a log."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def fetch(url: str, cache_dir: str | None, *, offline: bool = False) -> Path:
    """The unpacked archive. Its folder appears only when it is whole, and is used again from then on."""
    query = [pair for pair in parse_qsl(urlsplit(url).query) if not pair[0].lower().startswith(_SIGNATURE_PARTS)]
    root = Path(cache_dir or cache_home()).expanduser() / "archives"
    folder = root / hashlib.sha256(json.dumps([public(url), query]).encode()).hexdigest()[:32]
    if not folder.exists():
        if offline:
            raise ModelError(f"{public(url)} is not among the downloads, and local_files_only is on")
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _download(url, folder.with_suffix(".partial"))
                _unpack(folder.with_suffix(".partial"), folder, public(url))
    while len(entries := [p for p in folder.iterdir() if not p.name.startswith(".")]) == 1 and entries[0].is_dir():
        folder = entries[0]
    return folder


def _download(url: str, file: Path) -> None:
    file.touch()
    failures, furthest = 0, file.stat().st_size
    while True:
        try:
            return _resume(url, file)
        except requests.RequestException as error:
            failures = 0 if file.stat().st_size > furthest else failures + 1
            furthest = max(furthest, file.stat().st_size)
            if failures >= len(_PAUSES):
                reason = type(error).__name__
                raise ModelError(f"{public(url)} could not be downloaded ({reason}); run again to resume") from None
            time.sleep(_PAUSES[failures])


def _resume(url: str, file: Path) -> None:
    """Append the rest of the archive, or start again if the server's copy is no longer the one we began."""
    stamp, size = file.with_suffix(".stamp"), file.stat().st_size
    headers = {"Accept-Encoding": "identity"}
    if size and stamp.exists() and (version := stamp.read_text()):
        headers |= {"Range": f"bytes={size}-", "If-Range": version}
    with requests.get(url, headers=headers, stream=True, timeout=60) as reply:
        if reply.status_code == 416:  # nothing is left to send
            return
        if 400 <= reply.status_code < 500 and reply.status_code not in (408, 429):
            raise ModelError(f"{public(url)} answered HTTP {reply.status_code}; check the URL and its expiry")
        reply.raise_for_status()
        length = reply.headers.get("Content-Length", "")
        bar = progress("Downloading", int(length) if length.isdigit() else None, in_bytes=True)
        with file.open("ab" if reply.status_code == 206 else "wb") as out, bar as advance:
            stamp.write_text(reply.headers.get("ETag") or reply.headers.get("Last-Modified") or "")
            for block in reply.iter_content(2**18):
                advance(out.write(block))


def _unpack(file: Path, folder: Path, url: str) -> None:
    staging = folder.with_suffix(".unpacking")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        with tarfile.open(file) as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                if not (member.isfile() or member.isdir()) or path.is_absolute() or ".." in path.parts:
                    raise ModelError(f"{url}: {brief(member.name)} is not a plain file inside the archive's folder")
                if member.size > shutil.disk_usage(staging).free:
                    raise ModelError(f"{url}: {brief(member.name)} has {member.size:,} bytes, more than the disk has")
                archive.extract(member, staging, filter="data")
        staging.rename(folder)
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise ModelError(f"{url} could not be unpacked as a tar archive: {str(error).splitlines()[0]}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        file.unlink()
        file.with_suffix(".stamp").unlink(missing_ok=True)
