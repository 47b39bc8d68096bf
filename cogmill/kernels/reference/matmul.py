"""Products with packed or plain weights."""

import torch
from torch import Tensor

from cogmill.formats.architectures import Activation
from cogmill.kernels.reference.activation import gate
from cogmill.kernels.reference.common import rowwise_product
from cogmill.kernels.reference.unpack import dequantize
from cogmill.kernels.tiles import TILE, Tiles

_WEIGHTS_AT_ONCE = 2**25  # in float32, and beside a KV cache that has taken the card's memory


def multiply(x: Tensor, weight: Tiles | Tensor, bias: Tensor | None) -> Tensor:
    tiles = max(1, _WEIGHTS_AT_ONCE // (TILE * x.shape[1]))
    parts = map(dequantize, weight.split(tiles)) if isinstance(weight, Tiles) else weight.split(tiles * TILE)
    y = torch.cat([rowwise_product(x, part) for part in parts], 1)
    return (y if bias is None else y + bias)[None]


def multiply_and_gate(
    x: Tensor, weight: Tiles | Tensor, bias: Tensor | None, width: int, activation: Activation
) -> Tensor:
    return gate(multiply(x, weight, bias), width, x.dtype, activation)
