"""Answers to a JSONL or CSV file, which appears only when it is whole."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cogmill.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
# What a spreadsheet would not leave as text: a formula, a truth value, and anything that could be a number or a date.
_NOT_TEXT = re.compile(
    r"\s*[=+\-@'].*|[\t\r].*|\s*(true|false)\s*|(?=.*\d)(.{1,24}|[\d\s.,eE]+)", re.IGNORECASE | re.DOTALL
)


def check_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise InputError(f"{path} should be a file that ends in {', '.join(SUFFIXES)}", "output")


def as_text(text: str) -> str:
    """A spreadsheet's own mark for text is an apostrophe in front. Taking one off always gives the text back."""
    return f"'{text}" if _NOT_TEXT.fullmatch(text) else text


@contextmanager
def writer(path: Path, columns: Sequence[str]) -> Iterator[Callable[[dict[str, Any]], object]]:
    suffix, unfinished = path.suffix.lower(), path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except Timeout:
        raise InputError(f"{path} is being written by another run", "output") from None
    table = suffix in (".csv", ".tsv")
    with (
        lock,
        unfinished.open("w", encoding="utf-8-sig" if table else "utf-8", errors="backslashreplace", newline="") as file,
    ):
        if table:
            rows = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
            rows.writerow(map(as_text, columns))
            yield lambda record: rows.writerow(_cell(name, record.get(name)) for name in columns)
        else:
            yield lambda record: file.write(json.dumps(record, ensure_ascii=False) + "\n")
        file.close()
        unfinished.replace(path)


def _cell(column: str, value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    return as_text(value) if column == "text" or value.lstrip().startswith(("=", "+", "-", "@")) else value
