"""The tests that are too slow for every change: each kernel is compiled for the cards that are not here."""

import importlib.util
import os
import subprocess
import sys

from bench.accept.report import Run, require
from bench.fixtures import ROOT

_NEEDED = ("pytest", "xdist", "hypothesis", "triton")


def other_cards(run: Run) -> None:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        run.report.add("other cards", "not run", f"it needs {', '.join(missing)}, from the `test` extra")
        return

    def compiles() -> str:
        workers = min(4, len(os.sched_getaffinity(0)))
        flags = ["-q", "-m", "other_cards", f"--numprocesses={workers}", "tests/kernels/triton/test_compile.py"]
        done = subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=ROOT, capture_output=True, text=True)
        summary = done.stdout.strip().rpartition("\n")[2]
        require(done.returncode == 0, f"{summary}; see `scripts/test -m other_cards`")
        return summary

    run.report.check("other cards", compiles)
