"""The MLP's activation."""

import torch
from torch import Tensor

from cogmill.formats.architectures import Activation
from cogmill.kernels.cpu import library


def gate(planes: Tensor, width: int, dtype: torch.dtype, activation: Activation = "silu") -> Tensor:
    rows, columns = library.only_plane(planes)
    x = planes.new_empty(rows, width)
    library.call("gate", y=planes, out=x, rows=rows, columns=columns, width=width, gelu=activation != "silu")
    return x
