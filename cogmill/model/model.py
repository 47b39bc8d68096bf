"""The forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from cogmill.adapters.pack import Target
from cogmill.formats.config import ModelConfig
from cogmill.model.batch import Batch
from cogmill.model.layer_embeddings import LayerEmbeddings
from cogmill.model.layers import Layer, Norm
from cogmill.model.linear import Linear
from cogmill.model.state import State
from cogmill.model.vocabulary import Embedding, Head


@dataclass
class Model:
    config: ModelConfig
    embedding: Embedding
    layers: Sequence[Layer]
    norm: Norm
    head: Head
    adapters: int  # given at start
    unscalable: set[int]  # adapters that replace whole tensors, of which `lora_scale` can take no fraction
    targets: Mapping[str, Target]  # the modules that adapters can change
    linears: Sequence[Linear]  # the layers' products, apart from those of experts
    layer_embeddings: LayerEmbeddings | None = None

    @property
    def sites(self) -> int:
        return 1 + max(target.site for target in self.targets.values())

    def forward(self, batch: Batch, states: Sequence[State]) -> Tensor:
        """What `head` takes, for every row. Each norm adds the last update to the residual, in place."""
        residual, update = self.embedding(batch.ops, batch.tokens, batch.lora), None
        if self.config.architecture.scales_embedding:
            residual *= self.config.hidden**0.5
        if self.layer_embeddings is not None:
            batch = replace(batch, layer_embeddings=self.layer_embeddings(batch, residual))
        for layer, state in zip(self.layers, states, strict=True):
            update = layer(batch, residual, update, state)
        return self.norm(batch, residual, update)
