"""The predictor's signature, and what its inputs become."""

import ast
import base64
import json
import os
import re

import pytest
from support import pocket, tool_models
from support.pocket import ROOT

from cogmill import LLM, EngineError, InputError, Params
from cogmill.inputs import files, ownership, predictions, schema
from cogmill.inputs.predictions import Predictions
from cogmill.inputs.translate import DEFAULT_PROMPT, params_of, translate
from cogmill.serving.predict import Predictor

PROPERTIES = schema.input_properties(Predictor.predict)
DEFAULTS = schema.parse_inputs([], PROPERTIES)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with LLM(tool_models.folder("hermes", tmp_path_factory.mktemp("hermes")), device="cpu") as llm:
        yield llm


def translated(llm, **inputs):
    return translate(llm, DEFAULTS | inputs)


def streamed(llm, **inputs):
    return list(Predictions(llm).serve(DEFAULTS | inputs, lambda name, value: None, lambda: None))


def test_the_defaults_are_those_of_the_python_api(llm):
    first = "prompt temperature top_p top_k repetition_penalty max_new_tokens min_new_tokens seed use_lora"
    assert list(PROPERTIES)[:9] == first.split()
    assert (translated(llm).prompt, translated(llm).params) == (DEFAULT_PROMPT, Params())


def test_the_signature_holds_only_what_cogs_parser_reads_correctly():
    source = (ROOT / "predict.py").read_text()
    (method,) = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.AsyncFunctionDef)]
    assert (
        ast.unparse(method.returns) == "ConcatenateIterator[str]"
        and ast.unparse(method.decorator_list) == "cog.streaming"
    )
    for argument, call in zip(method.args.args[1:], method.args.defaults, strict=True):
        keywords = {keyword.arg: ast.get_source_segment(source, keyword.value) for keyword in call.keywords}
        assert not call.args and {"default", "description"} <= keywords.keys()
        assert (keywords["default"] == "None") == ast.unparse(argument.annotation).startswith("Optional[")
        for name, text in keywords.items():  # one plain literal: no escapes, no joined strings, no names
            assert re.fullmatch(r'"[^"\\]*"|"""[^"\\]*"""|-?[\d.]+|None|False', text), (argument.arg, name)
        assert not re.search(r"=\(", ast.get_source_segment(source, call))


@pytest.mark.parametrize(
    ("inputs", "prompt"),
    [
        ({"prompt": "Hi"}, [{"role": "user", "content": "Hi"}]),
        (
            {"prompt": "Hi", "system_prompt": "S"},
            [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}],
        ),
        ({"prompt": "<s>Hi"}, "<s>Hi"),
        ({"system_prompt": "S"}, f"S\n\n{DEFAULT_PROMPT}"),
        ({"prompt": "Hi", "prompt_template": "{prompt}"}, "Hi"),
        (
            {
                "prompt": r"{system_prompt}\1",
                "system_prompt": "{prompt}",
                "prompt_template": '{"a":1} {system_prompt} {prompt}',
            },
            r'{"a":1} {prompt} {system_prompt}\1',
        ),
    ],
)
def test_how_the_prompt_is_formatted(llm, inputs, prompt):
    assert translated(llm, **inputs).prompt == prompt


@pytest.mark.parametrize(
    "prompt",
    [
        "USER: Hi\nASSISTANT:",
        "A chat. USER: Hi ASSISTANT: ",
        "Hi\r\n  Assistant:\r\n",
        "Human: Hi Assistant:",
        "### Human: Hi\n### Assistant:",
        "Q\n### Response:\n",
        "[INST] Hi [/INST]",
        "<|prompter|>Hi<|assistant|>",
        "USER: Hi\nASSISTANT: Hello.</s>\nUSER: Count.\nASSISTANT: one,",
    ],
)
def test_a_prompt_that_has_turns_goes_in_as_it_is(llm, prompt):
    assert translated(llm, prompt=prompt).prompt == prompt


@pytest.mark.parametrize(
    "prompt",
    [
        "Write a job advert for a dental assistant:",
        "WRITE AN ADVERT FOR A DENTAL ASSISTANT:",
        "User: I need a motto for my assistant:",
        "Why does my model print [/INST]",
        "Explain the heading ### Response:",
        "Give your\nresponse:",
        "Why does git print <unk> in its help?",
        "The price was <s>10</s> 8",
    ],
)
def test_a_prompt_that_only_mentions_a_cue_or_a_token_is_a_turn(llm, prompt):
    assert translated(llm, prompt=prompt).prompt == [{"role": "user", "content": prompt}]


