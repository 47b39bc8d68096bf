"""Launching kernels, and compiling them side by side."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from cogmill.kernels.card import Card
from cogmill.kernels.tuning import Tuning

_compiling: ContextVar[dict[tuple[object, ...], Any] | None] = ContextVar("compiling", default=None)


@dataclass(frozen=True)
class Launcher:
    card: Card
    tuning: Tuning

    def __call__(self, kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
        dependent = self.tuning.dependent_launch and self.card.capability >= 90
        arguments |= {"PDL": True, "launch_pdl": True} if dependent else {"PDL": False}
        if (compiling := _compiling.get()) is None:
            kernel[grid](**arguments)
            if self.tuning.synchronous and self.card.ptx:
                torch.cuda.current_stream().synchronize()
        elif (key := (id(kernel), *map(_specialization, arguments.values()))) not in compiling:
            compiling[key] = kernel.warmup(grid=grid, **arguments)


def _specialization(argument: Any) -> object:
    """The part of an argument that may call for a kernel of its own."""
    tensor = argument.base if isinstance(argument, TensorDescriptor) else argument
    return getattr(tensor, "dtype", argument)


@contextlib.contextmanager
def compile_only(threads: int) -> Iterator[None]:
    """Inside, a launch starts its kernel's compilation and writes no result. The exit waits for them all.

    A kernel that does not compile is passed over here, and raises when it is really launched.
    """
    token = _compiling.set(compiling := dict[tuple[object, ...], Any]())
    try:
        with ThreadPoolExecutor(threads, "cogmill-compile") as pool:
            with triton.AsyncCompileMode(pool, ignore_errors=True):
                yield
            for kernel in {id(kernel): kernel for kernel in compiling.values()}.values():
                pool.submit(_build_launcher, kernel)
    finally:
        _compiling.reset(token)


def _build_launcher(pending: Any) -> None:
    """A kernel also needs a C stub, which Triton would otherwise compile at its first launch."""
    if isinstance(pending, triton.FutureKernel) and (kernel := pending.result(ignore_errors=True)) is not None:
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
