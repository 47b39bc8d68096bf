import csv
import io
import itertools
import json
import re
import shutil
from contextlib import contextmanager

import pytest
from support import pocket, tool_models
from support.pocket import ANSWERS, GREEDY, HELLO, POCKET

from cogmill import LLM, BusyError, InputError, Params
from cogmill.adapters.registry import Registry
from cogmill.batch.columns import BARE, PARAMETERS, Columns
from cogmill.cli.batch_inputs import defaults_of

SHORT = ["-i", "max_tokens=2"]


def jsonl(*rows):
    return "\n".join(map(json.dumps, rows))


def test_no_later_parameter_claims_or_resembles_a_column():
    later = [name for name in PARAMETERS if name not in BARE]
    assert len(BARE) == 26 and {"choices", "tools", "grammar", "replicate_weights"} <= set(later)
    assert Params.model_fields.keys() <= set(PARAMETERS)
    columns = Columns(BARE)
    assert columns.fault([*later, "json_shema", "choice"]) is None
    assert set(columns.parameter.values()) == {None} and not columns.resembles


def test_every_way_to_write_a_parameter_gives_one_answer(batch):
    params = {"regex": " ?[a-f]{3}", "top_k": -1, "max_tokens": 9, "temperature": 1.5, "ignore_eos": False}
    status, (want,), _ = batch("in.jsonl", jsonl({"prompt": "Hi", "params": params}))
    assert status == 0 and re.fullmatch(params["regex"], want["text"]) and "params" not in want
    quoted = json.dumps(params).replace('"', '""')
    for name, content, flags in [
        ("in.jsonl", jsonl({"prompt": "Hi", **{f"params.{name}": value for name, value in params.items()}}), []),
        ("in.csv", f'prompt,Params\nHi,"{quoted}"', []),
        ("in.csv", "Prompt;Params.Regex;TOP_K;params.max tokens;params.temperature\nHi; ?[a-f]{3};-1;9;1,5", []),
        ("in.txt", "Hi", [flag for key, value in params.items() for flag in ("-i", f"{key}={value}")]),
    ]:
        status, (record,), _ = batch(name, content, "--cache-only", *flags)
        assert (status, record["text"], record["seed"]) == (0, want["text"], want["seed"]), content


def test_constraints_beside_columns_of_the_same_names(batch, tmp_path):
    schema = {"type": "object", "properties": {"b": {"const": 1}, "a": {"enum": ["x"]}}, "required": ["b", "a"]}
    schema["additionalProperties"] = False
    own = {"choices": ["A", "B"], "tools": "hammer", "grammar": "good"}
    given = [{"choices": ["=yes"]}, {"grammar": 'start: "o" "k"'}, {"json_schema": schema}]
    status, records, _ = batch("in.jsonl", jsonl(*({"prompt": "Hi", **own, "params": one} for one in given)))
    assert status == 0 and all(own.items() <= record.items() for record in records)
    assert [record["text"] for record in records[:2]] == ["=yes", "ok"]
    assert json.loads(records[2]["text"]) == {"b": 1, "a": "x"}
    (tmp_path / "schema.json").write_text(json.dumps(schema, indent=2))
    assert json.loads(batch("in.txt", "Hi", "-i", "json_schema=@schema.json")[1][0]["text"]) == {"b": 1, "a": "x"}