def test_what_fills_a_placeholder_stays_text_unless_the_template_is_only_the_prompt(llm):
    def ids(**inputs):
        return llm.tokenize(translated(llm, **inputs).prompt)

    struck = "was <s>10</s>"
    want = llm.tokenize([{"role": "system", "content": struck}, {"role": "user", "content": struck}])
    template = "<s>{system_prompt}\nUSER: {prompt}\nASSISTANT:"
    assert ids(prompt=struck, system_prompt=struck, prompt_template=template) == want
    assert ids(prompt=struck, prompt_template="{prompt}</s>").count(2) == 1
    assert 2 not in ids(system_prompt=struck)
    assert ids(prompt=struck, prompt_template="{prompt}") == llm.tokenize(struck) and 2 in llm.tokenize(struck)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"use_lora": True}, "exactly one adapter.*lora-pirate, lora-robot"),
        ({"max_tokens": 5, "max_new_tokens": 6}, "6 and max_tokens=5 disagree"),
        ({"prompt_template": "Hi"}, "no {prompt}"),
        ({"prompt_template": "{prompt}", "system_prompt": "S"}, "system_prompt would be lost"),
        ({"prompt": "<s>Hi", "system_prompt": "S"}, "system_prompt has no place"),
        ({"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}, "cannot both be given"),
        ({"prompt": "a" * 2**20, "prompt_template": "{prompt}" * 2**17}, "once filled; the limit"),
    ],
)
def test_inputs_that_would_be_lost_are_refused(llm, inputs, message):
    with pytest.raises(InputError, match=message):
        translated(llm, **inputs)


def test_the_newer_inputs_come_last_and_a_form_may_leave_them_empty(llm):
    newer = "replicate_weights json_schema regex enable_thinking cache_salt tools tool_choice choices stop"
    assert list(PROPERTIES)[-9:] == newer.split()
    assert translated(llm, **dict.fromkeys(set(newer.split()) - {"enable_thinking"}, "")).params == Params()


def test_stop_is_a_list_or_one_whole_string_and_choices_a_list_or_its_json(llm):
    def params(*pairs):
        return translate(llm, schema.parse_inputs(pairs, PROPERTIES)).params

    assert [params(f"stop={text}").stop for text in ("a,b", '["a,b", "c"]')] == [("a,b",), ("a,b", "c")]
    assert params("stop=[]", "stop_sequences=a,b").stop == ("a", "b")
    with pytest.raises(InputError, match="disagree"):
        params("stop=a", "stop_sequences=b")
    for choices in (["yes, sir"], '["yes, sir"]'):
        assert "".join(streamed(llm, choices=choices)) == "yes, sir"


def test_calls_end_the_output_as_a_line_that_messages_takes_back(thinker):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "number"}}}}}]
    said = '<think>Hm.</think>Let me see.<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    chat = [{"role": "user", "content": "Add."}]
    with tool_models.saying(thinker, said):
        text, line = "".join(streamed(thinker, messages=chat, tools=tools)).split("\n")
        length = thinker.generate(chat, tools=tools).completion_tokens
        with pytest.raises(EngineError, match="before it had finished its calls"):
            streamed(thinker, messages=chat, tools=json.dumps(tools), max_tokens=length - 6)
    (call,) = json.loads(line)["tool_calls"]
    assert (text, call["type"], call["function"]["name"]) == ("Let me see.", "function", "add")
    assert json.loads(call["function"]["arguments"]) == {"a": 1}
    chat += [json.loads(line), {"role": "tool", "tool_call_id": call["id"], "content": "2"}]
    again = translated(thinker, messages=chat, tools=tools)
    assert said in thinker.detokenize(thinker.tokenize(again.prompt, params=again.params), special=True)


def test_enable_thinking_is_a_variable_of_the_template():
    def variables(**inputs):
        return params_of(DEFAULTS | inputs, []).chat_template_kwargs

    assert variables(enable_thinking=False) == {"enable_thinking": False}
    assert variables(enable_thinking=True, chat_template_kwargs='{"a": 1}') == {"a": 1, "enable_thinking": True}
    with pytest.raises(InputError, match="disagree"):
        variables(enable_thinking=True, chat_template_kwargs={"enable_thinking": False})


def test_use_lora_with_no_adapter():
    with pytest.raises(InputError, match="there are none"):
        params_of(DEFAULTS | {"use_lora": True}, [])


def test_the_first_chunk_goes_at_once_and_later_tokens_are_joined(llm, monkeypatch):
    monkeypatch.setattr(predictions, "CHUNK_SECONDS", 600)
    chunks = streamed(llm, prompt=pocket.STORY, seed=1, min_new_tokens=400, max_new_tokens=400)
    assert len(chunks) == 2 and len(chunks[0]) < len(chunks[1])


