"""Weights in an archive: a local file, or a URL such as Replicate passes in COG_WEIGHTS."""

import hashlib
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import requests
from filelock import FileLock

from cogmill.errors import ModelError, brief
from cogmill.formats.sources.retry import LONGEST_WAIT, asked_wait
from cogmill.formats.sources.unpack import unpack
from cogmill.options import cache_home
from cogmill.progress import progress

_PAUSES = (0.5, 1, 2, 4)  # seconds before each further try that follows no progress
# The fields of a query that grant access and do not say which file it is: S3's, Google's and CloudFront's.
_SIGNATURE = re.compile(
    r"(x-amz|x-goog|sig|signature|expires|policy|key-pair-id|token|awsaccesskeyid)([-_].*)?", re.IGNORECASE
)
# Those of an Azure SAS. They are so short that they count only beside its `sig`.
_SAS = re.compile(r"s(v|s|rt|p|e|t|pr|ip|r|i|dd|es)|sk(oid|tid|t|e|s|v|dutid)|s(a|u|du)oid|scid|rsc[cdelt]")


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def public(url: str) -> str:
    """A URL without its credentials and query, fit for a log."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ModelError("the URL's host is not valid") from None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def fetch(url: str, cache_dir: str | None, *, offline: bool = False) -> Path:
    """The unpacked archive. Its folder appears only when it is whole, and is used again from then on."""
    shown, pairs = public(url), parse_qsl(urlsplit(url).query)
    query = [pair for pair in pairs if not _SIGNATURE.fullmatch(pair[0])]
    folder = _folder([shown, query], cache_dir)
    if "sig" in dict(pairs) and not folder.exists():  # a folder under the whole SAS still serves
        folder = _folder([shown, [pair for pair in query if not _SAS.fullmatch(pair[0])]], cache_dir)
    if not folder.exists():
        if offline:
            raise ModelError(f"{shown} is not among the downloads, and local_files_only is on")
        with _locked(folder):
            if not folder.exists():
                _download(url, file := folder.with_suffix(".partial"))
                try:
                    unpack(file, folder, shown)
                finally:
                    file.unlink()
                    file.with_suffix(".stamp").unlink(missing_ok=True)
    return _innermost(folder)


def unpacked(file: Path, cache_dir: str | None) -> Path:
    """`fetch` for a local archive, which is unpacked again when it changes."""
    facts = file.stat()
    folder = _folder([str(file.resolve()), facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns], cache_dir)
    if not folder.exists():
        with _locked(folder):
            if not folder.exists():
                unpack(file, folder, str(file))
    return _innermost(folder)


def adapter_in(folder: Path, source: str) -> Path | None:
    """The folder of an archive's adapter. A trainer may leave a README beside that, and checkpoints inside it."""
    configs = [path for path in folder.rglob("adapter_config.json") if path.is_file()]
    depth = min((len(path.parts) for path in configs), default=0)
    found = sorted(path.parent for path in configs if len(path.parts) == depth)
    if len(found) > 1:
        names = [str(path.relative_to(folder)) for path in found]
        raise ModelError(f"{source} holds several adapters, in {brief(names)}; pack one of them")
    return found[0] if found else None


def _folder(identity: list[object], cache_dir: str | None) -> Path:
    name = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    return Path(cache_dir or cache_home()).expanduser() / "archives" / name


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            yield
    except OSError as error:
        raise ModelError(f"{folder.parent} cannot be written ({error.strerror}); set cache_dir") from None


def _innermost(folder: Path) -> Path:
    entries = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    return _innermost(entries[0]) if len(entries) == 1 and entries[0].is_dir() else folder


def _download(url: str, file: Path) -> None:
    file.touch()
    failures, furthest = 0, file.stat().st_size
    while True:
        try:
            return _resume(url, file)
        except requests.RequestException as error:
            failures = 0 if file.stat().st_size > furthest else failures + 1
            furthest = max(furthest, file.stat().st_size)
            wait = 0 if error.response is None else asked_wait(error.response.headers)
            if failures >= len(_PAUSES) or wait > LONGEST_WAIT:
                reason = f"the server asks for a wait of {wait:,.0f} s" if wait else type(error).__name__
                raise ModelError(f"{public(url)} could not be downloaded ({reason}); run again to resume") from None
            time.sleep(max(wait, _PAUSES[failures]))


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
