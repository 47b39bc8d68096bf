"""The packed adapters by digest, as far as host memory has room for them, and the files that hold each."""

import threading
from collections import OrderedDict
from weakref import WeakSet, WeakValueDictionary

from cogmill.adapters.files import AdapterFiles
from cogmill.adapters.pool import Lora
from cogmill.errors import BusyError
from cogmill.kernels.lora_layout import UNIT


class Registry:
    """Adapters of the same content are one, whatever their names. Any thread may call the registry.

    Its adapters are not pinned: PyTorch rounds pinned memory up to a power of two and keeps it once it is freed, so no
    limit would hold.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._alive: WeakValueDictionary[bytes, Lora] = WeakValueDictionary()
        self._kept: OrderedDict[bytes, Lora] = OrderedDict()  # least recently used first
        self._copies: WeakSet[AdapterFiles] = WeakSet()

    @property
    def used(self) -> int:
        """The bytes of host memory that adapters take now."""
        with self._lock:
            return self._used()

    def find(self, digest: bytes) -> Lora | None:
        with self._lock:
            if digest in self._kept:
                self._kept.move_to_end(digest)
            return self._alive.get(digest)

    def copies(self, digest: bytes) -> list[AdapterFiles]:
        with self._lock:
            return [files for files in self._copies if files.digest == digest]

    def make_room(self, size: int) -> None:
        with self._lock:
            if not self._trim(self._limit - size):
                raise BusyError(
                    f"waiting requests' adapters fill the {self._limit // 2**20:,} MiB of host memory that adapters "
                    "may take; try again later"
                )

    def add(self, lora: Lora, files: AdapterFiles) -> None:
        with self._lock:
            lora.wanted = True
            self._copies.add(files)
        self.keep(lora)

    def keep(self, lora: Lora) -> None:
        """Hold an adapter as the most recently used, unless it has been forgotten."""
        with self._lock:
            self._alive[lora.digest] = lora
            if lora.wanted:
                self._kept[lora.digest] = lora
                self._kept.move_to_end(lora.digest)
                self._trim(self._limit)

    def forget(self, digest: bytes) -> None:
        """Let an adapter go once its requests have ended."""
        with self._lock:
            if (lora := self._alive.get(digest)) is not None:
                lora.wanted = False
            self._kept.pop(digest, None)

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()

    def _trim(self, limit: int) -> bool:
        while (over := self._used() > limit) and self._kept:
            self._kept.popitem(last=False)
        return not over

    def _used(self) -> int:
        return sum(lora.size * UNIT for lora in self._alive.values() if lora.packed is not None)
