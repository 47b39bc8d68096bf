"""Adapters, chosen row by row and added to the base's product."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from cogmill.kernels.lora_layout import experts_place, unpack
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


def add_expert_lora(product: Callable[[], Tensor], x: Tensor, site: LoraSite, rows: LoraRows, chosen: Tensor) -> Tensor:
    planes, top_k, readers, pairs = product(), chosen.shape[1], chosen.numel() // len(x), defaultdict(list)
    places = rows.places.tolist()
    nested = {place: experts_place(rows.pool, place, site.index) for place in set(places)}
    for pair, expert in enumerate(chosen.flatten().tolist()):
        if place := nested[places[pair // top_k]]:
            pairs[place, expert].append(pair)
    for (place, expert), own in pairs.items():
        index = torch.tensor(own, device=x.device)
        its_rows = replace(rows, places=torch.full_like(index, place), scales=rows.scales[index // top_k])
        base = partial(planes.index_select, 1, index)
        planes[:, index] = add_lora(base, x[index // readers], LoraSite(expert, site.starts), its_rows)
    return planes
