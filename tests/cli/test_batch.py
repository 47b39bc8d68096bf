import csv
import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest
from support import pocket
from support.pocket import POCKET

from cogmill import LLM, limits
from cogmill.batch.columns import BARE
from cogmill.batch.output import as_text
from cogmill.batch.rows import FileRow, RowFile

MODEL = ["--model", POCKET / "gptq-4bit", "--device", "cpu"]
CLEAN = (
    'id,prompt,temperature,max_tokens\na,Count to three.,0,20\nb,"Repeat: red, ünd\nblue",0.7,9\nc,Tell me a story.,,\n'
)


def answers(records):
    return [(record.get("id", record.get("ID")), record["text"], record["seed"]) for record in records]


SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").replace("red\t", "red,").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("red;", "red,").replace("0.7", "0,7"),
    "letter case": CLEAN.replace("id,prompt,temperature,max_tokens", "ID, Prompt ,TEMPERATURE,Max Tokens"),
    "empty rows and columns": CLEAN.replace("\na", ",\n\n,,,\na") + " \n,,,,\n",
    "a space after each comma": CLEAN.replace(",", ", ").replace("red, ", "red,"),
    "pandas' index": "," + CLEAN.replace("\na,", "\n0,a,").replace("\nb,", "\n1,b,").replace("\nc,", "\n2,c,"),
    "a title": "sep=,\nMy prompts, week 3\n\n" + CLEAN,
}


def test_files_as_people_save_them(batch):
    status, clean, _ = batch("in.csv", CLEAN)
    assert status == 0 and clean[0]["text"] == "one, two, three." and [record["line"] for record in clean] == [2, 3, 5]
    for name, content in SAVED.items():
        status, records, _ = batch("IN.CSV", content, "--cache-only")
        assert (status, answers(records)) == (0, answers(clean)), name
    rows = [
        {"id": "a", "Prompt": "Count to three.", "temperature": 0, "max_new_tokens": 20},
        {"id": "c", "prompt": "Tell me a story."},
    ]
    jsonl = "\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig")
    assert answers(batch("in.jsonl", jsonl, "--cache-only")[1]) == answers(clean[::2])
    for name, content in (
        ("in.txt", "\nTell me a story.\r\n".encode("utf-16")),
        ("one.csv", "prompt\nTell me a story."),
    ):
        assert batch(name, content, "--cache-only")[1][0]["text"] == clean[2]["text"]


@pytest.mark.parametrize(
    ("table", "carried"),
    [
        ('"","prompt"\n"1","Hi"', {"index": "1"}),
        (",index,prompt\n0,7,Hi", {"input_index": "0", "index": "7"}),
        (",prompt\n,Hi\n,prompt", {}),
    ],
)
def test_a_first_column_with_no_heading_is_the_index(tmp_path, table, carried):
    (tmp_path / "in.csv").write_text(table)
    assert list(RowFile(tmp_path / "in.csv", BARE)) == [FileRow(2, {"prompt": "Hi"}, carried)]


def test_a_stop_string_that_looks_like_a_list_gets_one_warning(batch):
    status, _, err = batch("in.csv", "prompt,stop\na,[end]\nb,['.']\nc,['!']", "-i", "max_tokens=1")
    assert status == 0 and err.count("warning") == 1 and "line 3: A stop string looks like a list" in err


def test_a_bad_row_is_reported_by_line_and_the_others_go_on(batch):
    rows = [
        ('{"prompt": "Count to two."}', None),
        ("{oops", "not valid JSON"),
        ('{"prompt": "a", "top_p": 7}', "top_p=7"),
        ('{"prompt": "a", "temprature": 1}', "did you mean 'temperature'"),
        ('{"question": "a"}', "no prompt or messages"),
        ('{"prompt": "a", "lora": "parrot"}', "'parrot' is not loaded"),
        ('{"prompt": 7}', "should be text"),
        ('[{"prompt": "a"}, {"prompt": "b"}]', "one object on each line"),
        ('[{"role": "user", "content": "Count to two."}]', None),
        (json.dumps({"prompt": [5] * 600}), "600 tokens"),
        ('{"messages": [{"role": "user", "content": "Count to two."}], "max_tokens": 9}', None),
    ]
    status, records, err = batch(
        "in.jsonl", "\n".join(row for row, _ in rows), "-i", "temperature=0", "-i", "max_new_tokens=30"
    )
    assert status == 1
    for line, (record, (_, message)) in enumerate(zip(records, rows, strict=True), 1):
        assert record["line"] == line
        assert (
            record["text"] == "one, two." if message is None else message in record["error"] and f"line {line}: " in err
        )


