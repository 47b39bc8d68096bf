"""A mixture of experts: the reference's routing, and one product for each expert in use."""

from torch import Tensor

from cogmill.kernels.cpu import matmul
from cogmill.kernels.experts import Experts, Router
from cogmill.kernels.ops import ExpertAdapters
from cogmill.kernels.reference import experts as reference


def mix(
    x: Tensor,
    logits: Tensor,
    router: Router,
    experts: Experts,
    shared: Tensor | None,
    adapters: ExpertAdapters | None = None,
) -> Tensor:
    return reference.mix(x, logits, router, experts, shared, adapters, matmul.multiply)
