"""Adapters on a CPU, through the kernel in lora_cpu.c."""

import torch
from torch import Tensor

from cogmill.kernels import c_library
from cogmill.kernels.lora import LoraRows, LoraStack


def add_lora(planes: Tensor, x: Tensor, stack: LoraStack, rows: LoraRows, *, prompt: bool) -> None:
    (splits, count, columns), (_, width, inputs), rank = planes.shape, stack.a.shape, stack.b.shape[2]
    assert splits == 1 and x.shape == (count, inputs) and x.dtype == stack.a.dtype == torch.float32
    c_library.call(
        "add_lora", planes, x.contiguous(), stack.a, stack.b, stack.ranks, stack.gains, stack.biases,
        rows.adapters.contiguous(), rows.scales.contiguous(), x.new_empty(count, width),
        count, inputs, columns, rank, width, *stack.boundaries,
    )  # fmt: skip
