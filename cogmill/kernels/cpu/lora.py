"""Adapters, chosen row by row."""

import torch
from torch import Tensor

from cogmill.kernels.cpu import library
from cogmill.kernels.ops import LoraRows, LoraStack


def add_lora(planes: Tensor, x: Tensor, stack: LoraStack, rows: LoraRows) -> None:
    (count, columns), (_, width, inputs), (second, third) = library.only_plane(planes), stack.a.shape, stack.boundaries
    assert x.shape == (count, inputs) and x.dtype == stack.a.dtype == torch.float32
    library.call(
        "add_lora", y=planes, x=x.contiguous(), a=stack.a, b=stack.b, ranks=stack.ranks, dora_scales=stack.dora_scales,
        biases=stack.biases, adapters=rows.adapters.contiguous(), scales=rows.scales.contiguous(),
        low=x.new_empty(count, width), rows=count, inputs=inputs, columns=columns, rank=stack.b.shape[2], width=width,
        second=second, third=third,
    )  # fmt: skip
