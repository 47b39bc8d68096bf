"""RMSNorm."""

import torch
from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.layout import Permutation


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
    rows, hidden = residual.shape
    gather, width = (None, hidden) if permutation is None else (permutation.gather, permutation.width)
    x, columns = residual.new_empty(rows, width), 0 if planes is None else library.only_plane(planes)[1]
    library.call(
        "add_norm", residual=residual, update=planes, weight=weight, update_weight=update_weight,
        adapters=adapters if weight is not None and weight.shape[0] > 1 else None,
        update_adapters=adapters if update_weight is not None and update_weight.shape[0] > 1 else None,
        gather=gather, out=x, rows=rows, hidden=hidden, columns=columns, width=width, eps=float(eps),
        sum_scale=1.0 if scale is None else scale,
    )  # fmt: skip
    return x
