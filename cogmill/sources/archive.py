"""Weights in an archive: a local file, or a URL such as Replicate passes in COG_WEIGHTS.

A download is unpacked into a folder that is named for its content, and never changed or removed, since a running model
may read it again. A small record for each URL says which content it last gave.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
from filelock import FileLock
from pydantic import BaseModel, ValidationError
from urllib3.exceptions import HTTPError
from urllib3.util import Retry

from cogmill.errors import ModelError, brief
from cogmill.options import cache_home
from cogmill.progress import progress
from cogmill.sources.retry import TransientError, asked_wait, busy_reason, is_transient, retried
from cogmill.sources.signed_urls import public, unsigned
from cogmill.sources.unpack import unpack
from cogmill.sources.validators import ANSWER_SECONDS, Validators

log = logging.getLogger(__name__)

_RETRY = Retry(total=3, backoff_factor=1)  # further tries that follow no progress
_SILENT_SECONDS = 60


class _Record(BaseModel):
    """What a URL gave when it was last downloaded."""

    validators: Validators
    folder: str


def fetch(url: str, cache_dir: str | None, *, offline: bool = False) -> Path:
    """The unpacked archive. A stored copy serves if the server says that it is current, or cannot say."""
    shown, record_file = public(url), _folder([unsigned(url)], cache_dir).with_suffix(".json")
    stored = _read_record(record_file)
    if stored is None and offline:
        raise ModelError(f"{shown} is not among the downloads, and local_files_only is on")
    if stored is not None and (offline or _still_serves(stored, url)):
        return _innermost(record_file.with_name(stored.folder))
    with _locked(record_file):
        record = _read_record(record_file)
        if record is None or record == stored:  # otherwise another process has just downloaded it
            record = _download(url, record_file)
    return _innermost(record_file.with_name(record.folder))


def unpacked(file: Path, cache_dir: str | None) -> Path:
    """`fetch` for a local archive, which is unpacked again when it changes."""
    facts = file.stat()
    folder = _folder([str(file.resolve()), facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns], cache_dir)
    _unpack_once(file, folder, str(file))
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


def _unpack_once(file: Path, folder: Path, source: str) -> None:
    if not folder.exists():
        with _locked(folder):
            if not folder.exists():
                unpack(file, folder, source)


def _read_record(file: Path) -> _Record | None:
    with suppress(OSError, ValidationError):
        record = _Record.model_validate_json(file.read_bytes())
        if file.with_name(record.folder).is_dir():
            return record
    return None


def _still_serves(record: _Record, url: str) -> bool:
    try:
        with _get(url, record.validators.conditions, ANSWER_SECONDS) as reply:
            return record.validators.still_hold(reply.status_code, Validators.of(reply.url, reply.headers))
    except ModelError as error:
        log.warning("%s. Using an earlier download.", error)
        return True


def _download(url: str, record_file: Path) -> _Record:
    partial = _PartialFile(url, record_file.with_suffix(".partial"))
    try:
        record = retried(partial.resume, _RETRY)
    except TransientError as error:
        raise ModelError(f"{error}; run again to resume") from None
    try:
        _unpack_once(partial.file, record_file.with_name(record.folder), public(url))
    finally:
        partial.remove()
    (fresh := record_file.with_suffix(".fresh")).write_text(record.model_dump_json())
    fresh.replace(record_file)
    return record


class _PartialFile:
    """A download in progress, which a later process can take up."""

    def __init__(self, url: str, file: Path) -> None:
        file.touch()
        self.file, self._url, self._stamp = file, url, file.with_suffix(".stamp")
        self._furthest = file.stat().st_size

    def resume(self) -> _Record:
        """Append the rest of the archive, or start again if the server's copy is no longer the one we began."""
        try:
            return self._append()
        except TransientError as error:
            size = self.file.stat().st_size
            error.progressed, self._furthest = size > self._furthest, max(size, self._furthest)
            raise

    def remove(self) -> None:
        self.file.unlink()
        self._stamp.unlink(missing_ok=True)

    def _append(self) -> _Record:
        begun, size, headers = self._begun(), self.file.stat().st_size, {}
        if size and begun is not None and (version := begun.etag or begun.modified):
            headers = {"Range": f"bytes={size - 1}-", "If-Range": version}  # from the last byte, so it is never empty
        with _get(self._url, headers, _SILENT_SECONDS) as reply, self.file.open("r+b") as out:
            now = Validators.of(reply.url, reply.headers)
            if reply.status_code == 200:
                out.truncate(0)
                begun = now
                self._stamp.write_text(begun.model_dump_json())
            elif (
                reply.status_code == 206 and begun is not None and (now.etag or now.modified) == headers.get("If-Range")
            ):
                out.truncate(size - 1)
            else:  # the server ignores If-Range
                self._stamp.unlink(missing_ok=True)
                raise TransientError(f"{public(self._url)} could not be resumed (HTTP {reply.status_code})")
            digest, length = hashlib.file_digest(out, "sha256"), reply.headers.get("Content-Length", "")
            with progress("Downloading", int(length) if length.isdecimal() else None, in_bytes=True) as advance:
                for block in reply.iter_content(2**18):
                    digest.update(block)
                    advance(out.write(block))
        return _Record(validators=begun, folder=digest.hexdigest()[:32])

    def _begun(self) -> Validators | None:
        with suppress(FileNotFoundError, ValidationError):
            return Validators.model_validate_json(self._stamp.read_bytes())
        return None


@contextmanager
def _get(url: str, headers: Mapping[str, str], timeout: float) -> Iterator[requests.Response]:
    """A reply whose body is still to be read. The libraries' errors quote the URL, so only their kind is passed on."""
    shown = public(url)
    try:
        with requests.get(
            url, headers={"Accept-Encoding": "identity", **headers}, stream=True, timeout=timeout
        ) as reply:
            if is_transient(reply.status_code):
                wait = asked_wait(reply.headers)
                raise TransientError(f"{shown} could not be downloaded ({busy_reason(reply.status_code, wait)})", wait)
            if not reply.ok and reply.status_code != 416:  # which refuses only a range
                raise ModelError(f"{shown} answered HTTP {reply.status_code}; check the URL and its expiry")
            yield reply
    except ValueError as error:  # the URL, or the one that it redirects to, cannot be used
        raise ModelError(f"{shown} could not be downloaded ({type(error).__name__}); check the URL") from None
    except (requests.RequestException, HTTPError) as error:
        raise TransientError(f"{shown} could not be downloaded ({type(error).__name__})") from None
