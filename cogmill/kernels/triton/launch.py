"""Launching kernels, and compiling them side by side."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import triton

from cogmill.kernels.card import Card

_compiling: ContextVar[dict[tuple[object, ...], Any] | None] = ContextVar("compiling", default=None)


def launch(kernel: Any, card: Card, grid: tuple[int, ...], /, **arguments: Any) -> None:
    # From Hopper on, a kernel may start while the one before it is still running.
    arguments |= {"PDL": True, "launch_pdl": True} if card.capability >= 90 else {"PDL": False}
    if (compiling := _compiling.get()) is None:
        kernel[grid](**arguments)
    elif (key := (id(kernel), *(getattr(value, "dtype", value) for value in arguments.values()))) not in compiling:
        compiling[key] = kernel.warmup(grid=grid, **arguments)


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
