"""The adapters that requests may name. Any thread may add, borrow or remove one."""

import copy
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from cogmill import limits
from cogmill.engine.residency import Tenant
from cogmill.errors import InputError, ModelError, brief, printable
from cogmill.formats.identity import adapter_files
from cogmill.grammar.constraints import Compiler, Trials
from cogmill.prepare import Preparer
from cogmill.runtimes.base import Runtime, ServedModel
from cogmill.runtimes.loras import Loras
from cogmill.text.chat.prompts import PromptEncoder
from cogmill.text.chat.sandbox import Sandbox
from cogmill.text.tokenizers.base import Tokenizer

_LISTED = 20  # names in an error
_REMEMBERED = 256  # borrowed adapters whose files need not be read again while they stay as they are
_BORROWED = "sha256:"


@dataclass(frozen=True)
class Entry:
    served: ServedModel
    encoder: PromptEncoder
    compiler: Compiler
    path: Path = Path()
    identity: tuple[str, ...] = ()  # the digests of its files as they were loaded, under which answers are stored


class Catalog:
    def __init__(self, runtime: Runtime, loras: Loras) -> None:
        self._runtime, self._lock = runtime, threading.RLock()
        # A borrowed adapter may be a caller's, whose template must not keep the operator's waiting.
        self._sandbox, self._callers_sandbox, self._trials = Sandbox(), Sandbox(mebibytes=256, most=32), Trials()
        self.processes = self._sandbox, self._callers_sandbox, self._trials
        base = runtime.served[None]
        self._compiler = Compiler(base.tokenizer, self._trials)
        self._base = Entry(base, PromptEncoder(base.tokenizer, self._sandbox), self._compiler)
        # These two are replaced, and never changed, so that readers need no lock.
        self.named = {
            name: self._entry(runtime.served[name], path, self._sandbox) for name, path in loras.paths.items()
        }
        self.errors = loras.errors
        self._borrowed: dict[str, list[Entry]] = {}  # an entry for each block that is open; the lists never change
        self._remembered: OrderedDict[object, Entry] = OrderedDict()

    def __getitem__(self, name: str | None) -> Preparer:
        entry = self._entry_named(name)
        return Preparer(entry.served, entry.encoder, entry.compiler, self._runtime)

    def identity(self, name: str) -> tuple[str, ...]:
        return self._entry_named(name).identity

    def _entry_named(self, name: str | None) -> Entry:
        if name is None:
            return self._base
        if entry := self.named.get(name):
            return entry
        if copies := self._borrowed.get(name):
            return replace(copies[0], served=replace(copies[0].served, weights=partial(_weights_of_any, copies)))
        if name in self.errors:
            raise InputError(f"lora={brief(name)} could not be loaded: {self.errors[name]}", "lora")
        names = list(self.named)
        listed = ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
        raise InputError(f"lora={brief(name)} is not loaded; the adapters are: {listed or 'none'}", "lora")

    def add(self, name: str, path: Path) -> None:
        entry = self._read(path, self._sandbox)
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
        entry = self._remembered.get(key := _stamp(path)) or self._read(path, self._callers_sandbox)
        name = _BORROWED + hashlib.sha256(repr(entry.identity).encode()).hexdigest()[:32]
        with self._lock:
            self._remembered[key] = entry
            self._remembered.move_to_end(key)
            if len(self._remembered) > _REMEMBERED:
                self._remembered.popitem(last=False)
            self._borrowed[name] = [*self._borrowed.get(name, ()), entry]
        try:
            yield name
        finally:
            with self._lock:
                (others := list(self._borrowed[name])).remove(entry)
                if others:
                    self._borrowed[name] = others
                else:
                    del self._borrowed[name]

    def snapshot(self) -> Self:
        """One in which each name keeps today's meaning, whatever is added or removed later."""
        return copy.copy(self)

    def _read(self, path: Path, sandbox: Sandbox) -> Entry:
        stamp, served = _stamp(path), self._runtime.read_lora(path)
        try:
            if sandbox is self._callers_sandbox and served.tokenizer is not self._base.served.tokenizer:
                _check_templates(served.tokenizer, path)
            entry = self._entry(served, path, sandbox)
            if _stamp(path) != stamp:  # its identity could be that of other weights
                raise ModelError(f"{path} changed while it was read; try again once it has been written")
        except ModelError:
            self._runtime.forget_lora(served)
            raise
        return entry

    def _entry(self, served: ServedModel, path: Path, sandbox: Sandbox) -> Entry:
        identity = []
        for file in adapter_files(path):
            with file.open("rb") as content:
                identity.append(hashlib.file_digest(content, "sha256").hexdigest())
        return Entry(served, *self._preparer(served.tokenizer, sandbox), path, tuple(identity))

    def _preparer(self, tokenizer: Tokenizer, sandbox: Sandbox) -> tuple[PromptEncoder, Compiler]:
        if tokenizer is (base := self._base.served.tokenizer):
            return self._base.encoder, self._compiler
        only_template = tokenizer.pieces is base.pieces
        compiler = self._compiler if only_template else Compiler(tokenizer, self._trials)
        return PromptEncoder(tokenizer, sandbox), compiler

    def _retire(self, name: str, old: Entry | None) -> None:
        self.errors = {other: error for other, error in self.errors.items() if other != name}
        if old is not None and all(entry.served.digest != old.served.digest for entry in self.named.values()):
            self._runtime.forget_lora(old.served)


def _stamp(path: Path) -> object:
    facts = {file: file.stat() for file in adapter_files(path)}
    return tuple((file, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for file, one in facts.items())


def _check_templates(tokenizer: Tokenizer, path: Path) -> None:
    """They are searched for the vocabulary's markers in this process, and stay in memory with the entry."""
    length = max(len(template or "") for template in (tokenizer.chat_template, tokenizer.tool_template))
    if length > limits.TEMPLATE_LENGTH:
        raise ModelError(
            f"{path} has a chat template of {length:,} characters; the limit is {limits.TEMPLATE_LENGTH:,}"
        )


def _weights_of_any(copies: list[Entry]) -> Tenant:
    """They may have to be read again, and the folder of a block that has ended meanwhile may be gone."""
    *others, last = (entry.served.weights for entry in copies if entry.served.weights is not None)
    for weights in others:
        with suppress(InputError):
            return weights()
    return last()


def check_name(name: object, model: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 256 or printable(name) != name or name.startswith(_BORROWED):
        rule = f"should be 1 to 256 characters of text that do not begin with {_BORROWED}"
        raise InputError(f"the adapter's name {brief(name)} {rule}", "lora")
    if name == model:
        raise InputError(f"{name!r} is the model's own name, so no adapter can have it", "lora")
