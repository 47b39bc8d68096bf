"""The MLP's activation. Its columns are already permuted as `down_proj` wants."""

from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.formats.architectures import Activation
from cogmill.kernels.reference.activation import GELU_CUBIC, GELU_LINEAR
from cogmill.kernels.triton.common import narrow, relay, total
from cogmill.kernels.triton.launch import Launcher

_LINEAR, _CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)


@triton.jit
def gated(gates: tl.tensor, ups: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    exponents = gates if ACTIVATION == "silu" else gates * (_LINEAR + _CUBIC * gates * gates)
    return gates * ups / (1 + tl.exp(-exponents))


@triton.jit
def _gate(
    PLANES: tl.tensor,
    X: tl.tensor,
    plane: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, k = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    relay(PDL)
    gates = total(PLANES + row * COLUMNS + k, plane, k < WIDTH, SPLITS)
    ups = total(PLANES + row * COLUMNS + COLUMNS // 2 + k, plane, k < WIDTH, SPLITS)
    tl.store(X + row * WIDTH + k, narrow(gated(gates, ups, ACTIVATION), X.dtype.element_ty), mask=k < WIDTH)


@dataclass(frozen=True)
class Gate:
    launch: Launcher
    block: int

    def __call__(self, planes: Tensor, width: int, dtype: torch.dtype, activation: Activation = "silu") -> Tensor:
        splits, rows, columns = planes.shape
        x = planes.new_empty(rows, width, dtype=dtype)
        self.launch(
            _gate, (triton.cdiv(width, self.block), rows),
            PLANES=planes, X=x, plane=rows * columns, COLUMNS=columns, WIDTH=width, SPLITS=splits,
            ACTIVATION=activation, BLOCK=self.block,
        )  # fmt: skip
        return x


prefill, decode = partial(Gate, block=1024), partial(Gate, block=256)
