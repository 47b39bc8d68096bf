"""The two ends of the model, the embedding and the head. An adapter may bring its own, with more or fewer tokens."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.errors import ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config import EMBEDDING, HEAD
from cogmill.formats.peft import Adapter
from cogmill.formats.quantized import Matrix, dense
from cogmill.kernels.backend import Backend
from cogmill.kernels.layout import permuted
from cogmill.kernels.ops import LoraRows, Ops
from cogmill.model.adapters import dora_factor
from cogmill.model.linear import Linear, Projection, Site


class Embedding:
    """The base's table, followed by that of each adapter that changes it."""

    def __init__(self, base: Tensor, adapters: Sequence[Adapter], device: torch.device) -> None:
        tables, starts, self.replaced_by = [base], [0], set()
        for n, adapter in enumerate(adapters, 1):
            table = _adapted_embedding(base, adapter)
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
            own = _adapted_head(base, adapter, tied=checkpoint.tied)
            if own is not None:
                self._own[n] = Linear(backend, [replace(own, matrix=dense(own.matrix).to(backend.device))])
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


def _saved(adapter: Adapter, module: str, base: Matrix) -> Tensor | None:
    """The whole matrix that an adapter saved, with its trained rows put in. None if that is just the base's."""
    weight, rows = adapter.read(module, "weight"), adapter.read(module, "rows")
    if weight is None and rows is None:
        return None
    original = dense(base)[: adapter.vocabulary].cpu()
    if rows is not None:
        weight = (original if weight is None else weight).to(torch.float32, copy=True)
        weight[adapter.token_rows(module)] = rows
    assert weight is not None
    return None if torch.equal(weight.to(original.dtype), original) else weight


def _adapted_embedding(base: Tensor, adapter: Adapter) -> Tensor | None:
    table, pair = _saved(adapter, EMBEDDING, base), adapter.pair(EMBEDDING)
    if pair is None:
        return table
    return torch.addmm(base[: adapter.vocabulary].cpu().float() if table is None else table, pair.a.T, pair.b.T)


def _adapted_head(base: Projection, adapter: Adapter, *, tied: bool) -> Projection | None:
    """The adapter's own head with its update merged in, if it has one."""
    weight, pair = _saved(adapter, HEAD, base.matrix), adapter.pair(HEAD)
    if tied and _head_follows_embedding(adapter):
        follows_lora = adapter.ties_head and pair is None
        weight = (
            _adapted_embedding(dense(base.matrix), adapter) if follows_lora else _saved(adapter, EMBEDDING, base.matrix)
        )
    if weight is None and adapter.vocabulary < base.shape[1] and (pair is not None or adapter.has(HEAD, "bias")):
        weight = dense(base.matrix)[: adapter.vocabulary].cpu().float()  # its update has no rows for the padding
    if weight is None:
        return None
    bias = adapter.read(HEAD, "bias")
    if bias is None and base.bias is not None:
        bias = functional.pad(base.bias, (0, len(weight) - len(base.bias)))
    if pair is not None:
        factor = dora_factor(weight, pair)
        weight = torch.addmm(weight, pair.b, pair.a) * factor[:, None]
        if pair.bias is not None:
            bias = factor * pair.bias + (0 if bias is None else bias)
    return Projection(weight, bias)


def _head_follows_embedding(adapter: Adapter) -> bool:
    return not (adapter.has(HEAD, "weight") or adapter.has(HEAD, "rows") or adapter.unties_embedding)


def changes_ends(adapter: Adapter, checkpoint: Checkpoint) -> str | None:
    """The end of which the adapter needs a copy of its own, if any. PEFT often saves them unchanged."""
    if EMBEDDING in adapter.keys and _adapted_embedding(checkpoint.weight(EMBEDDING), adapter) is not None:
        return EMBEDDING
    if adapter.saves_tokens or adapter.vocabulary != checkpoint.config.vocabulary:
        base = Projection(checkpoint.matrix(HEAD, torch.device("cpu")), checkpoint.bias(HEAD))
        return None if _adapted_head(base, adapter, tied=checkpoint.tied) is None else HEAD
    return None


def check_new_tokens(adapter: Adapter, checkpoint: Checkpoint) -> None:
    """An adapter with more tokens than the base must bring a row for each, at both ends."""
    ends = [EMBEDDING] if checkpoint.tied and _head_follows_embedding(adapter) else [EMBEDDING, HEAD]
    for module in ends if adapter.vocabulary > checkpoint.config.vocabulary else ():
        if not adapter.has(module, "weight"):
            file, tokens = adapter.tensors.files[0], adapter.vocabulary
            raise ModelError(f"{file} enlarges the vocabulary to {tokens} tokens, but does not save {module}")
