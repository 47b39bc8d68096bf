"""A mixture of experts, in the place of a layer's MLP or beside it."""

from dataclasses import dataclass

from torch import Tensor

from cogmill.kernels.experts import Experts, Router
from cogmill.kernels.layout import permuted
from cogmill.kernels.ops import ExpertAdapters, LoraSite
from cogmill.model.layers.batch import Batch
from cogmill.model.layers.layer import MLP, FeedForward, Norm
from cogmill.model.layers.linear import Linear


@dataclass(frozen=True)
class Mixture:
    gate: Linear  # a logit for each expert, and then the shared expert's
    router: Router
    experts: Experts
    shared: MLP | None
    sites: tuple[LoraSite, LoraSite]  # of the experts' gate and up, and of their down

    def __call__(self, batch: Batch, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        """Each expert has an order of its own for its inputs, so `x` comes in natural order."""
        ops, lora, adapters = batch.ops, batch.lora, None
        logits = self.gate(ops, permuted(x, self.gate.permutation) if router_input is None else router_input, lora)
        shared = None if self.shared is None else self.shared(batch, permuted(x, self.shared.permutation))
        if lora is not None and "experts" in lora.kinds:
            adapters = ExpertAdapters(ops.add_expert_lora, *self.sites, lora)
        return ops.mix(x, logits, self.router, self.experts, shared, adapters)


@dataclass(frozen=True)
class ExpertsBesideMLP:
    """The MLP, the router and the experts each have their own norm of the stream, and each result has one too."""

    mlp: FeedForward
    mixture: Mixture
    router_norm: Norm
    experts_norm: Norm
    add_mlp: Norm
    add_experts: Norm

    def __call__(self, batch: Batch, residual: Tensor, update: Tensor) -> Tensor:
        both = residual.new_zeros(residual.shape)
        self.add_mlp(batch, both, self.mlp(batch, residual, update))
        x, router_input = self.experts_norm(batch, residual, None), self.router_norm(batch, residual, None)
        self.add_experts(batch, both, self.mixture(batch, x, router_input))
        return both[None]
