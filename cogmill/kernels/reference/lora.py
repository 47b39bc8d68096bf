"""Adapters, chosen row by row and added to the base's product."""

import torch
from torch import Tensor

from cogmill.kernels.ops import LoraRows, LoraStack
from cogmill.kernels.reference.common import narrow, rowwise_product, total


def add_lora(planes: Tensor, x: Tensor, stack: LoraStack, rows: LoraRows) -> None:
    rank = stack.b.shape[2]
    for entry in {adapter - 1 for adapter in rows.adapters.tolist() if adapter}:
        low = narrow(rowwise_product(x, stack.a[entry]), x.dtype).split(rank, 1)
        parts = zip(low, stack.b[entry].tensor_split(stack.starts[1:]), strict=True)
        update = torch.cat([rowwise_product(share, b) for share, b in parts], 1)
        if stack.dora_scales is not None:
            update += stack.dora_scales[entry] * total(planes)
        if stack.biases is not None:
            update += stack.biases[entry]
        planes[0] += torch.where(rows.adapters[:, None] == entry + 1, update * rows.scales[:, None], 0)
