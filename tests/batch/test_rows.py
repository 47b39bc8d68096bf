"""Reading a CSV whose quotes go wrong."""

import csv
import random

import pytest

from cogmill import limits
from cogmill.batch import rows
from cogmill.batch.columns import BARE


def read(path, lines):
    path.write_text("prompt,a,b,c,d,e,f,g\n" + "".join(lines))
    return list(rows.RowFile(path, BARE))


def plainly(lines):
    """What each record's first line gives, if reading begins afresh on the line after each fault."""
    found, at = {}, 0
    while at < len(lines):
        reader = csv.reader(lines[at:], strict=True)
        try:
            found[at + 2] = [cell for cell in next(reader) if cell.strip()]
            at += reader.line_num
        except csv.Error:
            found[at + 2] = None
            at += 1
    return {line: cells for line, cells in found.items() if cells != []}


def test_a_stray_quote_costs_only_its_own_line(tmp_path):
    rng = random.Random(0)
    for _ in range(500):
        lines = ["".join(rng.choices(['"', '""', '","', "x"], k=rng.randrange(3))) + "\n" for _ in range(3)] * 2
        rng.shuffle(lines)
        got = {
            row.line: None if "not valid CSV" in (row.error or "") else [*row.fields.values(), *row.carried.values()]
            for row in read(tmp_path / "in.csv", lines)
        }
        assert got == plainly(lines), lines


@pytest.mark.parametrize("line", ['1","pipe\n', 'a,"b\n', '"""\n'])
def test_no_line_is_read_more_than_twice_in_a_pass(tmp_path, monkeypatch, line):
    def counted(source, reader=csv.reader, **options):
        return reader((seen.append(text) or text for text in source), **options)

    seen = []
    monkeypatch.setattr(csv, "reader", counted)
    assert len(read(tmp_path / "in.csv", [line] * 500)) >= 250
    assert seen.count(line) <= 2 * 2 * 500  # the first pass looks for a column of parameters


def test_a_line_over_the_limit_costs_only_itself_even_above_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    (tmp_path / "in.csv").write_text(f"{'x' * 200}\nprompt\n{'x' * 200}\nHi\n")
    before = csv.field_size_limit()
    try:
        long, short = rows.RowFile(tmp_path / "in.csv", BARE)
    finally:
        csv.field_size_limit(before)
    assert "longer than the limit of 100" in long.error and short.fields == {"prompt": "Hi"}
