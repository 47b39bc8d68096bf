"""The residual stream: add a product to it, and normalise it for the next matrix."""

import torch
from torch import Tensor

from cogmill.kernels.common import narrow, total
from cogmill.kernels.layout import Order, ordered


def add_norm(
    residual: Tensor,
    planes: Tensor | None,
    gains: Tensor,
    adapters: Tensor | None,
    eps: float,
    order: Order | None,
    dtype: torch.dtype,
    *,
    prompt: bool,
) -> Tensor:
    """Add `planes` to `residual` in place, and return its RMSNorm.

    The residual [rows, hidden] stays in float32: real models take it far beyond what float16 holds. `gains` is
    [1, hidden], or has a row for each adapter after the base's, chosen by `adapters`.
    """
    hidden = residual.shape[1]
    if planes is not None:
        update = total(planes)
        residual += update if update.shape[1] == hidden else update[:, :hidden]
    gain = gains[:1] if adapters is None or len(gains) == 1 else gains[adapters]
    return narrow(ordered(torch.rms_norm(residual, (hidden,), None, eps).mul_(gain), order), dtype)
