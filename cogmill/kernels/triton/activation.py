"""The MLP's activation. Its columns are already permuted as `down_proj` wants."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.formats.architectures import Activation
from cogmill.kernels.card import card_of
from cogmill.kernels.reference.activation import GELU_CUBIC, GELU_LINEAR
from cogmill.kernels.triton.common import narrow, relay, total
from cogmill.kernels.triton.launch import launch

_LINEAR, _CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)


@triton.jit
def _gate(
    PLANES: tl.tensor,
    X: tl.tensor,
    plane: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, k = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    relay(PDL)
    gates = total(PLANES + row * COLUMNS + k, plane, k < WIDTH, SPLITS)
    ups = total(PLANES + row * COLUMNS + COLUMNS // 2 + k, plane, k < WIDTH, SPLITS)
    exponents = gates * (_LINEAR + _CUBIC * gates * gates) if GELU else gates
    tl.store(X + row * WIDTH + k, narrow(gates * ups / (1 + tl.exp(-exponents)), X.dtype.element_ty), mask=k < WIDTH)


@dataclass(frozen=True)
class Gate:
    block: int

    def __call__(self, planes: Tensor, width: int, dtype: torch.dtype, activation: Activation = "silu") -> Tensor:
        splits, rows, columns = planes.shape
        x = planes.new_empty(rows, width, dtype=dtype)
        launch(
            _gate, card_of(x.device), (triton.cdiv(width, self.block), rows),
            PLANES=planes, X=x, plane=rows * columns, COLUMNS=columns, WIDTH=width, SPLITS=splits,
            GELU=activation != "silu", BLOCK=self.block,
        )  # fmt: skip
        return x


prefill, decode = Gate(block=1024), Gate(block=256)
