"""The residual stream: add a product to it, and normalise it for the next matrix."""

import torch
from torch import Tensor

from cogmill.kernels.layout import Permutation, permuted
from cogmill.kernels.reference.common import narrow, total


def add_norm(
    residual: Tensor,
    planes: Tensor | None,
    weight: Tensor | None,
    adapters: Tensor | None,
    eps: float,
    permutation: Permutation | None,
    dtype: torch.dtype,
    update_weight: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    hidden = residual.shape[1]

    def normalized(x: Tensor, weights: Tensor) -> Tensor:
        own = weights[:1] if adapters is None or len(weights) == 1 else weights[adapters]
        return torch.rms_norm(x, (hidden,), None, eps).mul_(own)

    if planes is not None:
        update = total(planes)[:, :hidden]
        residual += update if update_weight is None else normalized(update.contiguous(), update_weight)
        if scale is not None:
            residual *= scale
    x = residual.clone() if weight is None else normalized(residual, weight)
    return narrow(permuted(x, permutation), dtype)
