"""The disk cache of callers' adapters. It has a size limit, and any number of threads and processes may share it.

Each entry is a folder, and whoever uses one holds a shared lock on it. Only a folder that nobody has locked is removed.
The kernel drops the locks of a process that is killed, so what that leaves is swept like anything else. A folder's name
is hidden until it is whole, and again while it is removed. It then begins with its source's key. When a source's
content changes, the old folder loses its mark, and so is found no more, but stays for as long as it is in use.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from cogmill.errors import BusyError
from cogmill.sources.callers import caps

_CHARGE = "charge"  # a file that holds the bytes for which its entry counts; its time is that of the last use
_MARK = "mark"  # a file that says which version of its source the entry holds
_MOST_ENTRIES = 4096  # making room lists them all


class Entry:
    """A folder that stays until `release`."""

    def __init__(self, path: Path, lock: int) -> None:
        self.path, self._lock = path, lock
        self.mark = ""
        self._used = self._reserved = 0

    def grow(self, size: int) -> None:
        """Makes room before `size` more bytes are written. It takes some to spare, so that most calls are quick."""
        self._used += size
        if self._used > self._reserved:
            self._reserved = self._used + caps.CACHE_BYTES // 512
            with _alone_in(self.path.parent):
                _make_room(self.path, self._reserved)
                (self.path / _CHARGE).write_text(str(self._reserved))

    def shrink(self) -> None:
        """After files have been removed."""
        self._used = self._reserved = sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())

    def publish(self, key: str, mark: str) -> None:
        """Makes this the entry that `key` finds, in place of any other."""
        self.shrink()
        self.mark = mark
        (self.path / _MARK).write_text(mark)
        with _alone_in(self.path.parent):
            (self.path / _CHARGE).write_text(str(max(self._used, caps.CACHE_BYTES // _MOST_ENTRIES)))
            _touch(self.path)
            others = _versions(self.path.parent, key)
            self.path = self.path.rename(self.path.with_name(f"{key}_{secrets.token_hex(8)}"))
            for other in others:
                _retire(other)

    def share(self) -> "Entry":
        """The same folder, to be released on its own."""
        return Entry(self.path, _lock(self.path, fcntl.LOCK_SH))

    def release(self, *, discard: bool = False) -> None:
        _unlock(self._lock)
        if discard or self.path.name.startswith("."):
            with contextlib.suppress(OSError), _alone_in(self.path.parent):
                _retire(self.path)


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, key: str) -> Entry | None:
        for path in _versions(self.root, key):
            try:
                entry = Entry(path, _lock(path, fcntl.LOCK_SH | fcntl.LOCK_NB))
            except (FileNotFoundError, BlockingIOError):  # gone, or on its way out
                continue
            with contextlib.suppress(FileNotFoundError):  # it was replaced, or removed just before it was locked
                entry.mark = (path / _MARK).read_text()
                with contextlib.suppress(OSError):  # a cache that is read-only still serves
                    _touch(path)
                return entry
            entry.release()
        return None

    def begin(self) -> Entry:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _alone_in(self.root):  # or it could be swept before it is locked
            (path := _hidden(self.root)).mkdir()
            return Entry(path, _lock(path, fcntl.LOCK_SH))


def _versions(root: Path, key: str) -> list[Path]:
    return list(root.glob(f"{key}_*"))


def _retire(path: Path) -> None:
    """Nobody finds it again. If it is in use, it goes when room is next needed."""
    (path / _MARK).unlink(missing_ok=True)
    _remove(path)


def _touch(path: Path) -> None:
    """The kernel's own stamps move in ticks of several milliseconds, which would leave uses in no order."""
    now = time.time_ns()
    os.utime(path / _CHARGE, ns=(now, now))


def _make_room(own: Path, size: int) -> None:
    """Sweeps what killed processes have left, and then the entries that have gone unused for longest."""
    others = []
    for path in own.parent.iterdir():
        if path != own and path.is_dir() and not (path.name.startswith(".") and _remove(path)):
            with contextlib.suppress(FileNotFoundError, ValueError):  # it has not begun to write
                others.append(((path / _CHARGE).stat().st_mtime_ns, int((path / _CHARGE).read_text()), path))
    excess = size + sum(charge for _, charge, _ in others) - caps.CACHE_BYTES
    for _, charge, path in sorted(others):
        if excess > 0 and _remove(path):
            excess -= charge
    if excess > 0:
        raise BusyError(f"Adapters that are in use fill their cache of {caps.CACHE_BYTES:,} bytes; try again later")


def _remove(path: Path) -> bool:
    """Unless it is in use."""
    try:
        lock = _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    try:
        shutil.rmtree(path.rename(_hidden(path.parent)))
    finally:
        _unlock(lock)
    return True


def _hidden(root: Path) -> Path:
    return root / f".{secrets.token_hex(8)}"


@contextlib.contextmanager
def _alone_in(root: Path) -> Iterator[None]:
    """For changes to the entries' names and charges. Finding an entry does not wait for it."""
    lock = _lock(root, fcntl.LOCK_EX)
    try:
        yield
    finally:
        _unlock(lock)


def _lock(folder: Path, how: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough while a child that is being started has a copy
    os.close(descriptor)
