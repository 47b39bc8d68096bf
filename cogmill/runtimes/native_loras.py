"""The native runtime's adapters: read and packed on the caller's thread, at start or while the model serves."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from cogmill import hardware
from cogmill.errors import InputError, ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config import HEAD
from cogmill.formats.peft import Adapter
from cogmill.formats.quantized import dense
from cogmill.kernels.backend import Backend
from cogmill.kernels.lora_layout import UNIT
from cogmill.model import adapters
from cogmill.model.model import Model
from cogmill.model.pool import HostCache, Lora, LoraPool
from cogmill.model.vocabulary import changes_ends, check_new_tokens
from cogmill.options import LoadOptions
from cogmill.runtimes.base import ServedModel
from cogmill.text.tokenizers.base import Tokenizer
from cogmill.text.tokenizers.folder import for_adapter, has_tokenizer, load_tokenizer

_HOST_SHARE = 4  # adapters may take one part in this many of the memory that is free at start


class NativeLoras:
    def __init__(
        self, checkpoint: Checkpoint, folder: Path, tokenizer: Tokenizer, model: Model, backend: Backend
    ) -> None:
        self._checkpoint, self._folder, self._tokenizer, self._backend = checkpoint, folder, tokenizer, backend
        self._targets, self._sites, self._unscalable = model.targets, model.sites, model.unscalable
        self._own_heads = model.head.replaced_by
        self._shapes = {module: target.shape for module, target in model.targets.items()}
        self._packing = threading.Lock()  # one at a time, which leaves the other cores to the engine

    def sizes(self, given: Sequence[Adapter], options: LoadOptions) -> tuple[int, int]:
        return adapters.pool_bytes(given, self._shapes, self._backend, options)

    def open(self, size: int, given: Sequence[tuple[Adapter, Tokenizer]]) -> list[ServedModel]:
        """Make the pool, and put in it as many of the adapters given at start as fit."""
        rank = max([adapters.MAX_RANK, *(a.rank(module) for a, _ in given for module in self._targets)])
        self.host = HostCache(max(2 * size, hardware.free_memory(torch.device("cpu")) // _HOST_SHARE))
        self.pool, served = LoraPool(size, -(-rank // 64) * 64, self.host, self._backend), []
        for index, (adapter, tokenizer) in enumerate(given, 1):
            if (needed := adapters.bytes_of(adapter, self._shapes, self._backend)) > size:
                raise InputError(_too_large(adapter, needed, size), "lora_memory")
            lora = self._packed(adapter, digest := adapter.digest(), index)
            if not lora.place and lora.size + sum(other.size for other in self.pool.tenants) <= self.pool.size:
                self.pool.acquire(lora)
                self.pool.release(lora)
            scalable = index not in self._unscalable
            if scalable and not adapter.uses_dora:
                served.append(self._served(adapter, tokenizer, digest))
            else:  # it could not be read again, so it stays in memory
                held = partial(lambda lora: lora, lora)
                served.append(
                    ServedModel(index * (not scalable), tokenizer, adapter.vocabulary, digest, scalable, held)
                )
        return served

    def read(self, path: Path) -> ServedModel:
        with self._opened(path) as (adapter, digest):
            tokenizer = _tokenizer_of(adapter, self._checkpoint, self._tokenizer, self._folder)
            self._check_later(adapter)
            self._packed(adapter, digest)
            return self._served(adapter, tokenizer, digest)

    def _served(self, adapter: Adapter, tokenizer: Tokenizer, digest: bytes) -> ServedModel:
        weights = partial(self._weights, adapter.tensors.files[0].absolute(), digest)
        return ServedModel(0, tokenizer, adapter.vocabulary, digest, weights=weights)

    def _weights(self, file: Path, digest: bytes) -> Lora:
        """An adapter that has had to leave host memory is read again."""
        if (lora := self.host.find(digest)) is not None:
            return lora
        with contextlib.suppress(ModelError, OSError), self._opened(file) as (adapter, found):
            if found == digest:
                return self._packed(adapter, digest)
        raise InputError(
            f"the adapter made room for others, and {file} has changed or gone since; add it again", "lora"
        )

    def _packed(self, adapter: Adapter, digest: bytes, index: int = 0) -> Lora:
        if (lora := self.host.find(digest)) is None:
            backend, merged = self._backend, {HEAD} if index in self._own_heads else set()
            self.host.make_room(adapters.bytes_of(adapter, self._shapes, backend))
            targets = {module: target for module, target in self._targets.items() if module not in merged}
            packed, kinds = adapters.pack(
                adapter, targets, self._sites, backend, lambda m: dense(self._checkpoint.matrix(m, backend.device))
            )
            lora = Lora(size=len(packed) // UNIT, digest=digest, packed=packed, kinds=kinds)
        lora.wanted = True
        self.host.keep(lora)
        return lora

    def _check_later(self, adapter: Adapter) -> None:
        def refuse(what: str) -> ModelError:
            return ModelError(
                f"{adapter.folder} {what}, so it cannot be added while the model serves; load it at start"
            )

        if (rank := max(map(adapter.rank, self._targets))) > self.pool.rank:
            raise refuse(f"has rank {rank}, above the limit of {self.pool.rank}")
        if adapter.uses_dora:
            raise refuse("uses DoRA")
        if (needed := adapters.bytes_of(adapter, self._shapes, self._backend)) > self.pool.size * UNIT:
            raise ModelError(_too_large(adapter, needed, self.pool.size * UNIT))
        if adapter.vocabulary > self._checkpoint.config.vocabulary:
            raise refuse(f"enlarges the vocabulary to {adapter.vocabulary} tokens")
        if norm := next((module for module in self._checkpoint.config.norms() if module in adapter.keys), None):
            raise refuse(f"replaces {norm}")
        if module := changes_ends(adapter, self._checkpoint):
            raise refuse(f"brings its own {module}")

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[tuple[Adapter, bytes]]:
        """An adapter and its digest, for a block that has the base's files to itself.

        Whoever made the adapter decides how long its patterns take to match and its files to hash, so nobody waits for
        those. The work in the block is bounded by the model's shape and the size of the pool.
        """
        try:
            adapter = _open_adapter(path, self._checkpoint)
            digest = adapter.digest()
            with self._packing, contextlib.closing(self._checkpoint):
                yield adapter, digest
        finally:
            hardware.release_threads()


def _too_large(adapter: Adapter, needed: int, size: int) -> str:
    return (
        f"{adapter.folder} needs {-(-needed // 2**20):,} MiB, and adapters have {size // 2**20:,} MiB on the device; "
        "raise lora_memory"
    )


def read_adapter(
    path: Path, checkpoint: Checkpoint, base: Tokenizer, model_folder: Path, *, values: bool = True
) -> tuple[Adapter, Tokenizer]:
    """An adapter and its tokenizer, with every fault found that needs no weights. `values` checks its own too."""
    adapter = _open_adapter(path, checkpoint)
    for module, roles in adapter.keys.items() if values else ():
        for role in roles:
            adapter.read(module, role)  # which checks its values
    return adapter, _tokenizer_of(adapter, checkpoint, base, model_folder)


def _open_adapter(path: Path, checkpoint: Checkpoint) -> Adapter:
    return Adapter(path, checkpoint.shapes, checkpoint.config.norms(), checkpoint.config)


def _tokenizer_of(adapter: Adapter, checkpoint: Checkpoint, base: Tokenizer, model_folder: Path) -> Tokenizer:
    """The tokenizer that goes with an adapter, once it is known to name all of the adapter's tokens."""
    vocabulary = checkpoint.config.vocabulary
    if adapter.saves_tokens and has_tokenizer(adapter.folder):  # it trained new tokens, which this tokenizer knows
        tokenizer = load_tokenizer(adapter.folder, model_folder)
        tokenizer.chat_template = tokenizer.chat_template or base.chat_template
    elif adapter.vocabulary > max(vocabulary, len(base.pieces)):
        raise ModelError(
            f"{adapter.folder} enlarges the vocabulary from {vocabulary} to {adapter.vocabulary} tokens, "
            "but holds no tokenizer that names them"
        )
    elif adapter.vocabulary < min(vocabulary, len(base.pieces)):
        raise ModelError(
            f"{adapter.folder} has rows for {adapter.vocabulary} tokens, and the tokenizer has {len(base.pieces)}. "
            "Was the adapter trained on another base?"
        )
    else:
        tokenizer = for_adapter(base, adapter.folder)
    check_new_tokens(adapter, checkpoint)
    return tokenizer
