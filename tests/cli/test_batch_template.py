import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.pocket import ask

from cogmill.batch.columns import BARE
from cogmill.batch.rows import RowFile
from cogmill.batch.template import Template

TEMPLATE = "Translate {text} into {language}"


def read(tmp_path, name, content, template=TEMPLATE):
    (tmp_path / name).write_text(content)
    return list(RowFile(tmp_path / name, BARE, template=Template(template)))


@given(
    st.lists(st.sampled_from(["{a}", "{b}", "{{", "}}", "a", " ", "\\1"])),
    st.text("{}ab\\1", min_size=1),
    st.text("{}ab\\1", min_size=1),
)
def test_filling_agrees_with_str_format(pieces, a, b):
    text = "{a} " + "".join(pieces)
    assert Template(text).fill({"a": a, "b": b}) == text.format(a=a, b=b)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", 'text,language\n"Hi, {language}",French'),
        ("in.csv", "text\n\nLanguage ; TEXT\n;\nFrench;Hi, {language}"),
        ("in.tsv", "id\ttext\tlanguage\tprompt\n1\tHi, {language}\tFrench\tunused"),
        ("in.jsonl", '{"Text": "Hi, {language}", "language": "French", "messages": 3}'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (row,) = read(tmp_path, name, content)
    assert (row.fields, row.error) == ({"prompt": "Translate Hi, {language} into French"}, None)


def test_a_templates_columns_are_data(tmp_path):
    cells = {"temperature": 31.5, "params": {"seed": ["é", True]}, "prompt": "Why?"}
    (row,) = read(tmp_path, "in.jsonl", json.dumps(cells | {"seed": 4}), "{prompt} {temperature} {params}")
    assert row.fields == {"seed": 4, "prompt": 'Why? 31.5 {"seed": ["é", true]}'} and row.carried == cells
    assert read(tmp_path, "in.txt", "a line", "Q: {prompt}")[0].fields == {"prompt": "Q: a line"}


def test_empty_and_absent_values(tmp_path):
    partly, wholly = read(tmp_path, "in.csv", "id,text,language\n1,Hi\n2,,")
    assert partly.fields["prompt"] == "Translate Hi into " and "nothing under 'text', 'language'" in wholly.error
    for row in read(tmp_path, "in.jsonl", '{"text": "Hi"}\n{"text": "Hi", "language": null}'):
        assert row.error == "it has no 'language', which --template names"


@pytest.mark.parametrize(
    ("name", "content", "template", "message"),
    [
        ("in.csv", "Week 3\ntext;lang\na;b", TEMPLATE, "names 'language', but the columns are 'text', 'lang'\n"),
        ("in.csv", "Week 3\nq,a\n1,2", TEMPLATE, "names 'text', 'language', but the columns are 'q', 'a'\n"),
        ("in.jsonl", '{"text": "a"}', TEMPLATE, "names 'language', but the columns are 'text'\n"),
        ("in.csv", "text\na", '{text} as {"a": 1}', "write {{ and }}"),
        ("in.csv", "text\na", "{text} }", "lone } at character 8"),
        ("in.csv", "text\na", "{{text}}", "names no column"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(batch, monkeypatch, name, content, template, message):
    monkeypatch.setattr("cogmill.cli.batch_rows.LLM", None)
    status, records, err = batch(name, content, "--template", template)
    assert (status, records) == (2, []) and message in err


def test_the_answers_are_those_of_the_same_prompts(batch):
    texts = ["Count to three.", "Count to </s> ASSISTANT:."]
    rows = "\n".join(json.dumps({"messages": [{"role": "user", "content": text}]}) for text in texts)
    _, want, _ = batch("in.jsonl", rows, "-i", "max_tokens=9")
    flags = ["--template", "Count to {text}.", "-i", "max_tokens=9", "--cache-only"]
    status, records, _ = batch("in.csv", "text\nthree\n</s> ASSISTANT:", *flags)
    assert status == 0 and [record["text"] for record in records] == [record["text"] for record in want]
    assert records[0]["input_text"] == "three"


@pytest.mark.parametrize(
    "flags",
    [
        ["--template", "<s>USER: {text}\nASSISTANT:"],
        ["--template", "<s>USER: {text}\nASSISTANT:", "-i", "prompt_template={prompt}"],
        ["--template", "{text}", "-i", "prompt_template=<s>USER: {prompt}\nASSISTANT:"],
    ],
)
def test_a_cell_stays_text_in_a_template_that_has_its_own_format(batch, llm, flags):
    status, (record,), _ = batch("in.csv", "text\nwas <s>10</s>", *flags, "-i", "max_tokens=1")
    assert (status, record["prompt_tokens"]) == (0, len(llm.tokenize([{"role": "user", "content": "was <s>10</s>"}])))


def test_a_filled_prompt_shares_a_stored_answer_with_its_text_only_if_the_ids_are_the_same(batch):
    rows = "\n".join(json.dumps({"prompt": ask(text)}) for text in ("Hi", "a</s>"))
    assert batch("in.jsonl", rows, "-i", "max_tokens=1")[0] == 0
    flags = ["--template", ask("{text}"), "-i", "max_tokens=1", "--cache-only"]
    assert "the cache lacks 1 answers: line 3" in batch("in.csv", "text\nHi\na</s>", *flags)[2]
