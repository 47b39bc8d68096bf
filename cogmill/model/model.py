"""The forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from cogmill.adapters.pack import Target
from cogmill.formats.config import ModelConfig
from cogmill.kernels.kv_cache import KVCache
from cogmill.model.layers import Batch, Layer, Norm
from cogmill.model.linear import Linear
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
    linears: Sequence[Linear]  # the layers' products, apart from those of experts and their routers

    @property
    def sites(self) -> int:
        return 1 + max(target.site for target in self.targets.values())

    def forward(self, batch: Batch, caches: Sequence[KVCache]) -> Tensor:
        """What `head` takes, for every row. Each norm adds the last update to the residual, in place."""
        residual, update = self.embedding(batch.ops, batch.tokens, batch.lora), None
        if self.config.architecture.scales_embedding:
            residual *= self.config.hidden**0.5
        for layer, cache in zip(self.layers, caches, strict=True):
            update = layer.attention(batch, layer.attention_norm(batch, residual, update), cache)
            update = layer.mlp(batch, layer.mlp_norm(batch, residual, update))
        return self.norm(batch, residual, update)