def test_no_chunk_begins_as_a_file_does_for_replicates_clients(llm, monkeypatch):
    texts = ["https://example.com", " and ", "data: 7", "http://example.com"]
    monkeypatch.setattr(Predictions, "answer", lambda *_: (text for text in texts))
    assert streamed(llm) == ["h", "ttps://example.com", " and ", "d", "ata: 7", "http://example.com"]


def test_a_constrained_answer_comes_without_the_thoughts_before_it(thinker):
    said = '<think>Hm, a number.</think>\n\n{"a": 1}'
    with tool_models.saying(thinker, said):
        assert "".join(streamed(thinker, prompt="Hi")) == said
        for constraint in ({"json_schema": '{"type": "object"}'}, {"regex": ".*"}):
            chunks = streamed(thinker, prompt="Hi", **constraint)
            assert all(chunks) and "".join(chunks) == '{"a": 1}'
            with pytest.raises(EngineError, match=r"all 3 tokens on thinking.*enable_thinking=false"):
                streamed(thinker, prompt="Hi", max_tokens=3, **constraint)


def test_minus_one_turns_a_minimum_off_under_either_name():
    assert Params.parse({"min_new_tokens": -1}) == Params()
    for ours, theirs, least in [(-1, None, 0), (0, -1, 0), (-1, -1, 0), (-1, 5, 5), (5, -1, 5)]:
        assert params_of(DEFAULTS | {"min_new_tokens": ours, "min_tokens": theirs}, []).min_new_tokens == least


def test_cog_is_told_when_the_engine_is_gone():
    predictor = Predictor()
    with pocket.load("fp16") as llm:
        predictor.predictions = Predictions(llm)
        assert predictor.healthcheck()
    assert not predictor.healthcheck()


def test_a_list_comes_first_in_a_union_because_cogs_command_line_reads_only_that():
    for name in ("stop_sequences", "stop", "tools", "choices"):
        assert [member["type"] for member in PROPERTIES[name]["anyOf"]] == ["array", "string"]


def test_a_random_seed_can_be_typed_back_into_cogs_command_line(llm):
    seeds = [llm.generate([1], max_new_tokens=1).seed for _ in range(40)]
    assert 2**28 < max(seeds) < 2**31


@pytest.mark.parametrize("kind", ["text/plain", "text/markdown;charset=utf-8", "application/octet-stream"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_cogs_command_line_becomes_its_text(kind, encoding):
    url = f"data:{kind};base64,{base64.b64encode('Grüße 🦙'.encode(encoding)).decode()}"
    assert files.from_data_url("prompt", url) == "Grüße 🦙"
    for text in (f"What is {url}", f"{url} is what?", url[:-1], url.replace(kind, "image/png")):
        assert files.from_data_url("prompt", text) == text


def test_a_file_that_is_not_text_is_refused():
    assert files.from_data_url("prompt", "data:text/plain;charset=latin-1;base64,Y2Fm6Q==") == "café"
    with pytest.raises(InputError, match=r"prompt was given a file that is not text.*UTF-8"):
        files.from_data_url("prompt", "data:text/plain;base64,Y2Fm6Q==")


def test_only_the_predictor_reads_data_urls(llm):
    url = "data:text/plain;base64,SGk="
    assert translated(llm, prompt=url, prompt_template="{prompt}").prompt == url


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_what_root_leaves_in_the_cache_goes_to_the_projects_owner(tmp_path):
    project, outside = tmp_path / "project", tmp_path / "outside"
    (trees := project / ".cache/hub/trees").mkdir(parents=True)
    (trees / "listing.json").touch(0o600)
    outside.mkdir()
    (outside / "file").touch()
    (trees / "link").symlink_to(outside)
    os.chown(project, 1234, 99)
    ownership.hand_back(project)
    assert {(path.lstat().st_uid, path.lstat().st_gid) for path in project.rglob("*")} == {(1234, 99)}
    assert outside.stat().st_uid == (outside / "file").stat().st_uid == 0


def test_tokens_per_step_shows_accepted_drafts():
    metrics, inputs = {}, DEFAULTS | {"min_new_tokens": 9, "max_new_tokens": 9}
    with pocket.load("fp16", speculation=3, draft_model=pocket.POCKET / "fp16") as llm:
        list(Predictions(llm).serve(inputs, metrics.__setitem__, lambda: None))
    assert metrics["tokens_per_step"] == 9 / 3
