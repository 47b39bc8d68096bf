"""What an adapter does to the two ends of a model: it may bring an embedding or a head of its own."""

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.adapters.pack import dora_factor
from cogmill.errors import ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config.model import EMBEDDING, HEAD
from cogmill.formats.peft.adapter import Adapter
from cogmill.formats.quantized import Matrix, dense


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


def adapted_embedding(base: Matrix, adapter: Adapter) -> Tensor | None:
    table, pair = _saved(adapter, EMBEDDING, base), adapter.pair(EMBEDDING)
    if pair is None:
        return table
    if table is None:
        table = dense(base)[: adapter.vocabulary].cpu().float()
    return torch.addmm(table, pair.a.T, pair.b.T)


def adapted_head(base: Matrix, adapter: Adapter, checkpoint: Checkpoint) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of the adapter's own head, with its update merged in, if it has one."""
    weight, pair = _saved(adapter, HEAD, base), adapter.pair(HEAD)
    if checkpoint.tied and _head_follows_embedding(adapter):
        follows_lora = adapter.ties_head and pair is None
        weight = adapted_embedding(base, adapter) if follows_lora else _saved(adapter, EMBEDDING, base)
    is_smaller = adapter.vocabulary < checkpoint.config.vocabulary
    if weight is None and is_smaller and (pair is not None or adapter.has(HEAD, "bias")):
        weight = dense(base)[: adapter.vocabulary].cpu().float()  # its update has no rows for the padding
    if weight is None:
        return None
    bias = adapter.read(HEAD, "bias")
    if bias is None and (base_bias := checkpoint.bias(HEAD)) is not None:
        bias = functional.pad(base_bias, (0, len(weight) - len(base_bias)))
    if pair is not None:
        factor = dora_factor(weight, pair)
        weight = torch.addmm(weight, pair.b, pair.a) * factor[:, None]
        if pair.bias is not None:
            bias = factor * pair.bias + (0 if bias is None else bias)
    return weight, bias


def _head_follows_embedding(adapter: Adapter) -> bool:
    return not (adapter.has(HEAD, "weight") or adapter.has(HEAD, "rows") or adapter.unties_embedding)


def changes_ends(adapter: Adapter, checkpoint: Checkpoint) -> str | None:
    """The end of which the adapter needs a copy of its own, if any. PEFT often saves them unchanged."""
    cpu = torch.device("cpu")
    if EMBEDDING in adapter.keys and adapted_embedding(checkpoint.embedding(cpu), adapter) is not None:
        return EMBEDDING
    if adapter.saves_tokens or adapter.vocabulary != checkpoint.config.vocabulary:
        base = checkpoint.matrix(HEAD, cpu)
        return None if adapted_head(base, adapter, checkpoint) is None else HEAD
    return None


def check_new_tokens(adapter: Adapter, checkpoint: Checkpoint) -> None:
    """An adapter with more tokens than the base must bring a row for each, at both ends."""
    ends = [EMBEDDING] if checkpoint.tied and _head_follows_embedding(adapter) else [EMBEDDING, HEAD]
    for module in ends if adapter.vocabulary > checkpoint.config.vocabulary else ():
        if not adapter.has(module, "weight"):
            file, tokens = adapter.tensors.files[0], adapter.vocabulary
            raise ModelError(f"{file} enlarges the vocabulary to {tokens} tokens, but does not save {module}")
