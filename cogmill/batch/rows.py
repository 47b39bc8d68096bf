"""Rows of prompts from JSONL, CSV or plain lines, as people and spreadsheets save them."""

import csv
import hashlib
import json
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from cogmill import limits
from cogmill.batch.columns import Columns, plain
from cogmill.errors import InputError, brief

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "lines"}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_LINES = 50


@dataclass(frozen=True)
class FileRow:
    line: int
    fields: dict[str, Any]  # under their known names; from a CSV, all text
    carried: dict[str, Any]  # the other columns, such as an id
    error: str | None = None


class RowFile:
    """A row that cannot be read comes with an error, and the rest follow.

    It may be iterated more than once. A pass that finds other text than the first one did raises at its end.
    """

    def __init__(
        self, path: Path, names: Collection[str], kind: str | None = None, encoding: str | None = None
    ) -> None:
        if not path.is_file():
            raise InputError(f"{path} is not a file")
        self.path, self.columns, self.kind = path, Columns(names), kind or FORMATS.get(path.suffix.lower())
        if self.kind not in FORMATS.values():
            raise InputError(f"{path} does not end in {', '.join(FORMATS)}: give --format jsonl, csv or lines")
        with path.open("rb") as file:
            start = file.read(4)
        if start[:4] in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or start[:2] == b"\x1f\x8b":
            raise InputError(f"{path} is a workbook or an archive: save it as CSV, or unpack it")
        self._encoding = encoding or json.detect_encoding(start)
        self._digest: bytes | None = None
        self.title_lines = 0

    def __iter__(self) -> Iterator[FileRow]:
        return self._table(self._lines()) if self.kind == "csv" else self._line_by_line(self._lines())

    def _lines(self) -> Iterator[tuple[int, str]]:
        digest = hashlib.sha256()
        try:
            with self.path.open(encoding=self._encoding) as file:
                for number, line in _numbered(file):
                    digest.update(line.encode())
                    yield number, line
        except LookupError:
            raise InputError(f"--encoding {brief(self._encoding)} is not a known text encoding") from None
        except UnicodeError:
            raise InputError(
                f"{self.path} is not {self._encoding}: save it as UTF-8, or give --encoding (such as cp1252)"
            ) from None
        self._digest = self._digest or digest.digest()
        if self._digest != digest.digest():
            raise InputError(f"{self.path} changed during the run. Run again: the finished answers are kept")

    def _line_by_line(self, lines: Iterator[tuple[int, str]]) -> Iterator[FileRow]:
        for number, line in lines:
            if not line.strip():
                continue
            try:
                _check_length(line)
                content = (
                    json.loads(line, object_pairs_hook=_object) if self.kind == "jsonl" else line.removesuffix("\n")
                )
            except json.JSONDecodeError as error:
                if line.strip() == "[":
                    raise InputError(f"{self.path} is one JSON list; write one object on each line") from None
                yield FileRow(number, {}, {}, f"not valid JSON: {error.msg} at column {error.colno}")
            except (ValueError, RecursionError) as error:
                yield FileRow(number, {}, {}, str(error))
            else:
                yield self._row(number, list(content.items()) if isinstance(content, dict) else [("prompt", content)])

    def _table(self, lines: Iterator[tuple[int, str]]) -> Iterator[FileRow]:
        opening = list(islice(lines, _TITLE_LINES))
        at, delimiter, header = self._header([line for _, line in opening])
        self.title_lines = sum(bool(line.strip(f"{_DELIMITERS} \n")) for _, line in opening[:at])
        spaced = f"{delimiter} " in opening[at][1]  # then a space after a delimiter is layout, not text
        for number, cells in _records(chain(opening[at + 1 :], lines), delimiter, spaced):
            try:
                if isinstance(cells, csv.Error):
                    raise InputError(f"not valid CSV ({cells}); check its quotes")
                _check_length("".join(cells))
                named = list(zip(chain(header, [""] * len(cells)), cells, strict=False))
                if stray := [cell for name, cell in named if not name and cell.strip()]:
                    raise InputError(f"{brief(stray[0])} is under no heading; quote a text that holds {delimiter!r}")
            except InputError as error:
                yield FileRow(number, {}, {}, str(error))
                continue
            repeats_header = len(header) > 1 and [cell.strip() for cell in cells] == header
            if (filled := [(name, cell) for name, cell in named if cell.strip()]) and not repeats_header:
                yield self._row(number, filled)

    def _header(self, lines: list[str]) -> tuple[int, str, list[str]]:
        """The first line with a prompt or messages column. Under a single column, delimiters are text."""
        csv.field_size_limit(limits.BODY_BYTES)
        for at, line in enumerate(lines):
            for delimiter in _NO_DELIMITER + _DELIMITERS:
                header = [
                    cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                ]
                if {"prompt", "messages"} & set(map(plain, header)):
                    if error := self.columns.fault([name for name in header if name]):
                        raise InputError(f"{self.path}, line {at + 1}: {error}")
                    return at, delimiter, header
        raise InputError(f"{self.path} has no prompt or messages column in its first {_TITLE_LINES} lines")

    def _row(self, number: int, pairs: list[tuple[str, Any]]) -> FileRow:
        error = self.columns.fault([name for name, _ in pairs])
        if len(pairs) > limits.COLUMNS:
            return FileRow(number, {}, {}, error)
        parameter = self.columns.parameter
        fields = {known: value for name, value in pairs if (known := parameter[name]) and value is not None}
        carried = {name: value for name, value in pairs if not parameter[name]}
        missing = None if fields.keys() & {"prompt", "messages"} else "it has no prompt or messages"
        return FileRow(number, fields, carried, error or missing)


def _check_length(text: str) -> None:
    if len(text) >= limits.BODY_BYTES:
        raise InputError(f"it is longer than the limit of {limits.BODY_BYTES:,} characters")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two values without a word."""
    if len(content := dict(pairs)) < len(pairs):
        raise InputError(f"{brief(Counter(name for name, _ in pairs).most_common(1)[0][0])} is given twice")
    return content


def _numbered(file: TextIO) -> Iterator[tuple[int, str]]:
    """Lines, each cut at the limit. Files that were joined have a byte-order mark in the middle too."""
    number = 0
    while line := file.readline(limits.BODY_BYTES + 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(2**20)
        yield (number := number + 1), line.removeprefix("\ufeff")


def _records(
    lines: Iterator[tuple[int, str]], delimiter: str, spaced: bool
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """CSV records by their first line. After a stray quote, reading resumes on the next line."""
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while numbered := again.popleft() if again else next(lines, None):
            taken.append(numbered)
            yield numbered[1]

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True), None)
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            yield taken[0][0], error
            continue
        if cells is None:
            return
        yield taken[0][0], cells
