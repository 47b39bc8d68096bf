"""Rows of prompts from JSONL, CSV or plain lines, as people and spreadsheets save them."""

import csv
import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from cogmill import limits
from cogmill.batch.columns import NEST, PARAMETERS, PROMPTS, Columns, nearest_parameter, output_names, plain
from cogmill.batch.template import Template
from cogmill.errors import InputError, brief

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "lines"}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_LINES = 50
_INDEX = "index"
_OWN_DATA = f"If {NEST} is data of your own, rename it"


@dataclass(frozen=True)
class FileRow:
    line: int
    fields: dict[str, Any]  # under their known names; from a CSV, all text
    carried: dict[str, Any]  # the other columns, such as an id
    error: str | None = None


class RowFile:
    """A row that cannot be read comes with an error, and the rest follow.

    It may be iterated more than once. A pass that finds other text than the first one did raises at its end.

    With a `template`, the columns that it names make the prompt. They are not parameters, whatever their names.
    """

    def __init__(
        self,
        path: Path,
        names: Collection[str],
        kind: str | None = None,
        encoding: str | None = None,
        template: Template | None = None,
    ) -> None:
        if not path.is_file():
            raise InputError(f"{path} is not a file")
        self.path, self.kind, self.template = path, kind or FORMATS.get(path.suffix.lower()), template
        self.columns = Columns(names, [*PROMPTS, *template.columns] if template else ())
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
        return self._rows(nested=self.has_params)

    @cached_property
    def has_params(self) -> bool:
        """Whether the column `params` holds parameters. Data sets have their own, so it does if any row names one."""
        return NEST not in self.columns.data and any(
            any(map(nearest_parameter, _as_object(value) or ()))
            for row in self._rows(nested=False)
            for name, value in row.carried.items()
            if plain(name) == NEST
        )

    def values(self) -> Iterator[tuple[int, Any]]:
        """What each line of JSONL or text holds, or an `InputError` in its place."""
        for number, line in self._lines():
            if not line.strip():
                continue
            try:
                _check_length(line)
                value = json.loads(line, object_pairs_hook=_object) if self.kind == "jsonl" else line.removesuffix("\n")
            except json.JSONDecodeError as error:
                if line.strip() == "[":
                    raise InputError(f"{self.path} is one JSON list; write one object on each line") from None
                value = InputError(f"not valid JSON: {error.msg} at column {error.colno}")
            except (ValueError, RecursionError) as error:
                value = InputError(str(error))
            yield number, value

    def _rows(self, *, nested: bool) -> Iterator[FileRow]:
        for number, value in self._table(self._lines()) if self.kind == "csv" else self.values():
            if isinstance(value, InputError):
                yield FileRow(number, {}, {}, str(value))
            elif _is_rows(value):
                yield FileRow(number, {}, {}, "it is a JSON list of rows; write one object on each line")
            else:
                yield self._row(number, value if isinstance(value, dict) else {"prompt": value}, nested=nested)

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

    def _table(self, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, dict[str, str] | InputError]]:
        opening = list(islice(lines, _TITLE_LINES))
        at, delimiter, header = self._header([line for _, line in opening])
        # pandas and R write the rows' numbers first, under no heading.
        names = [header[0] or output_names([_INDEX], header)[_INDEX], *header[1:]]
        if fault := self.columns.fault([name for name in names if name]):
            raise InputError(f"{self.path}, line {at + 1}: {fault}")
        self.title_lines = sum(bool(line.strip(f"{_DELIMITERS} \n")) for _, line in opening[:at])
        spaced = f"{delimiter} " in opening[at][1]  # then a space after a delimiter is layout, not text
        for number, cells in _records(chain(opening[at + 1 :], lines), delimiter, spaced):
            try:
                if isinstance(cells, csv.Error):
                    raise InputError(f"not valid CSV ({cells}); check its quotes")
                _check_length("".join(cells))
                named = list(zip(chain(names, [""] * len(cells)), cells, strict=False))
                if stray := [cell for name, cell in named if not name and cell.strip()]:
                    raise InputError(f"{brief(stray[0])} is under no heading; quote a text that holds {delimiter!r}")
            except InputError as error:
                yield number, error
                continue
            repeats_header = len(header) > 1 and [cell.strip() for cell in cells] == header
            if (filled := {name: cell for name, cell in named if cell.strip()}) and not repeats_header:
                yield number, filled

    def _header(self, lines: list[str]) -> tuple[int, str, list[str]]:
        """The first line with the columns that make a prompt. Under a single column, delimiters are text."""
        csv.field_size_limit(limits.BODY_BYTES + 1)  # the length at which lines are cut
        readings = (
            (at, mark, [cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])])
            for at, line in enumerate(lines)
            for mark in _NO_DELIMITER + _DELIMITERS
        )
        if template := self.template:
            found = list(readings)
            best = min(found, key=lambda reading: len(template.missing(reading[2])), default=(0, "", []))
            if template.missing(best[2]) == template.columns:  # the likeliest header, for the message
                best = max(found[: 5 * len(_DELIMITERS)], key=lambda reading: len(reading[2]), default=best)
            template.check([name for name in best[2] if name])
            return best
        for reading in readings:
            if not set(PROMPTS).isdisjoint(map(plain, reading[2])):
                return reading
        raise InputError(
            f"{self.path} has no prompt or messages column in its first {_TITLE_LINES} lines; "
            "--template makes prompts from other columns"
        )

    def _row(self, number: int, cells: dict[str, Any], *, nested: bool) -> FileRow:
        pairs, error = list(cells.items()), None
        if nested:
            pairs = [(name, value) for name, value in pairs if plain(name) != NEST]
            try:
                pairs += [pair for name, value in cells.items() if plain(name) == NEST for pair in _unnested(value)]
            except InputError as fault:
                error = str(fault)
        error = self.columns.fault([name for name, _ in pairs]) or error
        if len(pairs) > limits.COLUMNS:
            return FileRow(number, {}, {}, error)
        parameter = self.columns.parameter
        fields = {known: value for name, value in pairs if (known := parameter[name]) and value is not None}
        carried = {name: value for name, value in pairs if not parameter[name]}
        if self.template:
            blanks = self.template.missing(carried) if self.kind == "csv" else ()  # its empty cells were left out
            try:
                fields["prompt"] = self.template.fill(dict.fromkeys(blanks, "") | carried)
            except InputError as fault:
                error = error or str(fault)
        missing = None if fields.keys() & PROMPTS else "it has no prompt or messages"
        return FileRow(number, fields, carried, error or missing)


