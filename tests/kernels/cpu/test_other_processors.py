"""The C sources compile for processors that this machine cannot run."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from cogmill.kernels.cpu import library

SOURCES = sorted(Path(library.__file__).with_name("src").glob("*.c"))


@pytest.mark.parametrize(
    ("machine", "target"),
    [("aarch64", "armv8-a"), ("aarch64", "armv8.2-a+dotprod"), ("x86_64", "sapphirerapids"), ("x86_64", "alderlake")],
)
def test_the_sources_compile_for(machine, target):
    compiler = "gcc" if platform.machine() == machine else f"{machine}-linux-gnu-gcc"
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    command = [compiler, f"-march={target}", "-fopenmp", "-fsyntax-only", "-Werror=implicit-function-declaration"]
    done = subprocess.run([*command, *SOURCES], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
