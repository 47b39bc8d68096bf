"""Adapters, chosen row by row."""

from collections.abc import Callable

import torch
from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.ops import LoraRows, LoraSite


def add_lora(product: Callable[[], Tensor], x: Tensor, site: LoraSite, rows: LoraRows) -> Tensor:
    planes = product()
    count, columns = library.only_plane(planes)
    second, third = site.boundaries(columns)
    assert len(x) == count and x.dtype == torch.float32
    library.call(
        "add_lora", y=planes, x=x.contiguous(), pool=rows.pool, places=rows.places.contiguous(),
        scales=rows.scales.contiguous(), low=x.new_empty(count, len(site.starts), rows.rank), site=site.index,
        rows=count, inputs=x.shape[1], columns=columns, parts=len(site.starts), stride=rows.rank, second=second,
        third=third,
    )  # fmt: skip
    return planes
