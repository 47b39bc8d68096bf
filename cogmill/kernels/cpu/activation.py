"""The MLP's activation, and other gates."""

import torch
from torch import Tensor

from cogmill.formats.config.architectures import Activation
from cogmill.kernels.cpu import library
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Weighing


def gate(planes: Tensor, width: int, dtype: torch.dtype, activation: Activation = "silu") -> Tensor:
    rows, columns = library.only_plane(planes)
    x = planes.new_empty(rows, width)
    library.call("gate", y=planes, out=x, rows=rows, columns=columns, width=width, gelu=activation != "silu")
    return x


def weigh(x: Tensor, planes: Tensor, column: int, permutation: Permutation | None, weighing: Weighing) -> Tensor:
    (rows, columns), out = library.only_plane(planes), x.new_empty(x.shape)
    gather = None if permutation is None else permutation.gather
    library.call(
        "weigh", x=x, y=planes, gather=gather, out=out, rows=rows, columns=columns,
        column=column, width=x.shape[1], gelu=weighing != "sigmoid",
    )  # fmt: skip
    return out
