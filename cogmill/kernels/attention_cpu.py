"""Attention for decode steps on a CPU, through the kernel in attention_cpu.c. It copies no keys."""

import torch
from torch import Tensor

from cogmill.kernels import c_library
from cogmill.kernels.common import PAGE
from cogmill.kernels.layout import Order, ordered


class StepAttention:
    def __init__(self, positions: Tensor, table: Tensor) -> None:
        assert positions.dtype == table.dtype == torch.int32
        self._positions, self._table = positions.contiguous(), table.contiguous()

    def __call__(self, queries: Tensor, cache: Tensor, window: int | None, order: Order | None) -> Tensor:
        assert queries.dtype == cache.dtype == torch.float32
        rows, heads, size = queries.shape
        out = queries.new_empty(rows, heads * size)
        c_library.call(
            "attend", queries.contiguous(), cache, self._positions, self._table, out,
            rows, heads, cache.shape[2], size, self._table.shape[1], PAGE, window,
        )  # fmt: skip
        return ordered(out, order)
