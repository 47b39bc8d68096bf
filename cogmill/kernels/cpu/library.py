"""The C files in `src/` as one library: compiled for this processor at first use, and kept."""

import ctypes
import hashlib
import logging
import os
import re
import struct
import subprocess
import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from cogmill.options import cache_home

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).with_name("src")
_FLAGS = ("-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fopenmp", "-fPIC")
# OpenMP comes through PyTorch's library, so that the kernels share its threads and do not fight them.
_OPENMP = ("-Wl,--no-as-needed", Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")

Argument: TypeAlias = Tensor | int | float | None


class Call(NamedTuple):
    words: bytes  # as team.h describes them
    tensors: list[Tensor]  # whose addresses they hold


class _Kernel(NamedTuple):
    declaration: str
    parameters: dict[str, str]  # the member of a `Word` that each takes


# While it is set, it hears of each call that this thread makes.
listener: ContextVar[Callable[[Call], None] | None] = ContextVar("listener", default=None)


def call(function: str, /, **arguments: Argument) -> None:
    """Run a kernel, with its arguments by their names in the C source. None is 0 or NULL."""
    parameters, layout = _kernels()[function].parameters, _layout(function)
    assert len(arguments) == len(parameters)
    entry = ctypes.cast(getattr(library(), f"enter_{function}"), ctypes.c_void_p).value
    words = layout.pack(len(parameters), entry, *(_word(arguments[name]) for name in parameters))
    run(words)
    if (listen := listener.get()) is not None:
        listen(Call(words, [value for value in arguments.values() if isinstance(value, Tensor)]))


def run(words: bytes) -> None:
    """Run calls, one after another, on one team of threads."""
    loaded = library()
    assert loaded is not None
    loaded.run_calls(words, ctypes.c_int64(len(words) // 8))


def _word(value: Argument) -> int | float:
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return value.data_ptr()
    return value or 0


def only_plane(planes: Tensor) -> tuple[int, int]:
    """The rows and columns of a product, which a CPU never splits."""
    splits, rows, columns = planes.shape
    assert splits == 1 and planes.dtype == torch.float32
    return rows, columns


@cache
def _kernels() -> dict[str, _Kernel]:
    """A kernel is a C function whose line starts with `void`. It takes pointers, int64_t and double."""
    sources = "".join(source.read_text() for source in sorted(_SOURCES.glob("*.c")))
    assert sources.count("omp parallel") <= 1, "only team.c starts threads: see team.h"
    kernels = {}
    for found in re.finditer(r"^void (\w+)\((.*?)\)", sources, re.MULTILINE | re.DOTALL):
        parameters = {}
        for parameter in found[2].split(","):
            kind, *_, name = re.findall(r"\w+", parameter)
            parameters[name] = "pointer" if "*" in parameter else {"int64_t": "integer", "double": "real"}[kind]
        kernels[found[1]] = _Kernel(found[0], parameters)
    return kernels


@cache
def _layout(function: str) -> struct.Struct:
    members = _kernels()[function].parameters.values()
    return struct.Struct("qq" + "".join("d" if member == "real" else "q" for member in members))


def _entries() -> str:
    """C source with an entry for each kernel, which takes its arguments from a run of words."""
    lines = ['#include "team.h"']
    for name, kernel in _kernels().items():
        arguments = ", ".join(f"words[{n}].{member}" for n, member in enumerate(kernel.parameters.values()))
        lines += [f"{kernel.declaration};", f"void enter_{name}(const Word *words) {{ {name}({arguments}); }}"]
    return "\n".join(lines)


@cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(_built()))
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()
        cause = next((line for line in said if "error" in line), error)
        log.warning("The CPU kernels need gcc on Linux (%s). Without them, weights take 32 bits and run slower", cause)
        return None


def _built() -> Path:
    def run(*arguments: str | Path, folder: str | None = None) -> bytes:
        command = [os.environ.get("CC", "gcc"), *arguments]
        return subprocess.run(command, check=True, capture_output=True, timeout=120, cwd=folder).stdout

    macros = sorted(run(*_FLAGS, "-dM", "-E", "-xc", os.devnull).splitlines())  # they name compiler and processor
    texts = [source.read_bytes() for source in sorted(_SOURCES.glob("*.[ch]"))]
    digest = hashlib.sha256(b"".join([*macros, repr(_FLAGS).encode(), _entries().encode(), *texts])).hexdigest()
    built = cache_home().absolute() / f"kernels-{digest[:16]}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
            Path(scratch, "entries.c").write_text(_entries())
            run(*_FLAGS, "-I", _SOURCES, "-c", *_SOURCES.glob("*.c"), "entries.c", folder=scratch)
            run("-shared", *Path(scratch).glob("*.o"), "-lm", *_OPENMP, "-o", "kernels.so", folder=scratch)
            Path(scratch, "kernels.so").replace(built)
    return built
