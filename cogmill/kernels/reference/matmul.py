"""Products with packed or plain weights."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cogmill.formats.config.architectures import Activation
from cogmill.kernels.layout import SideBySide
from cogmill.kernels.reference.activation import gate
from cogmill.kernels.reference.common import rowwise_product
from cogmill.kernels.reference.unpack import block_rows, dequantize
from cogmill.kernels.tiles import TILE, Tiles, Weight

_WEIGHTS_AT_ONCE = 2**25  # in float32, and beside a KV cache that has taken the card's memory


def multiply(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    tiles = max(1, _WEIGHTS_AT_ONCE // (TILE * x.shape[1]))
    y = torch.cat([rowwise_product(x, piece) for piece in _pieces(weight, tiles)], 1)
    return (y if bias is None else y + bias)[None]


def embed(weight: Tiles, tokens: Tensor, width: int) -> Tensor:
    return block_rows(weight, tokens)[:, :width].float().contiguous()


def _pieces(weight: Weight, tiles: int) -> Iterator[Tensor]:
    """The weights of up to so many tiles at a time."""
    for part in weight.parts if isinstance(weight, SideBySide) else [weight]:
        yield from map(dequantize, part.split(tiles)) if isinstance(part, Tiles) else part.split(tiles * TILE)


def multiply_and_gate(x: Tensor, weight: Weight, bias: Tensor | None, width: int, activation: Activation) -> Tensor:
    return gate(multiply(x, weight, bias), width, x.dtype, activation)
