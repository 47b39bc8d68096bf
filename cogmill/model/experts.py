"""A mixture of experts, in the place of a layer's MLP."""

from dataclasses import dataclass

from torch import Tensor

from cogmill.kernels.experts import Experts, Router
from cogmill.kernels.layout import permuted
from cogmill.model.layers import MLP, Batch
from cogmill.model.linear import Linear


@dataclass(frozen=True)
class Mixture:
    gate: Linear  # a logit for each expert, and then the shared expert's
    router: Router
    experts: Experts
    shared: MLP | None

    permutation = None  # each expert has its own, so the input comes in natural order

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        logits = self.gate(batch.ops, permuted(x, self.gate.permutation), None)
        shared = None if self.shared is None else self.shared(batch, permuted(x, self.shared.permutation))
        return batch.ops.mix(x, logits, self.router, self.experts, shared)
