"""The norm, the activation and RoPE on a CPU, through rowwise_cpu.c. Each twin is many small PyTorch calls."""

import torch
from torch import Tensor

from cogmill.kernels import c_library
from cogmill.kernels.layout import Order
from cogmill.kernels.rotate import Heads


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
    rows, hidden = residual.shape
    gather, slots = (None, hidden) if order is None else (order.gather, order.gather.shape[0])
    x, columns = residual.new_empty(rows, slots), 0 if planes is None else _columns(planes)
    chosen = adapters if gains.shape[0] > 1 else None
    c_library.call("add_norm", residual, planes, gains, chosen, gather, x, rows, hidden, columns, slots, float(eps))
    return x


def gate(planes: Tensor, width: int, dtype: torch.dtype, *, prompt: bool) -> Tensor:
    x = planes.new_empty(rows := planes.shape[1], width)
    c_library.call("gate", planes, x, rows, _columns(planes), width)
    return x


def rotate(planes: Tensor, heads: Heads, turns: Tensor, slots: Tensor, cache: Tensor, *, prompt: bool) -> Tensor:
    rows, (_, _, kv_heads, size) = planes.shape[1], cache.shape
    queries = cache.new_empty(rows, heads.queries, size)
    c_library.call(
        "rotate", planes, heads.gains, turns, slots, cache, queries, rows, _columns(planes),
        heads.key_column, heads.value_column, heads.queries, kv_heads, size, float(heads.eps),
    )  # fmt: skip
    return queries


def _columns(planes: Tensor) -> int:
    splits, _, columns = planes.shape
    assert splits == 1 and planes.dtype == torch.float32
    return columns
