"""`scripts/accept`, on the small shapes that a CPU gets."""

import os
import subprocess
import sys

import pytest
from support.pocket import ROOT

from bench.accept.__main__ import DEFAULT_STEPS, run_apart
from bench.accept.report import Report, require


def rows(path):
    return [line.strip("| ").split(" | ") for line in path.read_text().splitlines()[4:]]


@pytest.mark.slow
def test_every_step_passes_or_says_why_it_cannot_run(tmp_path):
    steps = [step for step in DEFAULT_STEPS if step != "compiles"]
    command = [ROOT / "scripts/accept", *steps, "--device", "cpu", "--minutes", "60"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, capture_output=True)
    found = rows(tmp_path / "accept.md")
    assert done.returncode == 0, (found, done.stderr[-3000:])
    assert list(dict.fromkeys(row[0] for row in found)) == steps
    assert [row[0] for row in found if row[2] not in ("passed", "measured")] == [
        "features",
        "features",
        "large",
        "split",
    ]


def test_a_failure_a_crash_and_a_hang_each_leave_a_row(tmp_path):
    (report := Report(tmp_path / "report.md", "step")).begin("Title")
    report.check("wrong", lambda: require(False, "it said |\nno"))
    report.check("raises", lambda: 1 / 0)
    run_apart([sys.executable, "-c", "import os; os._exit(11)"], report, 60)
    run_apart([sys.executable, "-c", "import time; time.sleep(600)"], report, 0.1)
    assert [row[2] for row in rows(report.path)] == ["FAILED", "FAILED", "FAILED", "not run"]
    assert rows(report.path)[0] == ["step", "wrong", "FAILED", "it said / no"]
