"""Callers' adapters as folders: each version is fetched once, however many ask for it at once."""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants

from cogmill.errors import CogmillError, InputError, ModelError, printable
from cogmill.options import LoadOptions, cache_home
from cogmill.sources.callers import contents
from cogmill.sources.callers.sources import FRESH_SECONDS, Archive, GoneError, HubId
from cogmill.sources.callers.store import Entry, Store
from cogmill.sources.callers.transfer import Transfer
from cogmill.sources.retry import LONGEST_WAIT, TransientError
from cogmill.sources.validators import ANSWER_SECONDS

log = logging.getLogger(__name__)
T = TypeVar("T")

_POLL_SECONDS = 0.03
_FOLDER = "adapter"  # in an entry


@dataclass
class _Download:
    transfer: Transfer
    outcome: Future[Entry] = field(default_factory=Future)
    waiters: int = 0


class Downloads:
    """Each download has a thread of its own, so it outlives a caller who leaves, and stops when the last one does."""

    def __init__(self, options: LoadOptions) -> None:
        self._hosts, self._offline = options.lora_hosts, options.local_files_only
        self._store = Store(Path(options.cache_dir or cache_home()).expanduser().resolve() / "callers")
        self._lock = threading.Lock()
        self._running: dict[Archive | HubId, _Download] = {}
        self._fresh_until: dict[Archive | HubId, float] = {}  # until then, the stored copy is used unasked

    @contextmanager
    def opened(
        self, source: Archive | HubId, use: Callable[[Path], AbstractContextManager[T]], poll: Callable[[], None]
    ) -> Iterator[T]:
        """Enters `use(folder)`. The folder stays for the block, and is dropped from the cache if `use` refuses it.

        `poll` is called now and then during a download, and raises to leave it.
        """
        with self._without_paths(source), ExitStack() as stack:
            entry, refused = self._entry(source, poll), False
            stack.callback(lambda: entry.release(discard=refused))
            try:
                value = stack.enter_context(use(entry.path / _FOLDER))
            except (InputError, ModelError):
                refused = True
                raise
            yield value

    @contextmanager
    def _without_paths(self, source: Archive | HubId) -> Iterator[None]:
        """The readers of files name them by their paths, and the caller knows them by their source."""
        try:
            yield
        except CogmillError as error:
            folder = rf"{re.escape(printable(str(self._store.root)))}/[.\w]+/{_FOLDER}(/?)"
            error.args = (re.sub(folder, lambda found: f"{source}: " if found[1] else str(source), str(error)),)
            raise

    def _entry(self, source: Archive | HubId, poll: Callable[[], None]) -> Entry:
        try:
            return self._cached(source) or self._awaited(source, poll)
        except OSError as error:
            raise ModelError(f"{source} could not be stored ({error.strerror})") from None

    def _cached(self, source: Archive | HubId) -> Entry | None:
        """The stored copy, if its server need not be asked about it, or may not be."""
        if self._is_offline(source) or time.monotonic() < self._fresh_until.get(source, 0):
            return self._store.find(_key(source))
        return None

    def _is_offline(self, source: Archive | HubId) -> bool:
        return self._offline or (isinstance(source, HubId) and constants.HF_HUB_OFFLINE)

    def _awaited(self, source: Archive | HubId, poll: Callable[[], None]) -> Entry:
        if self._is_offline(source):
            raise ModelError(f"{source} cannot be fetched: local_files_only or HF_HUB_OFFLINE is on")
        with self._lock:
            if (download := self._running.get(source)) is None:
                download = _Download(Transfer(str(source), self._hosts))
                threading.Thread(target=self._run, args=(source, download), name="download", daemon=True).start()
                self._running[source] = download
            download.waiters += 1
        try:
            while not wait([download.outcome], _POLL_SECONDS).done:
                poll()
                download.transfer.check()  # its own thread may be stuck in a read
            return download.outcome.result().share()
        finally:
            with self._lock:
                download.waiters -= 1
                if last := not download.waiters:
                    del self._running[source]
            if last:
                download.transfer.abort()
                download.outcome.add_done_callback(_release)

    def _run(self, source: Archive | HubId, download: _Download) -> None:
        try:
            download.outcome.set_result(self._fetched(source, download.transfer))
        except Exception as error:
            download.outcome.set_exception(error)

    def _fetched(self, source: Archive | HubId, transfer: Transfer) -> Entry:
        if (stored := self._store.find(_key(source))) is not None:
            try:
                if self._still_serves(stored, source, transfer):
                    return stored
            except Exception as error:
                stored.release(discard=isinstance(error, GoneError))
                raise
            stored.release()
        entry = self._store.begin()
        try:
            (folder := entry.path / _FOLDER).mkdir()
            version = source.fill(folder, entry, transfer)
            contents.make_safetensors(folder, entry.grow)
            entry.publish(_key(source), version.mark)
        except Exception:
            entry.release()
            raise
        self._keep_fresh(source, version.fresh_for)
        return entry

    def _still_serves(self, stored: Entry, source: Archive | HubId, transfer: Transfer) -> bool:
        """Whether the server says that the stored copy is current, or cannot say."""
        began = time.monotonic()
        try:
            version = source.confirm(stored.mark, transfer)
        except GoneError:
            raise
        except ModelError as error:
            transfer.check()
            log.info("%s. Using an earlier download.", error)
            if time.monotonic() - began >= ANSWER_SECONDS:  # the next callers are spared that wait
                self._keep_fresh(source, FRESH_SECONDS)
            elif isinstance(error, TransientError):
                self._keep_fresh(source, min(error.wait, LONGEST_WAIT))
            return True
        if version is not None:
            self._keep_fresh(source, version.fresh_for)
        return version is not None

    def _keep_fresh(self, source: Archive | HubId, seconds: float) -> None:
        now = time.monotonic()
        with self._lock:
            fresh = {other: until for other, until in self._fresh_until.items() if now < until}
            self._fresh_until = fresh | {source: now + seconds}


def _release(outcome: Future[Entry]) -> None:
    if outcome.exception() is None:
        outcome.result().release()


def _key(source: Archive | HubId) -> str:
    return hashlib.sha256(source.identity.encode()).hexdigest()
