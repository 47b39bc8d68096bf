"""Answers to a JSONL or CSV file, which appears only when it is whole."""

import csv
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from filelock import FileLock, Timeout

from cogmill.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
TABLES = (".csv", ".tsv")
_FORMULA_STARTS = ("=", "+", "-", "@")
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    "|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_NUMBER = r"\(?([$€£¥] ?)?-?(\d+([., ]\d{3})*([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?( ?[%$€£¥])?\)?"
_DATE = (
    r"(\d+ )?\d{1,4}[/.-]\d{1,4}([/.-]\d{1,4})?"  # or a fraction
    rf"|\d{{1,4}}[ ./-]{{0,2}}{_MONTH}([ ,./-]{{0,2}}\d{{1,4}})?"
    rf"|{_MONTH}[ ./-]{{0,2}}\d{{1,4}}([ ,/-]{{1,2}}\d{{2,4}})?"
)
_TIME = r"\d{1,4}(:\d{1,2}){1,2}([.,]\d+)?( ?[ap]m?)?|\d{1,2} ?[ap]m"
# What a spreadsheet reads as a value, and then writes in its own way. It gives back a short whole number as it was.
_VALUE = re.compile(rf"true|false|{_NUMBER}|({_DATE})([ t]({_TIME}))?|{_TIME}", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"0|[1-9]\d{0,10}")

Write: TypeAlias = Callable[[dict[str, Any]], object]


def check_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise InputError(f"{path} should be a file that ends in {', '.join(SUFFIXES)}", "output")


def working_files(path: Path) -> tuple[Path, Path]:
    """The unfinished output and its lock."""
    return path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.lock")


def as_text(text: str) -> str:
    """A spreadsheet's own mark for text is an apostrophe in front. Taking one off always gives the text back."""
    runs = text.startswith(("\t", "\r", "'")) or text.lstrip().startswith(_FORMULA_STARTS)
    changes = _VALUE.fullmatch(text.strip(" ")) and not _WHOLE_NUMBER.fullmatch(text)
    return f"'{text}" if runs or changes else text


@contextmanager
def writer(path: Path, columns: Sequence[str] = (), optional: Sequence[str] = ()) -> Iterator[Write]:
    """A table has `columns`, and then those in `optional` that some record has. Those hold parts of the answer."""
    suffix, (unfinished, lock_file) = path.suffix.lower(), working_files(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_file).acquire(timeout=0)
    except Timeout:
        raise InputError(f"{path} is being written by another run", "output") from None
    table = suffix in TABLES
    with (
        lock,
        ExitStack() as cleanup,
        unfinished.open("w", encoding="utf-8-sig" if table else "utf-8", errors="backslashreplace", newline="") as file,
    ):
        cleanup.callback(unfinished.unlink, missing_ok=True)
        if table:
            with _table(file, "\t" if suffix == ".tsv" else ",", columns, optional) as write:
                yield write
        else:
            yield lambda record: file.write(json.dumps(record, ensure_ascii=False) + "\n")
        file.close()
        unfinished.replace(path)


@contextmanager
def _table(file: TextIO, delimiter: str, columns: Sequence[str], optional: Sequence[str]) -> Iterator[Write]:
    """The records wait on disk, since the last of them may add to the header."""
    used: set[str] = set()
    with tempfile.TemporaryFile("w+", dir=Path(file.name).parent) as waiting:

        def write(record: dict[str, Any]) -> None:
            used.update(record)
            print(json.dumps(record), file=waiting)

        yield write
        header, answers = [*columns, *(name for name in optional if name in used)], {"text", *optional}
        rows = csv.writer(file, delimiter=delimiter)
        rows.writerow(map(as_text, header))
        waiting.seek(0)
        for record in map(json.loads, waiting):
            rows.writerow(_cell(record.get(name), is_answer=name in answers) for name in header)


def _cell(value: Any, *, is_answer: bool) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    formula = value.lstrip().startswith(_FORMULA_STARTS) and not re.fullmatch(r"-\d+([.,]\d+)?", value)
    return as_text(value) if is_answer or formula else value