def _is_rows(value: Any) -> bool:
    """Any other list is a prompt: token ids or messages."""
    return isinstance(value, list) and any(isinstance(row, dict) and "role" not in row for row in value[:1])


def _as_object(value: Any) -> dict[str, Any] | None:
    """A JSON object, or its text, as a CSV has it."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value, object_pairs_hook=_object)
    return value if isinstance(value, dict) else None


def _unnested(params: Any) -> list[tuple[str, Any]]:
    """A `params` object as `params.NAME` columns."""
    if params in (None, ""):
        return []
    if (values := _as_object(params)) is None:
        raise InputError(f"{NEST}={brief(params)}: should be a JSON object with each name once. {_OWN_DATA}")
    for key in values:
        if plain(key) not in PARAMETERS:
            hint = f"Did you mean {close!r}? " if (close := nearest_parameter(key)) else ""
            raise InputError(f"{NEST} holds {brief(key)}, which is not a parameter. {hint}{_OWN_DATA}")
    return [(f"{NEST}.{plain(key)}", value) for key, value in values.items()]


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
    """CSV records by their first line. After a stray quote, reading resumes on the next line.

    A record goes on to another line only inside quotes. So of the lines that a broken record ran over, any that leaves
    a quote open would run on to the same fault. They are read one by one, and no line is read more than twice.
    """
    taken: list[tuple[int, str]] = []

    def read(source: Iterable[str]) -> list[str] | csv.Error:
        try:
            return next(csv.reader(source, delimiter=delimiter, skipinitialspace=spaced, strict=True))
        except csv.Error as error:
            return error

    def feed(first: tuple[int, str]) -> Iterator[str]:
        for numbered in chain([first], lines):
            taken.append(numbered)
            yield numbered[1]

    first = next(lines, None)
    while first is not None:
        taken.clear()
        yield first[0], (record := read(feed(first)))
        if isinstance(record, csv.Error) and len(taken) > 1:
            for number, line in taken[1:-1]:
                yield number, read([line])
            first = taken[-1]  # the line of the fault, which may begin a record of several lines
        else:
            first = next(lines, None)
