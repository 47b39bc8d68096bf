"""Adapters, chosen row by row and added to the base's product."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cogmill.kernels.common import narrow, rowwise_product, total


@dataclass(frozen=True)
class LoraStack:
    """Every adapter's update to one product, which has up to three parts (q, k, v). Ranks are padded with zeros."""

    a: Tensor  # [adapters, parts * rank, K'], in the product's input order
    b: Tensor  # [adapters, N, rank]; a column uses its own part's share of `a`
    ranks: Tensor  # int32 [adapters]: the rank before padding
    starts: tuple[int, ...]  # the first column of each part
    gains: Tensor | None  # float32 [adapters, N]: DoRA's extra share of the base's product
    biases: Tensor | None  # float32 [adapters, N]

    @property
    def boundaries(self) -> tuple[int, ...]:
        """Where the second and the third part start. One that is missing starts past the last column."""
        columns = self.b.shape[1]
        return (*self.starts[1:], columns, columns)[:2]


@dataclass(frozen=True)
class LoraRows:
    adapters: Tensor  # int32 [rows]: 0 is the base model, and n is entry n - 1 of a stack
    scales: Tensor  # float32 [rows]


def add_lora(planes: Tensor, x: Tensor, stack: LoraStack, rows: LoraRows, *, prompt: bool) -> None:
    """Add `scale * (b a x + gain * y + bias)` to the first plane, where y is the sum of the planes."""
    rank = stack.b.shape[2]
    for entry in {adapter - 1 for adapter in rows.adapters.tolist() if adapter}:
        low = narrow(rowwise_product(x, stack.a[entry]), x.dtype).split(rank, 1)
        parts = zip(low, stack.b[entry].tensor_split(stack.starts[1:]), strict=True)
        update = torch.cat([rowwise_product(share, b) for share, b in parts], 1)
        if stack.gains is not None:
            update += stack.gains[entry] * total(planes)
        if stack.biases is not None:
            update += stack.biases[entry]
        planes[0] += torch.where(rows.adapters[:, None] == entry + 1, update * rows.scales[:, None], 0)
