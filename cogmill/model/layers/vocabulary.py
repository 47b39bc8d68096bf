"""The two ends of the model, the embedding and the head. An adapter may bring its own, with more or fewer tokens."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.adapters.ends import adapted_embedding, adapted_head
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config.model import EMBEDDING, HEAD
from cogmill.formats.peft.adapter import Adapter
from cogmill.formats.quantized import Matrix, padded_outputs, shape_of
from cogmill.formats.tensors import FLOATS
from cogmill.kernels.backend import Backend
from cogmill.kernels.layout import permuted
from cogmill.kernels.ops import LoraRows, Ops, PackedWeight
from cogmill.model.layers.linear import Linear, Projection, Site


class Table:
    """A row for each token: plain, or packed as the weight of a product is."""

    def __init__(self, weight: PackedWeight, width: int) -> None:
        self._weight, self._width = weight, width

    @classmethod
    def of(cls, matrix: Matrix, backend: Backend) -> Self:
        """A CPU keeps a plain table as it is stored, and widens the rows that it reads."""
        layout, (width, _) = backend.layout, shape_of(matrix)
        if isinstance(matrix, Tensor):
            return cls(matrix if backend.dtype == torch.float32 else matrix.to(backend.dtype), width)
        return cls(layout.pack([layout.prepare(padded_outputs(matrix, layout.column_multiple))]), width)

    def __call__(self, ops: Ops, tokens: Tensor) -> Tensor:
        if isinstance(self._weight, Tensor):
            return self._weight.index_select(0, tokens).float()
        return ops.embed(self._weight, tokens, self._width)


class Embedding:
    """The base's table, and that of each adapter that changes it."""

    def __init__(self, backend: Backend, checkpoint: Checkpoint, head: "Head", adapters: Sequence[Adapter]) -> None:
        """A tied embedding reads the head's weight."""
        config, read = checkpoint.config, cache(partial(checkpoint.embedding, backend.device))
        self._base = Table(head.weight, config.hidden) if checkpoint.tied else Table.of(read(), backend)
        self._vocabulary, self._own = config.vocabulary, dict[int, Tensor]()
        for n, adapter in enumerate(adapters, 1):
            if EMBEDDING in adapter.keys and (table := adapted_embedding(read(), adapter)) is not None:
                self._own[n] = table.to(backend.device, table_dtype(checkpoint, backend))
        self.replaced_by = set(self._own)

    def __call__(self, ops: Ops, tokens: Tensor, lora: LoraRows | None) -> Tensor:
        if lora is None or not self._own:
            return self._base(ops, tokens)
        rows = self._base(ops, tokens.clamp(max=self._vocabulary - 1))  # an adapter may have more tokens
        for adapter, table in self._own.items():
            own = table.index_select(0, tokens.clamp(max=len(table) - 1)).float()
            rows = torch.where(lora.adapters[:, None] == adapter, own, rows)
        return rows


def table_dtype(checkpoint: Checkpoint, backend: Backend) -> torch.dtype:
    """The type in which an embedding that is not quantized is held."""
    if backend.dtype != torch.float32:
        return backend.dtype
    stored = checkpoint.tensors[f"{EMBEDDING}.weight"].dtype
    return getattr(torch, stored) if stored in FLOATS else torch.float16


class Head:
    def __init__(self, backend: Backend, checkpoint: Checkpoint, adapters: Sequence[Adapter]) -> None:
        vocabulary, matrix = checkpoint.config.vocabulary, checkpoint.matrix(HEAD, backend.device)
        self.width = max([vocabulary, *(adapter.vocabulary for adapter in adapters)])
        self._own: dict[int, Linear] = {}
        for n, adapter in enumerate(adapters, 1):
            if (own := adapted_head(matrix, adapter, checkpoint)) is not None:
                weight, bias = own
                self._own[n] = Linear(backend, [Projection(weight.to(backend.device), bias)])
        self._base = Linear(backend, [Projection(matrix, checkpoint.bias(HEAD))], site=Site(0, "head"))
        self.weight, (self.target,) = self._base.weight, self._base.targets
        self.permutation = None if self._own else self._base.permutation
        self.replaced_by = set(self._own)

    def __call__(self, ops: Ops, x: Tensor, lora: LoraRows | None) -> Tensor:
        """float32 [rows, width or more]. Columns past a row's own vocabulary mean nothing."""
        logits = self._base(ops, permuted(x, self._base.permutation) if self._own else x, lora)[0]
        if logits.shape[1] < self.width:
            logits = functional.pad(logits, (0, self.width - logits.shape[1]))
        if lora is not None:
            for adapter, linear in self._own.items():
                own = linear(ops, x, None)[0, :, : self.width]
                shared = logits[:, : own.shape[1]]
                shared.copy_(torch.where(lora.adapters[:, None] == adapter, own, shared))
        return logits
