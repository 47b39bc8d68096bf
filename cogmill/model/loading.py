"""From a checkpoint and its adapters to a model. One matrix at a time is read, and repacked on the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config import EMBEDDING, FINAL_NORM, HEAD, in_layer
from cogmill.formats.peft import Adapter
from cogmill.formats.quantized import Outline
from cogmill.kernels.backend import Backend
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Heads
from cogmill.model.layers import MLP, Layer, Norm, SelfAttention
from cogmill.model.linear import Linear
from cogmill.model.model import Model
from cogmill.model.projection import Change, Projection
from cogmill.model.vocabulary import Embedding, Head


def load_model(
    checkpoint: Checkpoint, adapters: Sequence[Adapter], backend: Backend, advance: Callable[[int], None]
) -> Model:
    """`advance` is told of each layer."""
    reader, layers = _Reader(checkpoint, adapters, backend), []
    table = checkpoint.weight(EMBEDDING).to(backend.device, _embedding_dtype(checkpoint, backend), copy=True)
    head = Head(backend, checkpoint, table, adapters)  # the largest matrix, while there is most room
    embedding = Embedding(table, adapters, backend.device)
    for n in range(checkpoint.config.layers):
        layers.append(reader.layer(n))
        advance(1)
    norm = reader.norm(FINAL_NORM, head.permutation)
    unscalable = embedding.replaced_by | head.replaced_by | reader.replace_norms
    return Model(checkpoint.config, embedding, layers, norm, head, len(adapters), unscalable)


def weight_bytes(checkpoint: Checkpoint, backend: Backend) -> int:
    """What `load_model` will take for the base's matrices."""
    hidden, vocabulary = checkpoint.shapes[HEAD]
    matrices = list(checkpoint.outlines.values())
    if checkpoint.tied and (backend.dtype == torch.float32 or vocabulary % backend.layout.column_multiple):
        matrices.append(Outline(hidden, vocabulary, 16, 16))  # the head cannot share the embedding's memory
    embedding = vocabulary * hidden * _embedding_dtype(checkpoint, backend).itemsize
    return embedding + sum(map(backend.layout.size, matrices))


def _embedding_dtype(checkpoint: Checkpoint, backend: Backend) -> torch.dtype:
    """A CPU keeps the table as it is stored, and widens the rows that it reads."""
    stored: torch.dtype = getattr(torch, checkpoint.tensors[f"{EMBEDDING}.weight"].dtype)
    return stored if backend.dtype == torch.float32 else backend.dtype


class _Reader:
    def __init__(self, checkpoint: Checkpoint, adapters: Sequence[Adapter], backend: Backend) -> None:
        self._checkpoint, self._config, self._adapters, self._backend = checkpoint, checkpoint.config, adapters, backend
        self.replace_norms: set[int] = set()

    def layer(self, n: int) -> Layer:
        config, modules = self._config, self._config.architecture.modules
        qkv, out, down = self._linear(n, modules.qkv), self._linear(n, [modules.out]), self._linear(n, [modules.down])
        gate_up = self._linear(n, modules.gate_up, down.permutation)
        qk_norms = [self._norm_weight(in_layer(n, module)) for module in modules.qk_norms]
        heads = Heads(config.heads, qkv.starts[1], qkv.starts[2], torch.cat(qk_norms) if qk_norms else None, config.eps)
        return Layer(
            attention_norm=self.norm(in_layer(n, modules.attention_norm), qkv.permutation),
            attention=SelfAttention(qkv, heads, config.windows[n], out),
            mlp_norm=self.norm(in_layer(n, modules.mlp_norm), gate_up.permutation),
            mlp=MLP(gate_up, config.inner if down.permutation is None else down.permutation.width, down),
        )

    def norm(self, module: str, permutation: Permutation | None) -> Norm:
        return Norm(self._norm_weight(module), self._config.eps, permutation, self._backend.dtype)

    def _norm_weight(self, module: str) -> Tensor:
        """[1, width], or with a row for each adapter if any of them saved this norm."""
        base = self._checkpoint.weight(module).float()
        rows = [base if (own := adapter.read(module, "weight")) is None else own for adapter in self._adapters]
        changed = {n for n, row in enumerate(rows, 1) if not torch.equal(row, base)}
        self.replace_norms |= changed
        return torch.stack([base, *rows] if changed else [base]).to(self._backend.device)

    def _linear(self, layer: int, modules: Sequence[str], outputs: Permutation | None = None) -> Linear:
        parts = [
            Projection(
                self._checkpoint.matrix(module, self._backend.device),
                self._checkpoint.bias(module),
                [Change(adapter.pair(module), adapter.read(module, "bias")) for adapter in self._adapters],
            )
            for module in (in_layer(layer, name) for name in modules)
        ]
        return Linear(self._backend, parts, outputs)
