"""The command finds what earlier releases stored. See tests/fixtures/README.md for the files."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from support import pocket

FIRST = pocket.FIXTURES / "released"
SECOND = FIRST / "2d84c82"
MODEL = ["--model", pocket.POCKET / "gptq-4bit", "--device", "cpu"]
THEN = ["-i", "max_tokens=12", "-i", "repetition_penalty=1.15"]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rows_of(cache):
    with closing(sqlite3.connect(cache)) as db:
        return set(db.execute("SELECT * FROM answers"))


def test_every_answer_that_the_first_release_stored_is_found(cogmill, tmp_path):
    for name in pocket.LORAS:
        pocket.copy(name, tmp_path / "loras")
    shutil.copy(FIRST / "command.sqlite", tmp_path / "out.jsonl.cache")
    assert cogmill("batch", FIRST / "rows.jsonl", "-o", "out.jsonl", "-n", 2, "--cache-only", *MODEL, *THEN)[0] == 0
    for now, then in zip(records(tmp_path / "out.jsonl"), records(FIRST / "answers.jsonl"), strict=True):
        # The text is made by today's code, which begins a chat's answer without SentencePiece's space.
        assert now["text"] in (then["text"], then["text"].removeprefix(" ")) and now | {"text": then["text"]} == then


@pytest.mark.parametrize(
    ("name", "flags"),
    [("rows.jsonl", ["-n", 2]), ("cells.csv", ["--template", "USER: Count to {text}.\nASSISTANT:"])],
)
def test_a_prompt_that_is_now_read_differently_is_answered_afresh_but_cache_only_has_the_old_answer(
    cogmill, tmp_path, name, flags
):
    def run(*more):
        _, _, err = cogmill("batch", SECOND / name, "-o", "out.jsonl", "--cache", cache, *MODEL, *THEN, *flags, *more)
        return records(tmp_path / "out.jsonl"), err

    pocket.copy("lora-robot", tmp_path)
    cache, old = shutil.copy(SECOND / "answers.sqlite", tmp_path), records((SECOND / name).with_suffix(".out.jsonl"))
    outdated = [record for record in old if record.get("now")]
    stored, err = run("--cache-only")
    assert stored == old
    assert f"{len(outdated)} answers came from an earlier release" in err and f"line {outdated[0]['line']}" in err

    renewed, err = run()
    assert "earlier release" not in err
    for before, after in zip(old, renewed, strict=True):
        if before.get("now") == "refused":
            assert "error" in after
        elif before.get("now"):
            assert after["prompt_tokens"] != before["prompt_tokens"]
        else:
            assert after == before
    assert rows_of(SECOND / "answers.sqlite") < rows_of(cache)


def test_openais_requests_are_found_at_another_context_too(cogmill, tmp_path):
    def choices(path):
        return [record["response"]["body"]["choices"] for record in records(path)]

    flags = ["-o", "out.jsonl", "--cache", shutil.copy(SECOND / "answers.sqlite", tmp_path), "--cache-only", *MODEL]
    status, _, err = cogmill("batch", SECOND / "requests.jsonl", *flags, "--cache-tokens", 128)
    assert status == 0 and "earlier release" not in err
    assert choices(tmp_path / "out.jsonl") == choices(SECOND / "requests.out.jsonl")
