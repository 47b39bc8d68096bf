"""The two exllamas' CUDA extensions: those that the full image holds, or else a build made at first use and kept.

Left alone, each library compiles as it is imported. That needs ninja on PATH, which it is not in the image, waits for
ever on the lock of a build that was killed, and starts again whenever the files' times change, as in a new image.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import torch

from cogmill import hardware
from cogmill.errors import ModelError
from cogmill.options import LoadOptions, cache_home
from cogmill.runtimes.outside import cuda_build

log = logging.getLogger(__name__)

_COMPILING_MODULES = {"exllamav2": "exllamav2.ext", "exllama": "exllama.cuda_ext"}


def cards_in_use(options: LoadOptions, device: torch.device) -> list[torch.device]:
    split = (options.gpu_split or ())[: torch.cuda.device_count()]
    return [torch.device("cuda", n) for n in range(len(split))] or [device]


def provide(library: str, cards: Sequence[torch.device] = ()) -> None:
    """Make the library's extension importable, and refuse a build that has no code for one of the cards."""
    extension = f"{library}_ext"
    if (installed := importlib.util.find_spec(extension)) is not None and installed.origin is not None:
        file = Path(installed.origin)
    else:
        file = _built(library, extension)
        sys.path.append(str(file.parent))
    for card in cards:
        if reason := cuda_build.obstacle(file, library, card):
            raise ModelError(reason)


def _built(library: str, extension: str) -> Path:
    cards = sorted({torch.cuda.get_device_capability(n) for n in range(torch.cuda.device_count())})
    versions = (importlib.metadata.version(library), torch.__version__, sysconfig.get_config_var("SOABI"))
    key = hashlib.sha256(repr((versions, os.environ.get("TORCH_CUDA_ARCH_LIST") or cards)).encode()).hexdigest()
    file = cache_home().absolute() / "extensions" / f"{library}-{key[:16]}" / f"{extension}.so"
    if not file.exists():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not file.exists():
                    _compile(library, file, lock)
        except OSError as error:
            raise ModelError(f"{file.parent} cannot be written ({error.strerror}); set XDG_CACHE_HOME") from None
    return file


def _compile(library: str, file: Path, lock: IO[str]) -> None:
    """Have the library compile itself in a child, which shares the lock in case it outlives this process.

    A build that was cut short goes on from the units that it had finished.
    """
    scratch = file.with_name(".build.partial")
    (build := scratch / file.stem).mkdir(parents=True, exist_ok=True)
    for leftover in ("lock", file.name):
        (build / leftover).unlink(missing_ok=True)
    environment = {
        "MAX_JOBS": str(hardware.cpu_threads()),
        **os.environ,
        "PATH": os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")]),
        "PYTHONPATH": os.pathsep.join([*sys.path, str(build)]),  # exllama imports what it has built by name
        "TORCH_EXTENSIONS_DIR": str(scratch),
    }
    log.info("Compiling %s for this card, once. It takes several minutes.", library)
    with (output := scratch / "build.log").open("w") as out:
        command = [sys.executable, "-c", f"import {_COMPILING_MODULES[library]}"]
        child = subprocess.run(command, env=environment, stdout=out, stderr=out, pass_fds=[lock.fileno()], check=False)
    if child.returncode:
        last_line = output.read_text(errors="replace").strip().rpartition("\n")[2][:200]
        raise ModelError(f"{library} could not be compiled ({last_line}). It needs nvcc and g++; see {output}")
    (build / file.name).replace(file)
    shutil.rmtree(scratch)
