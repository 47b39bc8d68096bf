"""A worker's main loop: `child.py FILE FUNCTION [MEBIBYTES]`. Each pickled call on stdin gets a pickled result.

The file is loaded by its path. So a worker whose file imports nothing of cogmill starts quickly, and in little memory.
"""

import contextlib
import importlib.util
import os
import pickle
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any

OUT_OF_MEMORY = 12  # the exit status


def _load(file: str, name: str) -> Callable[..., Any]:
    spec = importlib.util.spec_from_file_location("worker", file)
    assert spec and spec.loader
    module = sys.modules["worker"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] = getattr(module, name)
    return function


def _timed(function: Callable[..., Any], arguments: tuple[Any, ...], cpu_seconds: float) -> Any:
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process, even inside C or Rust
    result = function(*arguments)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return result


def main(file: str, name: str, mebibytes: str | None = None) -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the function prints stays out of the results
    function = _load(file, name)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if mebibytes is not None:
        with contextlib.suppress(ValueError, OSError):  # macOS has no such limit, and a lower one may be in force
            resource.setrlimit(resource.RLIMIT_AS, (int(mebibytes) * 2**20,) * 2)
    try:
        while sys.stdin.buffer.peek():  # type: ignore[union-attr]
            pickle.dump(_timed(function, *pickle.load(sys.stdin.buffer)), results)
            results.flush()
    except MemoryError:
        sys.exit(OUT_OF_MEMORY)


if __name__ == "__main__":
    main(*sys.argv[1:])