def test_ambiguous_tables_name_the_cause(batch):
    table = 'prompt,max_tokens\na,1.024\nHello, you,3\n"unclosed,1\ncafé,1\nfine,1\n'.encode("cp1252")
    status, records, err = batch("in.csv", table)
    assert (status, records) == (2, []) and "is not utf-8" in err and "--encoding" in err
    for name in ("klingon", "hex"):
        assert "not a known text encoding" in batch("in.csv", table, "--encoding", name)[2]
    status, records, _ = batch("in.csv", table, "--encoding", "cp1252")
    causes = ["decimal mark or a thousands mark", "under no heading", "check its quotes"]
    assert status == 1 and all(cause in record["error"] for cause, record in zip(causes, records[:3], strict=True))
    assert [record["completion_tokens"] for record in records[3:]] == [1, 1]
    for name, content, message in [
        ("in.csv", "question\na", "no prompt or messages column"),
        ("in.jsonl", '{"question": "a"}', "only 'question'; --template"),
        ("in.csv", "prompt,Prompt\na,b", "given twice"),
        ("in.csv", "prompt,temperture\na,1", "did you mean"),
        ("in.csv", b"PK\x03\x04", "workbook"),
        ("in.dat", "a", "--format"),
        ("in.txt", "\n", "no prompts"),
    ]:
        status, records, err = batch(name, content)
        assert (status, records) == (2, []) and message in err


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["top_k=1", "top_k=2"], "top_k is given twice"),
        (["top_k"], "should be name=value"),
        (["topk=1"], "did you mean 'top_k'"),
        (["prompt=Hello"], "each row of the file brings its own"),
    ],
)
def test_a_bad_default_stops_the_batch(batch, pairs, message):
    status, records, err = batch("in.csv", CLEAN, *(flag for pair in pairs for flag in ("-i", pair)))
    assert (status, records) == (2, []) and message in err


def test_the_input_is_never_overwritten(cogmill, tmp_path):
    (tmp_path / "in.csv").write_text(CLEAN)
    assert cogmill("batch", "in.csv", "-o", tmp_path / "in.csv", *MODEL)[0] == 2
    assert (tmp_path / "in.csv").read_text() == CLEAN


@pytest.mark.parametrize(
    ("name", "status"),
    [("out.jsonl.partial", 0), (".out.jsonl.partial", 2), (".out.jsonl.lock", 2), ("out.jsonl.cache-journal", 2)],
)
def test_an_input_named_like_a_working_file_survives(batch, tmp_path, name, status):
    assert batch(name, CLEAN, "--format", "csv")[0] == status
    assert (tmp_path / name).read_text() == CLEAN


@pytest.mark.parametrize("later", ["a\n", "a\nb\nc\nd\n", "a\nx\nc\n"], ids=["shorter", "longer", "same size"])
def test_an_input_that_changes_during_the_run_gives_no_output(batch, tmp_path, monkeypatch, later):
    def edit_then_load(**options):
        (tmp_path / "in.txt").write_text(later)
        return LLM(**options)

    monkeypatch.setattr("cogmill.cli.batch_rows.LLM", edit_then_load)
    status, records, err = batch("in.txt", "a\nb\nc\n", "-i", "max_tokens=1")
    assert (status, records) == (2, []) and "in.txt changed during the run" in err
    assert not list(tmp_path.glob("*.partial"))


def test_empty_values_of_the_wrong_kind_are_errors(batch):
    wrong = [
        *({"prompt": value} for value in (0, False, [], {})),
        *({"messages": value} for value in (0, False, [], {})),
        *({"prompt": "a", name: 0} for name in ("system_prompt", "prompt_template", "lora", "messages")),
    ]
    lines = [*map(json.dumps, wrong), "0", "[]", '{"prompt": "a", "prompt": "b"}', '{"prompt": [1, 9], "lora": null}']
    status, records, _ = batch("in.jsonl", "\n".join(lines), "-i", "max_tokens=1")
    named = [*(name for *_, name in wrong), "prompt", "prompt", "'prompt'", ""]
    assert status == 1 and [re.split("[ =]", record.get("error", ""))[0] for record in records] == named


def test_an_output_fed_back_in_loses_no_column(batch):
    row = {"prompt": "a", "text": "1", "input_text": "2", "input_input_text": "3", "line": "4", "Text": "5"}
    _, (record, _), _ = batch("in.jsonl", f'{json.dumps(row)}\n"b"', "-i", "max_tokens=1")
    names = ["input_input_input_text", "input_text", "input_input_text", "input_line", "Text"]
    assert [record[name] for name in names] == list("12345") and record["line"] == 1


