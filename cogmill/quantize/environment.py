"""The Python that runs the quantizer. gptqmodel pins numpy, so it gets an environment of its own."""

import hashlib
import importlib.util
import logging
import site
import subprocess
import sys
import venv
from pathlib import Path

from filelock import FileLock

from cogmill.errors import ModelError
from cogmill.options import LoadOptions, cache_home

log = logging.getLogger(__name__)

REQUIREMENTS = ("gptqmodel==7.6.0", "peft==0.22.0", "transformers==5.27.1")  # the `quantize` extra


def quantizer_python(options: LoadOptions) -> Path:
    """This Python if it has the extra. Otherwise one that also sees this one's packages, torch above all."""
    if importlib.util.find_spec("gptqmodel"):
        return Path(sys.executable)
    name = hashlib.sha256(repr((sys.prefix, sys.version, REQUIREMENTS)).encode()).hexdigest()[:16]
    folder = Path(options.cache_dir or cache_home()).expanduser().absolute() / "quantizer" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "ready").exists():
            if options.local_files_only:
                raise ModelError("the quantizer is not installed yet, and local_files_only is on")
            _install(folder)
            (folder / "ready").touch()
    return folder / "bin/python"


def _install(folder: Path) -> None:
    log.info("Installing %s into %s. This happens once.", REQUIREMENTS[0], folder)
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "cogmill.pth").write_text("\n".join(site.getsitepackages()))
    command = [str(folder / "bin/python"), "-I", "-m", "pip", "install", "--no-compile", *REQUIREMENTS]
    with (folder / "install.log").open("w") as output:
        if subprocess.run(command, stdout=output, stderr=output, check=False).returncode:
            raise ModelError(f"the quantizer could not be installed; see {output.name}")
