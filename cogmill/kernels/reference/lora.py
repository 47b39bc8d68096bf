"""Adapters, chosen row by row and added to the base's product."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from cogmill.kernels.lora_layout import unpack
from cogmill.kernels.ops import LoraRows, LoraSite
from cogmill.kernels.reference.common import narrow, rowwise_product, total


def add_lora(product: Callable[[], Tensor], x: Tensor, site: LoraSite, rows: LoraRows) -> Tensor:
    planes = product()
    for place in set(rows.places.tolist()) - {0}:
        for part, (start, stop) in enumerate(pairwise((*site.starts, planes.shape[2]))):
            a, b, scale, extras = unpack(rows.pool, place, site.index, part, x.shape[1], stop - start)
            own = planes[:, :, start:stop]
            update = scale * rowwise_product(narrow(rowwise_product(x, a), x.dtype), b.T)
            if extras is not None:
                update += extras[0] * (update + total(own)) + extras[1]
            own[0] += torch.where(rows.places[:, None] == place, update * rows.scales[:, None], 0)
    return planes
