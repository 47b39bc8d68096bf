"""A C file as a library: compiled for this processor at first use, and kept."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from cogmill.options import cache_home

_FLAGS = ("-O3", "-march=native", "-ffp-contract=off", "-fopenmp", "-fPIC")


def load(source: Path) -> ctypes.CDLL:
    """Raises `OSError` with the cause if this machine cannot build or load it."""
    try:
        return ctypes.CDLL(str(built(source)))
    except subprocess.SubprocessError as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()
        raise OSError(next((line for line in said if "error" in line), str(error))) from None


def built(source: Path) -> Path:
    def run(*arguments: str | Path) -> bytes:
        command = [os.environ.get("CC", "gcc"), *arguments]
        return subprocess.run(command, check=True, capture_output=True, timeout=120).stdout

    macros = sorted(run(*_FLAGS, "-dM", "-E", source).splitlines())  # they name the compiler and the processor
    digest = hashlib.sha256(b"".join([*macros, repr(_FLAGS).encode(), source.read_bytes()])).hexdigest()
    library = cache_home() / f"{source.stem}-{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            run(*_FLAGS, "-c", source, "-o", f"{folder}/code.o")
            # Linked with no OpenMP of its own, so that it shares PyTorch's threads and does not fight them.
            run("-shared", f"{folder}/code.o", "-o", f"{folder}/code.so")
            Path(folder, "code.so").replace(library)
    return library
