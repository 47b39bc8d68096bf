"""The MLP's activation, and other gates."""

import math

import torch
from torch import Tensor

from cogmill.formats.config.architectures import Activation
from cogmill.kernels.layout import Permutation, permuted
from cogmill.kernels.ops import Weighing
from cogmill.kernels.reference.common import narrow, total

# GELU's approximation by tanh is x * sigmoid(x * (LINEAR + CUBIC * x^2)), where SiLU is x * sigmoid(x).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def gate(planes: Tensor, width: int, dtype: torch.dtype, activation: Activation = "silu") -> Tensor:
    gates, ups = total(planes).chunk(2, dim=1)
    if gates.shape[1] != width:
        gates, ups = gates[:, :width], ups[:, :width]
    return narrow(gated(gates, ups, activation), dtype)


def gated(gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    exponents = gates if activation == "silu" else gates * (GELU_LINEAR + GELU_CUBIC * gates * gates)
    # Not `silu`: on a CPU it rounds the elements left over after its vector loop differently, and those vary by batch.
    return (gates * ups).div_(exponents.neg().exp_().add_(1))


def weigh(x: Tensor, planes: Tensor, column: int, permutation: Permutation | None, weighing: Weighing) -> Tensor:
    count = x.shape[1] if permutation is None else len(permutation.scatter)
    gates = permuted(total(planes)[:, column : column + count], permutation)
    if weighing == "sigmoid":
        return narrow(x / gates.neg().exp_().add_(1), x.dtype)
    return narrow(gated(gates, x.float(), weighing), x.dtype)