def test_released_parameters_keep_the_name_of_a_file_as_text(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("1")
    for name in ("system_prompt", "prompt_template", "lora", "stop", "stop_sequences", "seed", "temperature"):
        assert defaults_of([f"{name}=@file"]) == {name: "@file"}
        assert f"-i {name} takes '@file' as text" in caplog.text
    assert defaults_of(["regex=@file"]) == {"regex": "1"}
    caplog.clear()
    assert defaults_of(["regex=@absent", "stop=@absent"]) == {"regex": "@absent", "stop": "@absent"}
    assert not caplog.text
    with pytest.raises(InputError, match="json_schema='@absent': there is no such file"):
        defaults_of(["json_schema=@absent"])


def test_a_data_sets_own_params_are_copied(batch):
    own = [{"params": "7B"}, {"params": {"city": "Oslo"}}, {"params": [1]}, {"params": None}, {"params.lr": 0.1}]
    status, records, err = batch("in.jsonl", jsonl(*({"prompt": "Hi", **one} for one in own)), *SHORT)
    assert status == 0 and all(one.items() <= record.items() for one, record in zip(own, records, strict=True))
    assert "'params' has no effect" in err and "'params.lr' has no effect" in err


def test_bad_params_fail_their_row_and_name_the_cause(batch):
    rows = [
        ({"params": {"city": "Oslo"}}, "'city', which is not a parameter. If params is data of your own, rename it"),
        ({"params": "7B"}, "should be a JSON object"),
        ({"params": {"regx": "a"}}, "Did you mean 'regex'"),
        ({"params.regx": "a"}, "did you mean 'params.regex'"),
        ({"params.json_schema.type": "object"}, "did you mean 'params.json_schema'"),
        ({"params": {"seed": 1}, "seed": 2}, "'seed' is given twice"),
        ({"params": {"regex": "a", "choices": ["a"]}}, "one constraint at most"),
        ({"params": {"regex": "("}}, "regex"),
        ({"params": {"enable_thinking": "maybe"}}, "should be true or false"),
        ({"params": {"replicate_weights": 0}}, "should be text"),
        ({"params": {}}, None),
        ({"params": None}, None),
    ]
    status, records, _ = batch("in.jsonl", jsonl(*({"prompt": "Hi", **row} for row, _ in rows)), *SHORT)
    assert status == 1
    for record, (_, message) in zip(records, rows, strict=True):
        assert "text" in record if message is None else message in record["error"]


def test_rows_name_their_own_adapters(batch, tmp_path, monkeypatch):
    pocket.copy("lora-robot", tmp_path / "loras")
    shutil.make_archive(tmp_path / "trained", "zip", POCKET / "lora-robot")
    pirate, sources, borrow = pocket.copy("lora-pirate", tmp_path), [], LLM.borrow_lora
    monkeypatch.setattr(LLM, "borrow_lora", lambda llm, source: sources.append(source) or borrow(llm, source))
    given = ["lora-pirate", "./absent", "trained.zip", "", "./absent", "lora-pirate"]
    rows = [{"prompt": HELLO, **GREEDY, "params": {"replicate_weights": source}} for source in given]
    rows += [rows[0] | {"lora": "lora-robot"}, rows[0] | {"use_lora": True}]
    rows += [{"prompt": HELLO, **GREEDY, "replicate_weights": "lora-pirate"}]
    status, records, _ = batch("in.jsonl", jsonl(*rows), "-n", 2)
    names = ["lora-pirate", None, "lora-robot", "base", None, "lora-pirate", None, None, "base"]
    assert status == 1 and sources == ["lora-pirate", "./absent", "trained.zip"]
    for answers in (records[::2], records[1::2]):
        assert [record.get("text") for record in answers] == [ANSWERS[HELLO].get(name) for name in names]
        assert "absent" in answers[4]["error"] and all("replicate_weights" in answers[n]["error"] for n in (1, 6, 7))

    # Answers are stored by an adapter's content.
    assert batch("in.jsonl", jsonl(rows[0]), "--cache-only")[1][0]["text"] == records[0]["text"]
    pocket.edit_json(pirate / "adapter_config.json", lora_alpha=0.001)
    assert batch("in.jsonl", jsonl(rows[0]))[1][0]["text"] == ANSWERS[HELLO]["base"]


def test_more_adapters_than_memory_holds(batch, tmp_path, monkeypatch):
    rows, calls, make_room = [], itertools.count(), Registry.make_room

    def cramped(host, size):
        host._limit = 3 * size
        if next(calls) == 1:  # at least once, however quickly the engine ends its rows
            raise BusyError("full")
        make_room(host, size)

    monkeypatch.setattr(Registry, "make_room", cramped)
    for number in range(24):
        folder = pocket.copy("lora-pirate", tmp_path / str(number))
        alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"] if number % 2 else 0
        pocket.edit_json(folder / "adapter_config.json", lora_alpha=alpha + (number + 1) / 10000)
        rows.append({"prompt": HELLO, **GREEDY, "params.replicate_weights": str(folder)})
    status, records, _ = batch("in.jsonl", jsonl(*rows), "--max-batch", 8, "--lora-memory", 1)
    assert status == 0 and next(calls) > 24
    assert [record["text"] for record in records] == [ANSWERS[HELLO]["base"], ANSWERS[HELLO]["lora-pirate"]] * 12


def test_an_adapter_in_cog_weights_answers_the_rows_that_name_none(batch, monkeypatch):
    monkeypatch.setenv("COG_WEIGHTS", str(POCKET / "lora-robot"))
    rows = [{"prompt": HELLO, **GREEDY, "params.replicate_weights": one} for one in (None, str(POCKET / "lora-pirate"))]
    texts = [record["text"] for record in batch("in.jsonl", jsonl(*rows))[1]]
    assert texts == [ANSWERS[HELLO]["lora-robot"], ANSWERS[HELLO]["lora-pirate"]]


def test_an_adapter_that_fails_moves_no_other_rows_seed(batch, tmp_path):
    table = f"prompt,params.replicate_weights\nHi,./lora-robot\nHi,{POCKET / 'lora-pirate'}"
    status, (_, before), _ = batch("in.csv", table, *SHORT, "-i", "lora_scale=0.5")
    pocket.copy("lora-robot", tmp_path)
    again, (_, after), _ = batch("in.csv", table, *SHORT, "-i", "lora_scale=0.5")
    assert (status, again, before) == (1, 0, after)


def test_thoughts_and_calls_reach_the_output_and_the_cache(cogmill, tmp_path, monkeypatch):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    model, tools = tool_models.folder("hermes", tmp_path), [{"name": "weather"}]

    @contextmanager
    def scripted(**options):
        with LLM(**options) as llm, tool_models.saying(llm, f"<think>=2</think>Let me look.{call}"):
            yield llm

    def run(target, *flags):
        assert cogmill("batch", "in.jsonl", "-o", target, "--cache", "c", "--model", model, *flags)[0] == 0
        return (tmp_path / target).read_text("utf-8-sig")

    monkeypatch.setattr("cogmill.cli.batch_rows.LLM", scripted)
    params = {"tools": tools, "chat_template_kwargs": {"note": "!"}, "enable_thinking": True}
    (tmp_path / "in.jsonl").write_text(jsonl({"prompt": "Hi", "content": "mine", "params": params}))
    record = json.loads(first := run("out.jsonl"))
    assert (record["reasoning"], record["content"], record["output_content"]) == ("=2", "mine", "Let me look.")
    ((_, name, arguments),) = map(dict.values, record["tool_calls"])
    assert (name, json.loads(arguments), record["finish_reason"]) == ("weather", {"city": "Oslo"}, "tool_calls")
    with LLM(model, device="cpu") as llm:
        messages = [{"role": "user", "content": "Hi"}]
        want = llm.tokenize(messages, None, Params(tools=tools, chat_template_kwargs={"note": "!"}))
        assert record["prompt_tokens"] == len(want) > len(llm.tokenize(messages))
    assert run("out.jsonl", "--cache-only") == first
    (row,) = csv.DictReader(io.StringIO(run("out.csv", "--cache-only")))
    assert list(row)[-4:] == ["error", "reasoning", "output_content", "tool_calls"]
    assert (row["reasoning"], json.loads(row["tool_calls"])) == ("'=2", record["tool_calls"])


def test_a_table_with_no_thoughts_or_calls_has_no_columns_for_them(cogmill, tmp_path):
    (tmp_path / "in.csv").write_text("reasoning,prompt\nmine,Hi")
    assert cogmill("batch", "in.csv", "-o", "out.csv", "--model", POCKET / "gptq-4bit", *SHORT)[0] == 0
    header = "line,reasoning,answer,text,finish_reason,seed,prompt_tokens,completion_tokens,logprobs,error\r\n"
    assert (tmp_path / "out.csv").read_bytes().startswith(header.encode("utf-8-sig"))


def test_all_of_a_sources_rows_get_the_version_that_its_first_row_got(batch, tmp_path, monkeypatch):
    folder, submit = pocket.copy("lora-pirate", tmp_path), LLM.submit

    def retrained(*arguments):
        shutil.copytree(POCKET / "lora-robot", folder, dirs_exist_ok=True)
        return submit(*arguments)

    monkeypatch.setattr(LLM, "submit", retrained)
    rows = [{"prompt": HELLO, **GREEDY, "params.replicate_weights": "lora-pirate"}] * 3
    assert [record["text"] for record in batch("in.jsonl", jsonl(*rows))[1]] == [ANSWERS[HELLO]["lora-pirate"]] * 3
