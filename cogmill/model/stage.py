"""The forward pass. A model is a list of stages, each a run of layers on one device, and most have just one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cogmill.adapters.pack import Target
from cogmill.formats.config.model import ModelConfig
from cogmill.kernels.ops import LoraRows, Ops
from cogmill.model.layers.batch import Batch
from cogmill.model.layers.embeddings import LayerEmbeddings
from cogmill.model.layers.layer import Layer, Norm
from cogmill.model.layers.linear import Linear
from cogmill.model.layers.vocabulary import Embedding, Head
from cogmill.model.state import State


@dataclass
class Ends:
    """What comes before and after the layers. The first stage has both, so that a tied head is held once."""

    embedding: Embedding
    layer_embeddings: LayerEmbeddings | None
    norm: Norm
    head: Head


@dataclass
class Stage:
    config: ModelConfig
    numbers: range  # of its layers
    layers: Sequence[Layer]
    ends: Ends | None
    handover: Norm | None  # in a model of several stages; it adds the last update to the residual stream
    adapters: int  # given at start
    unscalable: set[int]  # adapters that replace whole tensors, of which `lora_scale` can take no fraction
    targets: Mapping[str, Target]  # the modules that adapters can change
    linears: Sequence[Linear]  # the layers' products, apart from those of experts

    @property
    def head(self) -> Head:
        assert self.ends is not None
        return self.ends.head

    @property
    def stream_width(self) -> int:
        """What a row takes from one stage to the next: its residual stream, and then its embedding for each layer."""
        return self.config.hidden + self.config.layers * self.config.layer_embedding

    def forward(self, batch: Batch, states: Sequence[State], stream: Tensor | None = None) -> Tensor:
        """Each row's hidden state, or in a model of several stages its float32 stream. The first is given none.

        Each norm adds the last update to the residual, in place.
        """
        residual, layer_embeddings = self._embedded(batch) if stream is None else self._unpacked(stream)
        batch, update = replace(batch, layer_embeddings=layer_embeddings), None
        for layer, state in zip(self.layers, states, strict=True):
            update = layer(batch, residual, update, state)
        if self.handover is None:
            assert self.ends is not None
            return self.ends.norm(batch, residual, update)
        self.handover(batch, residual, update)
        if layer_embeddings is None:
            return residual
        return torch.cat([residual, layer_embeddings.transpose(0, 1).flatten(1).float()], 1)

    def logits(self, ops: Ops, head_ops: Ops, hidden: Tensor, lora: LoraRows | None) -> Tensor:
        """From what the last stage's `forward` gave, with the `ops` of the step that made it."""
        assert self.ends is not None
        if self.handover is not None:
            hidden = self.ends.norm.apply(ops, lora, self._residual(hidden), None)
        logits = self.ends.head(head_ops, hidden, lora)
        return logits if (cap := self.config.logit_cap) is None else logits.div_(cap).tanh_().mul_(cap)

    def _embedded(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        assert self.ends is not None
        residual = self.ends.embedding(batch.ops, batch.tokens, batch.lora)
        if self.config.architecture.scales_embedding:
            residual *= self.config.hidden**0.5
        return residual, None if self.ends.layer_embeddings is None else self.ends.layer_embeddings(batch, residual)

    def _unpacked(self, stream: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.config.layer_embedding:
            return self._residual(stream), None
        by_row = stream[:, self.config.hidden :].unflatten(1, (self.config.layers, -1))
        return self._residual(stream), by_row.transpose(0, 1).to(self.layers[0].mixer_norm.dtype).contiguous()

    def _residual(self, stream: Tensor) -> Tensor:
        """A copy, since norms write to it."""
        return stream[:, : self.config.hidden].clone(memory_format=torch.contiguous_format)
