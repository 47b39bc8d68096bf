"""The MLP's activation, whose columns are already permuted as `down_proj` wants, and other gates."""

from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.formats.config.architectures import Activation
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Weighing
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


@triton.jit
def _weigh(
    SOURCE: tl.tensor,
    PLANES: tl.tensor,
    GATHER: tl.tensor,
    X: tl.tensor,
    COLUMNS: tl.constexpr,
    COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    WEIGHING: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, k = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    natural = k if GATHER is None else tl.load(GATHER + k, k < WIDTH, 0)
    relay(PDL)
    gates = total(PLANES + row * COLUMNS + COLUMN + natural, tl.num_programs(1) * COLUMNS, k < WIDTH, SPLITS)
    x = tl.load(SOURCE + row * WIDTH + k, k < WIDTH, 0.0).to(tl.float32)
    x = x / (1 + tl.exp(-gates)) if WEIGHING == "sigmoid" else gated(gates, x, WEIGHING)
    tl.store(X + row * WIDTH + k, narrow(x, X.dtype.element_ty), mask=k < WIDTH)


def weigh(
    launch: Launcher, x: Tensor, planes: Tensor, column: int, permutation: Permutation | None, weighing: Weighing
) -> Tensor:
    (rows, width), out, block = x.shape, x.new_empty(x.shape), 256
    launch(
        _weigh, (triton.cdiv(width, block), rows),
        SOURCE=x.contiguous(), PLANES=planes, GATHER=permutation and permutation.gather, X=out, COLUMNS=planes.shape[2],
        COLUMN=column, WIDTH=width, SPLITS=len(planes), WEIGHING=weighing, BLOCK=block,
    )  # fmt: skip
    return out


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
