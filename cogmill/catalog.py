"""The adapters that requests may name. Any thread may add, borrow or remove one."""

import copy
import hashlib
import re
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cogmill.batch.keys import adapter_files
from cogmill.errors import InputError, brief
from cogmill.prepare import Preparer
from cogmill.runtimes.base import Runtime, ServedModel
from cogmill.runtimes.loras import Loras
from cogmill.text.sandbox import Sandbox

_LISTED = 20  # names in an error
_REMEMBERED = 256  # borrowed adapters whose files need not be read again while they stay as they are
_NAME = re.compile(r"[^\x00-\x1f\x7f]{1,256}")
_BORROWED = "sha256:"


@dataclass(frozen=True)
class Entry:
    served: ServedModel
    preparer: Preparer
    path: Path = Path()
    identity: tuple[str, ...] = ()  # the digests of its files as they were loaded, under which answers are stored


class Catalog:
    def __init__(self, runtime: Runtime, loras: Loras) -> None:
        self._runtime, self._lock = runtime, threading.RLock()
        # A borrowed adapter may be a caller's, whose template must not keep the operator's waiting.
        self.sandboxes = self._sandbox, self._callers_sandbox = Sandbox(), Sandbox()
        base = runtime.served[None]
        self._base = Entry(base, Preparer(base.tokenizer, self._sandbox, runtime))
        # These two are replaced, and never changed, so that readers need no lock.
        self.named = {
            name: self._entry(runtime.served[name], path, self._sandbox) for name, path in loras.paths.items()
        }
        self.errors = loras.errors
        self._borrowed: dict[str, Entry] = {}
        self._borrowers: Counter[str] = Counter()
        self._remembered: OrderedDict[object, Entry] = OrderedDict()

    def __getitem__(self, name: str | None) -> Entry:
        if name is None:
            return self._base
        if entry := self.named.get(name) or self._borrowed.get(name):
            return entry
        if name in self.errors:
            raise InputError(f"lora={brief(name)} could not be loaded: {self.errors[name]}", "lora")
        names = list(self.named)
        listed = ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
        raise InputError(f"lora={brief(name)} is not loaded; the adapters are: {listed or 'none'}", "lora")

    def add(self, name: str, path: Path) -> None:
        entry = self._entry(self._runtime.read_lora(path), path, self._sandbox)
        with self._lock:
            old, self.named = self.named.get(name), self.named | {name: entry}
            self._retire(name, old)

    def remove(self, name: str) -> None:
        with self._lock:
            if (old := self.named.get(name)) is None and name not in self.errors:
                raise InputError(f"there is no adapter named {brief(name)} to remove", "lora")
            self.named = {other: entry for other, entry in self.named.items() if other != name}
            self._retire(name, old)

    @contextmanager
    def borrow(self, path: Path) -> Iterator[str]:
        stamp = [
            (str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file in adapter_files(path) for s in [file.stat()]
        ]
        entry = self._remembered.get(key := tuple(stamp))
        entry = entry or self._entry(self._runtime.read_lora(path), path, self._callers_sandbox)
        name = _BORROWED + hashlib.sha256(repr(entry.identity).encode()).hexdigest()[:32]
        with self._lock:
            self._remembered[key] = self._borrowed[name] = entry
            self._remembered.move_to_end(key)
            if len(self._remembered) > _REMEMBERED:
                self._remembered.popitem(last=False)
            self._borrowers[name] += 1
        try:
            yield name
        finally:
            with self._lock:
                self._borrowers[name] -= 1
                if not self._borrowers[name]:
                    del self._borrowers[name], self._borrowed[name]

    def snapshot(self) -> Self:
        """One in which each name keeps today's meaning, whatever is added or removed later."""
        return copy.copy(self)

    def _entry(self, served: ServedModel, path: Path, sandbox: Sandbox) -> Entry:
        identity = []
        for file in adapter_files(path):
            with file.open("rb") as content:
                identity.append(hashlib.file_digest(content, "sha256").hexdigest())
        shares = served.tokenizer is self._base.served.tokenizer
        preparer = self._base.preparer if shares else Preparer(served.tokenizer, sandbox, self._runtime)
        return Entry(served, preparer, path, tuple(identity))

    def _retire(self, name: str, old: Entry | None) -> None:
        self.errors = {other: error for other, error in self.errors.items() if other != name}
        if old is not None and all(entry.served.digest != old.served.digest for entry in self.named.values()):
            self._runtime.forget_lora(old.served)


def check_name(name: object, model: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.startswith(_BORROWED):
        rule = f"should be 1 to 256 characters of text that do not begin with {_BORROWED}"
        raise InputError(f"the adapter's name {brief(name)} {rule}", "lora")
    if name == model:
        raise InputError(f"{name!r} is the model's own name, so no adapter can have it", "lora")
