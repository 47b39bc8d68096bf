"""The Llama family's forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config import EMBEDDING
from cogmill.formats.peft import Adapter
from cogmill.kernels.attention import Attention
from cogmill.kernels.backend import Backend
from cogmill.kernels.layout import Order
from cogmill.kernels.lora import LoraRows
from cogmill.kernels.rotate import Heads
from cogmill.model.linear import Change, Linear, Projection
from cogmill.model.vocabulary import Embedding, Head


@dataclass(frozen=True)
class Batch:
    """One step's rows, each a token of some sequence."""

    prompt: bool
    tokens: Tensor
    turns: Tensor  # RoPE's cosines and sines
    slots: Tensor  # where each row's keys and values go in the cache
    attention: Attention
    lora: LoraRows | None  # None when no row has an adapter


@dataclass(frozen=True)
class Layer:
    attention_gains: Tensor
    qkv: Linear
    heads: Heads
    window: int | None
    out: Linear
    mlp_gains: Tensor
    gate_up: Linear  # its columns are in `down`'s order
    inner: int
    down: Linear


class Model:
    def __init__(
        self, checkpoint: Checkpoint, adapters: Sequence[Adapter], backend: Backend, advance: Callable[[int], None]
    ) -> None:
        """Reads one matrix at a time, and repacks it on the device. `advance` is told of each layer."""
        self.config, self.backend = checkpoint.config, backend
        reader = _Reader(checkpoint, adapters, backend)
        table = checkpoint.weight(EMBEDDING)
        table = table.to(backend.device, backend.dtype) if backend.dtype != torch.float32 else table.clone()
        self.head = Head(backend, checkpoint, table, adapters)  # the largest matrix, while there is most room
        self.embedding = Embedding(table, adapters, backend.device)
        self.final_gains = reader.gains("model.norm")
        self.layers = []
        for n in range(self.config.layers):
            self.layers.append(reader.layer(n))
            advance(1)
        # Adapters that replace whole tensors, of which `lora_scale` can take no fraction.
        self.unscalable = self.embedding.replaced_by | self.head.replaced_by | reader.replace_norms

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """What `head` takes, for every row. `caches` has one tensor a layer."""
        ops, lora, prompt, eps = self.backend, batch.lora, batch.prompt, self.config.eps
        residual, adapters = self.embedding(batch.tokens, lora), None if lora is None else lora.adapters

        def add_norm(update: Tensor | None, gains: Tensor, order: Order | None) -> Tensor:
            return ops.add_norm(residual, update, gains, adapters, eps, order, ops.dtype, prompt=prompt)

        update = None
        for layer, cache in zip(self.layers, caches, strict=True):
            x = add_norm(update, layer.attention_gains, layer.qkv.order)
            qkv = layer.qkv(x, lora, prompt=prompt)
            queries = ops.rotate(qkv, layer.heads, batch.turns, batch.slots, cache, prompt=prompt)
            x = batch.attention(queries, cache, layer.window, layer.out.order)
            update = layer.out(x, lora, prompt=prompt)

            x = add_norm(update, layer.mlp_gains, layer.gate_up.order)
            x = ops.gate(layer.gate_up(x, lora, prompt=prompt), layer.inner, ops.dtype, prompt=prompt)
            update = layer.down(x, lora, prompt=prompt)
        return add_norm(update, self.final_gains, self.head.order)


class _Reader:
    def __init__(self, checkpoint: Checkpoint, adapters: Sequence[Adapter], backend: Backend) -> None:
        self._checkpoint, self._adapters, self._backend = checkpoint, adapters, backend
        self.replace_norms: set[int] = set()

    def layer(self, n: int) -> Layer:
        config, prefix = self._checkpoint.config, f"model.layers.{n}"
        qkv = self._linear([f"{prefix}.self_attn.{name}_proj" for name in "qkv"])
        down = self._linear([f"{prefix}.mlp.down_proj"])
        head_gains = None
        if config.architecture.modules.qk_norms:
            head_gains = torch.cat([self.gains(f"{prefix}.self_attn.{name}_norm") for name in "qk"])
        return Layer(
            attention_gains=self.gains(f"{prefix}.input_layernorm"),
            qkv=qkv,
            heads=Heads(config.heads, qkv.starts[1], qkv.starts[2], head_gains, config.eps),
            window=config.windows[n],
            out=self._linear([f"{prefix}.self_attn.o_proj"]),
            mlp_gains=self.gains(f"{prefix}.post_attention_layernorm"),
            gate_up=self._linear([f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"], down.order),
            inner=config.inner if down.order is None else len(down.order.gather),
            down=down,
        )

    def gains(self, module: str) -> Tensor:
        """[1, width], or with a row for each adapter if any of them saved this norm."""
        base = self._checkpoint.weight(module).float()
        rows = [base if (own := adapter.read(module, "weight")) is None else own for adapter in self._adapters]
        changed = {n for n, row in enumerate(rows, 1) if not torch.equal(row, base)}
        self.replace_norms |= changed
        return torch.stack([base, *rows] if changed else [base]).to(self._backend.device)

    def _linear(self, modules: list[str], outputs: Order | None = None) -> Linear:
        parts = [
            Projection(
                self._checkpoint.matrix(module, self._backend.device),
                self._checkpoint.bias(module),
                [Change(adapter.pair(module), adapter.read(module, "bias")) for adapter in self._adapters],
            )
            for module in modules
        ]
        return Linear(self._backend, parts, outputs)
