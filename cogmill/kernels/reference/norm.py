"""The residual stream: add a product to it, and normalise it for the next matrix."""

import torch
from torch import Tensor

from cogmill.kernels.layout import Permutation, permuted
from cogmill.kernels.reference.common import narrow, total


def add_norm(
    residual: Tensor,
    planes: Tensor | None,
    weight: Tensor,
    adapters: Tensor | None,
    eps: float,
    permutation: Permutation | None,
    dtype: torch.dtype,
) -> Tensor:
    hidden = residual.shape[1]
    if planes is not None:
        update = total(planes)
        residual += update if update.shape[1] == hidden else update[:, :hidden]
    own = weight[:1] if adapters is None or len(weight) == 1 else weight[adapters]
    return narrow(permuted(torch.rms_norm(residual, (hidden,), None, eps).mul_(own), permutation), dtype)
