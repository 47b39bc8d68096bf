"""Products with packed or plain weights."""

from torch import Tensor

from cogmill.kernels.common import rowwise_product
from cogmill.kernels.tiles import Tiles, dequantize


def multiply(x: Tensor, weight: Tiles | Tensor, bias: Tensor | None, *, prompt: bool, split: bool = True) -> Tensor:
    """Planes that add up to `x @ weight.T + bias`. Without `split`, there is one plane."""
    y = rowwise_product(x, dequantize(weight) if isinstance(weight, Tiles) else weight)
    return (y if bias is None else y + bias)[None]
