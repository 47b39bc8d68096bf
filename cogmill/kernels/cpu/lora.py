"""Adapters, chosen row by row."""

from collections.abc import Callable

import torch
from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.ops import LoraRows, LoraSite


def add_lora(
    product: Callable[[], Tensor], x: Tensor, site: LoraSite, rows: LoraRows, chosen: Tensor | None = None
) -> Tensor:
    """With `chosen`, this is `add_expert_lora`."""
    planes = product()
    count, columns = library.only_plane(planes)
    second, third = site.boundaries(columns)
    assert count % len(x) == 0 and x.dtype == torch.float32
    library.call(
        "add_lora", y=planes, x=x.contiguous(), pool=rows.pool, places=rows.places.contiguous(),
        scales=rows.scales.contiguous(), low=x.new_empty(count, len(site.starts), rows.rank), site=site.index,
        rows=count, inputs=x.shape[1], columns=columns, parts=len(site.starts), stride=rows.rank, second=second,
        third=third, chosen=chosen, top_k=count // len(rows.places), readers=count // len(x),
    )  # fmt: skip
    return planes
