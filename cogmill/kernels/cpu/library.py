"""The C files of this folder as one library: compiled for this processor at first use, and kept."""

import ctypes
import hashlib
import logging
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from cogmill.options import cache_home

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_FLAGS = ("-O3", "-march=native", "-ffp-contract=off", "-fopenmp", "-fPIC")


def call(function: str, /, **arguments: Tensor | int | float | None) -> None:
    """By the names in the C source. A tensor is its address, an integer int64_t, a float double, and None 0 or NULL."""
    values: list[object] = []
    for name in _parameters(function):
        if isinstance(value := arguments[name], Tensor):  # it stays in the dict, which may be all that keeps it alive
            assert value.is_contiguous()
            value = value.data_ptr()
        values.append(ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value or 0))
    assert len(values) == len(arguments)
    getattr(library(), function)(*values)


def only_plane(planes: Tensor) -> tuple[int, int]:
    """The rows and columns of a product, which a CPU never splits."""
    splits, rows, columns = planes.shape
    assert splits == 1 and planes.dtype == torch.float32
    return rows, columns


@cache
def _parameters(function: str) -> list[str]:
    sources = "".join(source.read_text() for source in _SOURCES.glob("*.c"))
    (declared,) = re.findall(rf"^void {function}(\(.*?\))", sources, re.MULTILINE | re.DOTALL)
    return re.findall(r"(\w+)[,)]", declared)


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
    digest = hashlib.sha256(b"".join([*macros, repr(_FLAGS).encode(), *texts])).hexdigest()
    built = cache_home().absolute() / f"kernels-{digest[:16]}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
            run(*_FLAGS, "-c", *_SOURCES.glob("*.c"), folder=scratch)
            # Linked with no OpenMP of its own, so that it shares PyTorch's threads and does not fight them.
            run("-shared", *Path(scratch).glob("*.o"), "-lm", "-o", "kernels.so", folder=scratch)
            Path(scratch, "kernels.so").replace(built)
    return built
