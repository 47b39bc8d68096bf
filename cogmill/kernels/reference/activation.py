"""The MLP's activation."""

import torch
from torch import Tensor

from cogmill.kernels.reference.common import narrow, total


def gate(planes: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    gates, ups = total(planes).chunk(2, dim=1)
    if gates.shape[1] != width:
        gates, ups = gates[:, :width], ups[:, :width]
    # Not `silu`: on a CPU it rounds the elements left over after its vector loop differently, and those vary by batch.
    return narrow((gates * ups).div_(gates.neg().exp_().add_(1)), dtype)
