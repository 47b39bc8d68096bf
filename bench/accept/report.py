"""The report: a Markdown table, to which each step's process appends a row as soon as it has a result."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from cogmill.kernels.comparison import last_line

Result: TypeAlias = Literal["passed", "FAILED", "measured", "not run"]


class NotAcceptedError(Exception):
    """A check ran, and its result is wrong."""


@dataclass(frozen=True)
class Report:
    path: Path
    step: str = ""

    def begin(self, title: str) -> None:
        self.path.write_text(f"# {title}\n\n| Step | Check | Result | Detail |\n|---|---|---|---|\n")

    def add(self, check: str, result: Result, detail: str = "") -> None:
        cells = [" ".join(cell.replace("|", "/").split()) for cell in (self.step, check, result, detail)]
        with self.path.open("a") as file:
            file.write(f"| {' | '.join(cells)} |\n")
        print(f"{result:8}  {self.step}: {check}. {cells[3]}", flush=True)

    def check(self, name: str, work: Callable[[], str]) -> None:
        """`work` returns what it found, or raises. A failure does not stop the step's other checks."""
        try:
            self.add(name, "passed", work())
        except NotAcceptedError as error:
            self.add(name, "FAILED", str(error))
        except Exception as error:
            traceback.print_exc()
            self.add(name, "FAILED", last_line(error))

    def count(self, result: Result) -> int:
        return self.path.read_text().count(f" | {result} | ")


@dataclass(frozen=True)
class Run:
    """What a step is given."""

    report: Report
    device: str
    work: Path  # for models and caches; it is deleted at the end


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise NotAcceptedError(otherwise)
