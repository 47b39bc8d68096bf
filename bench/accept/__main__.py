"""Prove and time cogmill on this machine. It needs no network, and exits with 1 if a check fails."""

import argparse
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench.accept.report import Report, Run
from bench.turns import describe
from cogmill import __version__

# Each step's function, and the share of the time that it may take at most. Those that matter most come first.
STEPS = {
    "cog": ("bench.accept.serving:through_cog", 0.3),
    "start": ("bench.accept.speed:first_start", 0.4),
    "speed": ("bench.accept.speed:table", 0.3),
    "features": ("bench.accept.small_models:features", 0.3),
    "formats": ("bench.accept.small_models:formats", 0.3),
    "families": ("bench.accept.small_models:families", 0.4),
    "others": ("bench.accept.speed:other_models", 0.5),
    "large": ("bench.accept.speed:large_model", 0.5),
    "split": ("bench.accept.speed:two_cards", 0.5),
    "peers": ("bench.accept.speed:peers", 0.5),
    "compiles": ("bench.accept.compiles:other_cards", 1.0),
    "tuning": ("bench.accept.speed:after_tuning", 1.0),
}
DEFAULT_STEPS = [name for name in STEPS if name != "tuning"]  # which takes five minutes by itself


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/accept", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)} [all but the last]")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--minutes", type=float, default=10, help="after which no step begins or goes on [10]")
    parser.add_argument("--output", type=Path, default=Path("accept.md"))
    parser.add_argument("--within", type=Path, help=argparse.SUPPRESS)  # a step's own process gets the work folder
    args = parser.parse_args()
    if unknown := [name for name in args.steps if name not in STEPS]:
        parser.error(f"there is no step named {unknown[0]!r}; the steps are {', '.join(STEPS)}")
    return args


def run_apart(command: list[str], report: Report, seconds: float) -> None:
    """A step that crashes or hangs, even on the card, takes nothing but its own process with it."""
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            if status := process.wait(seconds):
                report.add("its process", "FAILED", f"it ended with status {status}")
        except subprocess.TimeoutExpired:
            report.add("the rest", "not run", f"it was stopped after {seconds:.0f} s")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    args = arguments()
    if args.within:
        module, _, function = STEPS[args.steps[0]][0].partition(":")
        step = getattr(importlib.import_module(module), function)
        step(Run(Report(args.output, args.steps[0]), args.device, args.within))
        return 0

    budget, report = 60 * args.minutes, Report(args.output)
    deadline, names = time.monotonic() + budget, args.steps or DEFAULT_STEPS
    report.begin(f"cogmill {__version__} on {describe(args.device)}, with torch {torch.__version__}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory(prefix="cogmill-accept-") as work:
        flags = ["--device", args.device, "--output", str(args.output.absolute()), "--within", work]
        for name in names:
            own, left = Report(args.output, name), deadline - time.monotonic()
            if left <= 0:
                own.add("all", "not run", "the time was up")
            else:
                seconds = left if args.steps else min(left, STEPS[name][1] * budget)
                run_apart([sys.executable, "-m", "bench.accept", name, *flags], own, seconds)
    passed, failed, not_run = report.count("passed"), report.count("FAILED"), report.count("not run")
    print(f"{passed} passed, {failed} failed, {not_run} not run. The report is in {args.output}.")
    return 1 if failed or not passed + report.count("measured") else 0


if __name__ == "__main__":
    sys.exit(main())
