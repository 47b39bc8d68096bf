"""The two ends of the model, the embedding and the head. An adapter may bring its own, with more or fewer tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.adapters.ends import adapted_embedding, adapted_head
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config import HEAD
from cogmill.formats.peft import Adapter
from cogmill.kernels.backend import Backend
from cogmill.kernels.layout import permuted
from cogmill.kernels.ops import LoraRows, Ops
from cogmill.model.linear import Linear, Projection, Site


class Embedding:
    """The base's table, followed by that of each adapter that changes it."""

    def __init__(self, base: Tensor, adapters: Sequence[Adapter], device: torch.device) -> None:
        tables, starts, self.replaced_by = [base], [0], set()
        for n, adapter in enumerate(adapters, 1):
            table = adapted_embedding(base, adapter)
            starts.append(0 if table is None else sum(map(len, tables)))
            if table is not None:
                tables.append(table.to(base))
                self.replaced_by.add(n)
        self._table = base if len(tables) == 1 else torch.cat(tables)
        self._starts = torch.tensor(starts, dtype=torch.int32, device=device)

    def __call__(self, tokens: Tensor, lora: LoraRows | None) -> Tensor:
        if lora is not None and self.replaced_by:
            tokens = tokens + self._starts.index_select(0, lora.adapters)
        return self._table.index_select(0, tokens).float()


class Head:
    def __init__(
        self, backend: Backend, checkpoint: Checkpoint, embedding: Tensor, adapters: Sequence[Adapter]
    ) -> None:
        """`embedding` may have rows of padding after the vocabulary's."""
        vocabulary = checkpoint.config.vocabulary
        matrix = embedding[:vocabulary] if checkpoint.tied else checkpoint.matrix(HEAD, backend.device)
        base = Projection(matrix, checkpoint.bias(HEAD))
        self.width = max([vocabulary, *(adapter.vocabulary for adapter in adapters)])
        self._own: dict[int, Linear] = {}
        for n, adapter in enumerate(adapters, 1):
            if (own := adapted_head(matrix, adapter, checkpoint)) is not None:
                weight, bias = own
                self._own[n] = Linear(backend, [Projection(weight.to(backend.device), bias)])
        self._base = Linear(backend, [Projection(embedding) if checkpoint.tied else base], site=Site(0, "head"))
        (target,) = self._base.targets
        self.target = target._replace(columns=target.columns.where(target.columns < vocabulary, 0))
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
