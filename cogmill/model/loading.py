"""From a checkpoint and its adapters to a model. One matrix at a time is read, and repacked on the device."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

import torch
from torch import Tensor

from cogmill.adapters.pack import Target
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config import FINAL_NORM, HEAD, in_layer
from cogmill.formats.peft import Adapter
from cogmill.formats.quantized import Matrix
from cogmill.kernels.backend import Backend
from cogmill.kernels.experts import Router, stack_experts
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Heads, Scoring, SiteKind
from cogmill.model.experts import Mixture
from cogmill.model.layers import MLP, Layer, Norm, SelfAttention
from cogmill.model.linear import Linear, Projection, Site
from cogmill.model.model import Model
from cogmill.model.rope import steady_channels
from cogmill.model.vocabulary import Embedding, Head, table_dtype


def load_model(
    checkpoint: Checkpoint, adapters: Sequence[Adapter], backend: Backend, advance: Callable[[int], None]
) -> Model:
    """`advance` is told of each layer."""
    reader, layers = _Reader(checkpoint, adapters, backend), []
    head = Head(backend, checkpoint, adapters)  # the largest matrix, while there is most room
    embedding = Embedding(backend, checkpoint, head, adapters)
    for n in range(checkpoint.config.layers):
        layers.append(reader.layer(n))
        advance(1)
    norm = reader.norm(FINAL_NORM, head.permutation, reader.post_norm(len(layers) - 1, 1))
    unscalable = embedding.replaced_by | head.replaced_by | reader.replace_norms
    targets = reader.targets | {HEAD: head.target}
    return Model(checkpoint.config, embedding, layers, norm, head, len(adapters), unscalable, targets, reader.linears)


def weight_bytes(checkpoint: Checkpoint, backend: Backend) -> int:
    """What `load_model` will take for the base's matrices."""
    table, size = checkpoint.embedding_outline(), backend.layout.size
    matrices = sum(n * size(matrix) for matrix, n in Counter(checkpoint.outlines.values()).items())
    if checkpoint.tied or table.blocks:
        return matrices + size(table)
    return matrices + table.inputs * table.outputs * table_dtype(checkpoint, backend).itemsize


def step_bytes(checkpoint: Checkpoint, backend: Backend) -> int:
    """The part of `weight_bytes` that is not in experts which a token passes over."""
    idle, mixture, names = 0, checkpoint.config.mixture, checkpoint.config.architecture.modules.experts
    if mixture and names:
        expert = [checkpoint.outlines[in_layer(n, name)] for n in mixture.layers for name in names.expert(0)]
        idle = (mixture.experts - mixture.top_k) * sum(map(backend.layout.size, expert))
    return weight_bytes(checkpoint, backend) - idle


class _Reader:
    def __init__(self, checkpoint: Checkpoint, adapters: Sequence[Adapter], backend: Backend) -> None:
        self._checkpoint, self._config, self._adapters, self._backend = checkpoint, checkpoint.config, adapters, backend
        self.replace_norms: set[int] = set()
        self.targets: dict[str, Target] = {}
        self.linears: list[Linear] = []
        self._sites = count(1)  # the head is site 0

    def layer(self, n: int) -> Layer:
        config, modules = self._config, self._config.architecture.modules
        qkv, out, mlp = (
            self._linear(n, "qkv", modules.qkv),
            self._linear(n, "out", [modules.out]),
            self._feed_forward(n),
        )
        qk_norms = [self._norm_weight(in_layer(n, module)) for module in modules.qk_norms]
        norm_weight = torch.cat(qk_norms) if qk_norms else None
        heads = Heads(config.heads, qkv.starts[1], qkv.starts[2], norm_weight, config.eps, self._key_offset(n))
        scoring = Scoring(config.attention_scale, config.windows[n], config.attention_cap)
        return Layer(
            attention_norm=self.norm(in_layer(n, modules.attention_norm), qkv.permutation, self.post_norm(n - 1, 1)),
            attention=SelfAttention(qkv, heads, scoring, out),
            mlp_norm=self.norm(in_layer(n, modules.mlp_norm), mlp.permutation, self.post_norm(n, 0)),
            mlp=mlp,
        )

    def norm(self, module: str, permutation: Permutation | None, update_weight: Tensor | None) -> Norm:
        return Norm(self._norm_weight(module), self._config.eps, permutation, self._backend.dtype, update_weight)

    def post_norm(self, layer: int, block: int) -> Tensor | None:
        """The weight of the norm that ends a layer's attention (block 0) or its MLP (block 1)."""
        modules = self._config.architecture.modules.post_norms
        return self._norm_weight(in_layer(layer, modules[block])) if modules and layer >= 0 else None

    def _key_offset(self, n: int) -> Tensor | None:
        """The part of the keys' bias that all positions share. Qwen2's is so large that it would use up 8 bits."""
        config, modules = self._config, self._config.architecture.modules
        bias = self._checkpoint.bias(in_layer(n, modules.qkv[1]))
        if bias is None or modules.qk_norms or config.attention_cap:
            return None
        steady = steady_channels(config.rope, config.rotary_dim, config.head_dim)
        return (bias.view(config.kv_heads, -1) * steady).to(self._backend.device)

    def _feed_forward(self, n: int) -> MLP | Mixture:
        modules, mixture = self._config.architecture.modules, self._config.mixture
        if not (mixture and (names := modules.experts) and n in mixture.layers):
            return self._mlp(n, [*modules.gate_up, modules.down], self._config.inner)

        def expert(e: int) -> tuple[Matrix, Matrix, Matrix]:
            read = partial(self._checkpoint.expert, device=self._backend.device)
            gate, up, down = (read(in_layer(n, name)) for name in names.expert(e))
            return gate, up, down

        gate = Linear(self._backend, self._projections(n, [names.router, *filter(None, [names.shared_gate])]))
        return Mixture(
            gate,
            Router(mixture.top_k, mixture.normalize, gate.starts[1] if names.shared else None),
            stack_experts(self._backend.layout, map(expert, range(mixture.experts))),
            self._mlp(n, names.shared, mixture.shared_inner) if names.shared else None,
        )

    def _mlp(self, n: int, modules: Sequence[str], inner: int) -> MLP:
        down = self._linear(n, "down", modules[2:])
        gate_up = self._linear(n, "gate_up", modules[:2], down.permutation)
        width = inner if down.permutation is None else down.permutation.width
        return MLP(gate_up, width, down, self._config.architecture.activation)

    def _norm_weight(self, module: str) -> Tensor:
        """[1, width], or with a row for each adapter if any of them saved this norm."""
        base = self._checkpoint.weight(module).float()
        rows = [base if (own := adapter.read(module, "weight")) is None else own for adapter in self._adapters]
        changed = {n for n, row in enumerate(rows, 1) if not torch.equal(row, base)}
        self.replace_norms |= changed
        return torch.stack([base, *rows] if changed else [base]).to(self._backend.device)

    def _linear(self, layer: int, kind: SiteKind, modules: Sequence[str], outputs: Permutation | None = None) -> Linear:
        linear = Linear(self._backend, self._projections(layer, modules), outputs, Site(next(self._sites), kind))
        self.linears.append(linear)
        self.targets |= zip((in_layer(layer, name) for name in modules), linear.targets, strict=True)
        return linear

    def _projections(self, layer: int, modules: Sequence[str]) -> list[Projection]:
        names, checkpoint = [in_layer(layer, name) for name in modules], self._checkpoint
        return [Projection(checkpoint.matrix(name, self._backend.device), checkpoint.bias(name)) for name in names]
