"""Products on a CPU, with float32 activations, through kernels that are fast for one row and treat all rows alike.

Widths up to 4 bits stay packed. Other weights are held in float16 for FBGEMM on x86, and in float32 elsewhere.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cogmill.formats.quantized import Matrix, Quantized, dense
from cogmill.kernels import int4
from cogmill.kernels.common import rowwise_product
from cogmill.kernels.layout import Aligned, align


def prepare(matrix: Matrix) -> Aligned | Tensor:
    packable = isinstance(matrix, Quantized) and int(matrix.bits.max()) <= 4 and int4.kernel() is not None
    return align(matrix, 32) if packable and isinstance(matrix, Quantized) else dense(matrix)


def pack(parts: Sequence[Aligned | Tensor]) -> Any:
    if aligned := [part for part in parts if isinstance(part, Aligned)]:
        return int4.pack(aligned)
    weight = torch.cat([part.float() for part in parts if isinstance(part, Tensor)])
    return torch.ops.quantized.linear_prepack_fp16(weight, None) if _has_fbgemm() else weight


def multiply(x: Tensor, weight: Any, bias: Tensor | None, *, prompt: bool, split: bool = True) -> Tensor:
    if isinstance(weight, int4.Int4):
        y = int4.multiply(x, weight)
    elif isinstance(weight, Tensor):
        y = rowwise_product(x, weight)
    else:
        y = torch.ops.quantized.linear_dynamic_fp16.default(x, weight)
    return (y if bias is None else y.add_(bias))[None]


def _has_fbgemm() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(torch.ops.quantized, "linear_prepack_fp16")
