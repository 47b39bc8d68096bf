"""The names by which requests choose an adapter. Any thread may add, borrow or remove one."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Self

from cogmill import limits
from cogmill.adapters.files import AdapterFiles, adapter_stamps
from cogmill.adapters.loader import AdapterLoader
from cogmill.adapters.served import ServedModel
from cogmill.errors import InputError, ModelError, brief, printable
from cogmill.grammar.constraints import Compiler, Trials
from cogmill.prepare import Preparer
from cogmill.runtimes.base import Runtime
from cogmill.text.chat.prompts import PromptEncoder
from cogmill.text.chat.sandbox import Sandbox
from cogmill.text.tokenizers.base import Tokenizer

_LISTED = 20  # names in an error
_REMEMBERED = 256  # borrowed adapters whose files need not be read again while they stay as they are
_BORROWED = "sha256:"


class Catalog:
    """Gives the `Preparer` for each adapter's name, and the base model's for None."""

    def __init__(self, runtime: Runtime, errors: dict[str, str]) -> None:
        """`errors` says why each of the adapters that were left out at start could not be loaded."""
        self._runtime, self._lock = runtime, threading.RLock()
        # A borrowed adapter may be a caller's, whose template must not keep the operator's waiting.
        self._sandbox, self._callers_sandbox, self._trials = Sandbox(), Sandbox(mebibytes=256, most=32), Trials()
        self.processes = self._sandbox, self._callers_sandbox, self._trials
        base = runtime.served[None]
        self._compiler = Compiler(base.tokenizer, self._trials)
        self._base = Preparer(base, PromptEncoder(base.tokenizer, self._sandbox), self._compiler, runtime)
        given = {name: served for name, served in runtime.served.items() if name is not None}
        # These two are replaced, and never changed, so that readers need no lock.
        self._named = {name: self._preparer(served, self._sandbox) for name, served in given.items()}
        self.errors = errors
        self._borrowed: dict[str, list[Preparer]] = {}  # one for each block that is open; the lists never change
        self._remembered = lru_cache(_REMEMBERED)(self._read_borrowed)

    def __getitem__(self, name: str | None) -> Preparer:
        if name is None:
            return self._base
        if preparer := self._named.get(name):
            return preparer
        if preparers := self._borrowed.get(name):
            return preparers[0]
        if name in self.errors:
            raise InputError(f"lora={brief(name)} could not be loaded: {self.errors[name]}", "lora")
        listed = ", ".join(list(self._named)[:_LISTED]) or "none"
        if len(self._named) > _LISTED:
            listed += f" and {len(self._named) - _LISTED} more"
        raise InputError(f"lora={brief(name)} is not loaded; the adapters are: {listed}", "lora")

    @property
    def paths(self) -> dict[str, Path]:
        return {name: one.served.files.path for name, one in self._named.items() if one.served.files}

    def add(self, name: str, path: Path) -> None:
        preparer = self._preparer(self._loader.add(AdapterFiles(path)), self._sandbox)
        with self._lock:
            old, self._named = self._named.get(name), self._named | {name: preparer}
            self._retire(name, old)

    def remove(self, name: str) -> None:
        with self._lock:
            if (old := self._named.get(name)) is None and name not in self.errors:
                raise InputError(f"there is no adapter named {brief(name)} to remove", "lora")
            self._named = {other: preparer for other, preparer in self._named.items() if other != name}
            self._retire(name, old)

    @contextmanager
    def borrow(self, path: Path) -> Iterator[str]:
        preparer = self._remembered(path, tuple(adapter_stamps(path.absolute()).values()))
        name = _BORROWED + preparer.served.digest.hex()[:32]
        with self._lock:
            self._borrowed[name] = [*self._borrowed.get(name, ()), preparer]
        try:
            yield name
        finally:
            with self._lock:
                (others := list(self._borrowed[name])).remove(preparer)
                if others:
                    self._borrowed[name] = others
                else:
                    del self._borrowed[name]

    def snapshot(self) -> Self:
        """A copy of the catalog that later updates do not change."""
        return copy.copy(self)

    @property
    def _loader(self) -> AdapterLoader:
        assert self._runtime.loader is not None
        return self._runtime.loader

    def _read_borrowed(self, path: Path, _stamps: object) -> Preparer:
        """The stamps are an argument so that an adapter whose files have changed is not remembered."""
        served = self._loader.add(AdapterFiles(path))
        if served.tokenizer is not self._base.served.tokenizer:
            try:
                _check_templates(served.tokenizer, path)
            except ModelError:
                self._forget(served)
                raise
        return self._preparer(served, self._callers_sandbox)

    def _preparer(self, served: ServedModel, sandbox: Sandbox) -> Preparer:
        """Most adapters have the base's tokenizer, or that with another template, and share what was made for it."""
        tokenizer, base = served.tokenizer, self._base.served.tokenizer
        encoder = self._base.encoder if tokenizer is base else PromptEncoder(tokenizer, sandbox)
        compiler = self._compiler if tokenizer.pieces is base.pieces else Compiler(tokenizer, self._trials)
        return Preparer(served, encoder, compiler, self._runtime)

    def _retire(self, name: str, old: Preparer | None) -> None:
        self.errors = {other: error for other, error in self.errors.items() if other != name}
        if old is not None:
            self._forget(old.served)

    def _forget(self, served: ServedModel) -> None:
        has_name = any(one.served.digest == served.digest for one in self._named.values())
        if self._runtime.loader is not None and not has_name:
            self._runtime.loader.registry.forget(served.digest)


def _check_templates(tokenizer: Tokenizer, path: Path) -> None:
    """A template is searched for the vocabulary's markers in this process, and stays in memory with its adapter."""
    length = max(len(template or "") for template in (tokenizer.chat_template, tokenizer.tool_template))
    if length > limits.TEMPLATE_LENGTH:
        raise ModelError(
            f"{path} has a chat template of {length:,} characters; the limit is {limits.TEMPLATE_LENGTH:,}"
        )


def check_name(name: object, model: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 256 or printable(name) != name or name.startswith(_BORROWED):
        rule = f"should be 1 to 256 characters of text that do not begin with {_BORROWED}"
        raise InputError(f"the adapter's name {brief(name)} {rule}", "lora")
    if name == model:
        raise InputError(f"{name!r} is the model's own name, so no adapter can have it", "lora")
