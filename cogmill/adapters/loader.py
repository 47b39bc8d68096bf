"""The native runtime's adapters: read and packed on the caller's thread, at start or while the model serves."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cogmill import hardware
from cogmill.adapters.ends import changes_ends
from cogmill.adapters.files import AdapterFiles
from cogmill.adapters.pack import MAX_RANK, Share, Target, bytes_of, joined, pack
from cogmill.adapters.pool import Lora, LoraPool
from cogmill.adapters.read import open_adapter, tokenizer_of
from cogmill.adapters.registry import Registry
from cogmill.adapters.served import ServedModel
from cogmill.errors import InputError, ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config.model import HEAD
from cogmill.formats.peft.adapter import Adapter
from cogmill.formats.quantized import dense
from cogmill.kernels.layout import padded
from cogmill.kernels.lora_layout import UNIT
from cogmill.kernels.ops import SiteKind
from cogmill.text.tokenizers.base import Tokenizer

_HOST_SHARE = 4  # adapters may take one part in this many of the memory that is free at start


class AdapterLoader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        folder: Path,
        tokenizer: Tokenizer,
        shares: Sequence[Share],
        targets: Sequence[Mapping[str, Target]],
        pool_bytes: int,
        given: Sequence[Adapter],
    ) -> None:
        """`shares` and `targets` are by stage. The adapters `given` at start may have ranks above the usual limit."""
        self._checkpoint, self._folder, self._tokenizer = checkpoint, folder, tokenizer
        self._shares, self._targets = shares, targets
        self._modules = [module for own in targets for module in own]
        self._packing = threading.Lock()  # one at a time, which leaves the other cores to the engine
        rank = max([MAX_RANK, *(adapter.rank(module) for adapter in given for module in self._modules)])
        self.registry = Registry(max(2 * pool_bytes, hardware.free_memory(torch.device("cpu")) // _HOST_SHARE))
        self.pool = LoraPool(pool_bytes, padded(rank, 64), shares, self.registry.keep)

    def add_at_start(
        self, files: AdapterFiles, adapter: Adapter, tokenizer: Tokenizer, index: int, *, own_head: bool
    ) -> ServedModel:
        """Pack an adapter that the model was built with, and put it in the pool if there is room.

        `index` is its number if the model holds whole tensors of it, and otherwise 0.
        """
        if (needed := bytes_of(adapter, self._shares)) > self.pool.size * UNIT:
            raise InputError(_too_large(adapter, needed, self.pool.size * UNIT), "lora_memory")
        lora = self._packed(files, adapter, own_head=own_head)
        if not lora.place and lora.size + sum(other.size for other in self.pool.occupied) <= self.pool.size:
            self.pool.acquire(lora)
            self.pool.release(lora)
        if index or adapter.uses_dora:  # it could not be read again, so it stays in memory
            return ServedModel(tokenizer, adapter.vocabulary, files, index, scalable=index == 0, weights=lambda: lora)
        return ServedModel(tokenizer, adapter.vocabulary, files, weights=partial(self._weights, files))

    def add(self, files: AdapterFiles) -> ServedModel:
        """Read and pack an adapter while the model serves."""
        with self._opened(files.path) as adapter:
            tokenizer = tokenizer_of(adapter, self._checkpoint, self._tokenizer, self._folder)
            self._check_addable(adapter)
            self._packed(files, adapter)
        return ServedModel(tokenizer, adapter.vocabulary, files, weights=partial(self._weights, files))

    def close(self) -> None:
        self.pool.close()
        self.registry.clear()

    def _weights(self, files: AdapterFiles) -> Lora:
        """An adapter that has had to leave host memory is read again, from any copy that still has its content."""
        if (lora := self.registry.find(files.digest)) is not None:
            return lora
        for copy in self.registry.copies(files.digest):
            with contextlib.suppress(ModelError, OSError):
                current = copy if copy.unchanged else AdapterFiles(copy.location)
                if current.digest == files.digest:
                    with self._opened(current.location) as adapter:
                        return self._packed(current, adapter)
        raise InputError(
            f"the adapter made room for others, and {files.location} has changed or gone since; add it again", "lora"
        )

    def _packed(self, files: AdapterFiles, adapter: Adapter, *, own_head: bool = False) -> Lora:
        if (lora := self.registry.find(files.digest)) is None:
            self.registry.make_room(bytes_of(adapter, self._shares))
            parts, kinds = [], frozenset[SiteKind]()
            for share, targets in zip(self._shares, self._targets, strict=True):
                if own_head:  # which has the update merged in
                    targets = {module: target for module, target in targets.items() if module != HEAD}
                part, its_kinds = pack(adapter, targets, share.backend, partial(self._dense, share.backend.device))
                parts.append(part)
                kinds |= its_kinds
            packed = joined(parts, self._shares)
            lora = Lora(size=len(packed) // UNIT, digest=files.digest, packed=packed, kinds=kinds)
        files.check_unchanged()
        self.registry.add(lora, files)
        return lora

    def _dense(self, device: torch.device, module: str) -> Tensor:
        return dense(self._checkpoint.matrix(module, device))

    def _check_addable(self, adapter: Adapter) -> None:
        def refuse(what: str) -> ModelError:
            return ModelError(
                f"{adapter.folder} {what}, so it cannot be added while the model serves; load it at start"
            )

        if (rank := max(map(adapter.rank, self._modules))) > self.pool.rank:
            raise refuse(f"has rank {rank}, above the limit of {self.pool.rank}")
        if adapter.uses_dora:
            raise refuse("uses DoRA")
        if (needed := bytes_of(adapter, self._shares)) > self.pool.size * UNIT:
            raise ModelError(_too_large(adapter, needed, self.pool.size * UNIT))
        if adapter.vocabulary > self._checkpoint.config.vocabulary:
            raise refuse(f"enlarges the vocabulary to {adapter.vocabulary} tokens")
        if norm := next((module for module in self._checkpoint.config.norms() if module in adapter.keys), None):
            raise refuse(f"replaces {norm}")
        if module := changes_ends(adapter, self._checkpoint):
            raise refuse(f"brings its own {module}")

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[Adapter]:
        """An adapter, for a block that has the base's files to itself.

        Whoever made the adapter decides how long its patterns take to match, so nobody waits for that. The work in the
        block is bounded by the model's shape and the size of the pool.
        """
        try:
            adapter = open_adapter(path, self._checkpoint)
            with self._packing, contextlib.closing(self._checkpoint):
                yield adapter
        finally:
            hardware.release_threads()
            hardware.release_heap()


def _too_large(adapter: Adapter, needed: int, size: int) -> str:
    return (
        f"{adapter.folder} needs {-(-needed // 2**20):,} MiB, and adapters have {size // 2**20:,} MiB on the device; "
        "raise lora_memory"
    )