def test_a_word_near_a_parameter_is_copied_with_a_warning(batch):
    words = ["speed", "message", "prompts", "stops", "flora", "temperate", "temperatura", "temperature_c"]
    table = f"prompt,{','.join(words)},\x1b[2Jid\na{',x' * len(words)},y"
    status, (record,), err = batch("in.csv", table, "-i", "max_tokens=1")
    assert status == 0 and all(record[word] == "x" and f"column {word!r} has no effect" in err for word in words)
    assert record["\x1b[2Jid"] == "y" and "\x1b[2J" not in err and r"\x1b[2Jid" in err


def test_the_limit_on_columns(batch):
    names = ["prompt", *(f"c{n}" for n in range(limits.COLUMNS))]
    status, (record,), _ = batch("in.csv", ",".join(names[:-1]) + "," * 9000 + "\na,b", "-i", "max_tokens=1")
    assert status == 0 and record["c0"] == "b"
    status, records, err = batch("in.csv", ",".join(names) + "\na")
    assert (status, records) == (2, []) and "4,097 columns; the limit is 4,096" in err
    status, records, _ = batch("in.jsonl", json.dumps(dict.fromkeys(names, "a")) + '\n"a"', "-i", "max_tokens=1")
    assert status == 1 and "the limit is 4,096" in records[0]["error"] and "text" in records[1]
    status, records, err = batch("in.jsonl", "\n".join(json.dumps({"prompt": "a", name: 1}) for name in names[1:]))
    assert (status, records) == (2, []) and "limit of 4,096 columns" in err


def test_only_what_a_spreadsheet_would_change_is_marked():
    same = "2 apples|42|R2-D2|Route 66|1, 2, 3|It is 4.|May I have 2?|3 maybe|1st|2 + 2|B12|H2O|Paris|7 days|no 'x'|"
    assert [text for text in same.split("|") if as_text(text) != text] == []
    changed = " 42|4.|1.50|1,000|123456789012|50%|$5|(7)|1 1/2|2024-01-05|2024-01-05 10:30|3:45|3 pm|SEPT2|5 May 2020"
    assert [text for text in changed.split("|") if as_text(text) != f"'{text}"] == []


def test_text_in_a_csv_stays_text(cogmill, tmp_path):
    for text in ("=1+1", " @SUM(A1)", "-5", "+1", "\t=a", "007", "1/2", "March 3", "TRUE", "1e5", "'quoted"):
        assert as_text(text) == f"'{text}"
    assert as_text("Paris") == "Paris"
    (tmp_path / "in.csv").write_text('note,prompt\n=A1,"=cmd|x,""\n🦙"\n')
    settings = ["-i", "echo=true", "-i", "max_new_tokens=0", "-i", "prompt_template={prompt}", "-n", 2]
    assert cogmill("batch", "in.csv", "-o", "out.csv", *MODEL, *settings)[0] == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [(row["note"], row["answer"], row["text"]) for row in csv.DictReader(file)] == [
            ("'=A1", n, "'=cmd|x,\"\n🦙") for n in "01"
        ]


def test_killed_halfway_and_run_again(cogmill, tmp_path, monkeypatch):
    def stored():
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(f"file:{tmp_path}/out.jsonl.cache?mode=ro", uri=True)) as db,
        ):
            return db.execute("SELECT count(*) FROM answers").fetchone()[0]
        return 0

    (tmp_path / "in.txt").write_text("\n".join(["Tell me a story.", *(f"Repeat: {n % 900}" for n in range(999))]))
    arguments = ["batch", "in.txt", *MODEL, "-i", "max_new_tokens=12", "-i", "temperature=1", "-o"]
    with subprocess.Popen(
        [sys.executable, "-m", "cogmill", *arguments, "out.jsonl"], stderr=subprocess.DEVNULL
    ) as first:
        pocket.eventually(lambda: stored() >= 400, 300)
        first.kill()
    assert not (tmp_path / "out.jsonl").exists()
    with closing(sqlite3.connect(tmp_path / "out.jsonl.cache")) as db:
        (finished,) = db.execute("SELECT count(*) FROM answers").fetchone()

    submitted, submit = [], LLM.submit
    monkeypatch.setattr(LLM, "submit", lambda *args: submitted.append(1) or submit(*args))
    assert cogmill(*arguments, "out.jsonl")[0] == 0 and len(submitted) == 1000 - finished > 0
    assert cogmill(*arguments, "unbroken.jsonl")[0] == 0
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()
