"""Calls as models really write them, under each family's masks and parser."""

import functools
import json
from decimal import Decimal
from pathlib import Path

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tool_models
from support.pocket import POCKET
from support.tool_models import TEMPLATES
from support.writers import ASK, Writer

from cogmill import InputError
from cogmill.text.chat.sandbox import Sandbox
from cogmill.text.tokenizers.folder import load_tokenizer

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def tool(name="read", required=(), strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "parameters": parameters, "strict": strict}


RANGE = {"type": "object", "properties": {"low": INTEGER, "high": INTEGER}}
PROPERTIES = {
    "path": STRING,
    "start": INTEGER,
    "count": {"type": "number"},
    "note": {"type": ["string", "null"]},
    "ranges": {"type": "array", "items": RANGE},
    "extra": {"type": "object"},
}
TOOLS = [tool("read", ["path"], **PROPERTIES), tool("read_all")]


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    @functools.cache
    def of(family, template=None):
        folder = POCKET / "fp16" if family == "plain" else None
        folder = folder or tool_models.folder(family, tmp_path_factory.mktemp("calls"), template=template)
        return Writer(load_tokenizer(folder), sandbox)

    sandbox = Sandbox()
    yield of
    sandbox.close()


def calls_of(done):
    return [(call.name, json.loads(call.arguments)) for call in done.tool_calls]


def calling(*calls, **fields):
    made = [{"id": f"c{n}", "function": {"name": name, "arguments": given}} for n, (name, given) in enumerate(calls)]
    return {"role": "assistant", "tool_calls": made, **fields}


def as_written(model, calls, tools):
    """The calls as the model's template has them in a past turn, with the token that ends them."""
    before, after = (model.prompt([*ASK, *more], tools=tools) for more in ([], [calling(*calls)]))
    assert after.startswith(before)
    return tool_models.as_spelt(after.removeprefix(before)).lstrip(" " if model.prepare().drops_space else "")


texts = st.lists(
    st.sampled_from(["<", "</", "a", '"', "\\", "{", "}", "]", "\n", " ", "é", ",", ":", "</param"]), max_size=5
)
texts = texts.map("".join)
numbers = st.integers(-99, 99)


def shuffled(required, **optional):
    return (
        st.fixed_dictionaries(required, optional=optional)
        .flatmap(lambda one: st.permutations(list(one.items())))
        .map(dict)
    )


arguments = shuffled(
    {"path": texts},
    start=numbers,
    count=st.sampled_from([0, -1.5, 1e30]),
    note=st.none() | texts,
    ranges=st.lists(shuffled({}, low=numbers, high=numbers), max_size=2),
    extra=st.dictionaries(st.sampled_from(["a", "None", "b c"]), texts | st.booleans() | st.lists(texts, max_size=2)),
)


@pytest.mark.parametrize("family", [*TEMPLATES, "plain"])
@settings(max_examples=12)
@given(given=arguments, again=st.booleans(), longest=st.sampled_from([1, 99]), required=st.booleans())
def test_a_call_is_what_the_model_meant_in_any_order(writer, family, given, again, longest, required):
    model = writer(family)
    calls = [("read", given), ("read_all", {})][: 1 + (again and family not in ("llama", "harmony"))]
    written = as_written(model, calls, TOOLS).replace("</tool_call><tool_call>", "</tool_call>\n<tool_call>")
    done = model.write(written, tools=TOOLS, longest=longest, tool_choice="required" if required else "auto")
    assert (calls_of(done), done.content, done.finish_reason) == (calls, "", "tool_calls")


@pytest.mark.parametrize("family", ["hermes", "coder", "glm", "gemma", "harmony"])
def test_each_argument_comes_once_and_of_its_type_and_the_required_ones_come(writer, family):
    model = writer(family)

    def admits(given, old="", new=""):
        return model.admits(as_written(model, [("read", given)], TOOLS).replace(old, new), tools=TOOLS)

    assert admits({"count": 1, "path": "a", "start": 2})
    assert not admits({"count": 1, "path": "a", "start": 2}, "count", "start")
    assert not admits({"path": "a", "ranges": [{"low": 1, "high": 2}]}, "high", "low")
    for wrong in [{"start": 2}, {"path": "a", "start": 1.5}, {"path": "a", "other": 1}, {"path": "a", "ranges": [1]}]:
        assert not admits(wrong)


@pytest.mark.parametrize("family", ["hermes", "coder", "gemma"])
def test_a_tool_may_have_more_arguments_than_a_rule_has_bits(writer, family):
    keys = [f"k{n}" for n in range(70)]
    for required in (keys[-2:], keys):
        model, tools, given = (
            writer(family),
            [tool("read", required, **dict.fromkeys(keys, INTEGER))],
            dict.fromkeys(keys[::-1], 1),
        )
        assert calls_of(model.write(as_written(model, [("read", given)], tools), tools=tools)) == [("read", given)]


@pytest.mark.parametrize("longest", [1, 99])
@pytest.mark.parametrize(
    ("family", "text", "want"),
    [
        ("llama", '{"name": "Mira", "age": 36}', None),
        ("llama", '{"name": "read_me", "parameters": {}}', None),
        ("llama", '{"type": "function", "arity": 2}', None),
        ("llama", 'Write {"name": "read_all", "parameters": {}}', None),
        ("llama", '{"type": "function", "name": "read_all", "parameters": {}}', [("read_all", {})]),
        ("llama", '{\n  "name": "read_all",\n  "parameters": {}\n}', [("read_all", {})]),
        ("coder", "Write <function=NAME> there.", None),
        ("coder", "<function=read_all>\n</function>", [("read_all", {})]),
        ("coder", "<function=read_all>\n</function>\n</tool_call>", [("read_all", {})]),
        ("plain", "Hello.", None),
        ("plain", '{"name": "Mira", "arguments": {}}', None),
        ("plain", '```json\n{"name": "read", "arguments": {"path": "é"}}\n```', [("read", {"path": "é"})]),
        (
            "plain",
            '<tool_call>[{"name":"read_all","arguments":{}}, {"name":"read_all","parameters":{}}]</tool_call>',
            [("read_all", {})] * 2,
        ),
        ("plain", '```json\n{"name": "read", "arguments": {"path": 1}}\n```', None),
        ("plain", '```json\n{"name": "read_all", "arguments": {}}\n``` is how to call it.', None),
    ],
)
def test_an_unmarked_call_needs_a_tools_whole_name(writer, family, text, want, longest):
    done = writer(family).write(text, tools=TOOLS, longest=longest)
    assert (done.content, calls_of(done)) == (("", want) if want else (text, []))


@pytest.mark.parametrize("longest", [1, 99])
@pytest.mark.parametrize(
    ("elements", "want"),
    [
        ("<parameter=path>\ny = 2</parameter>\n<parameter=start>\n3</parameter>\n", {"path": "y = 2", "start": 3}),
        ("<parameter=path>\n</parameter>\n<parameter=note>\nb\n</parameter>\n", {"path": "", "note": "b"}),
        (
            "<parameter=path>\na\n<parameter=start>\n3\n<parameter=note>\nNone\n",
            {"path": "a", "start": 3, "note": None},
        ),
        ("<parameter=path>\n\n\n\n</parameter><parameter=ranges>\n[]\n", {"path": "\n\n", "ranges": []}),
        (
            '<parameter=extra>\n{"a": "</parameter>"}\n<parameter=path>\nb\n',
            {"extra": {"a": "</parameter>"}, "path": "b"},
        ),
        ("<parameter=note>\n<parameter=path>\n", {"note": "", "path": ""}),
        ("<parameter=path>\n<function>f</function> <parameter=a>\n", {"path": "<function>f</function> <parameter=a>"}),
        ("<parameter=note>\na\n</function>\n<parameter=path>\nb\n", {"note": "a", "path": "b"}),  # it is made to go on
    ],
)
def test_qwen3_coders_slips_leave_the_arguments_apart(writer, elements, want, longest):
    text = f"I will.\n<tool_call>\n<function=read>\n{elements}</function>\n</tool_call>"
    done = writer("coder").write(text, tools=TOOLS, longest=longest)
    assert (done.content, calls_of(done)) == ("I will.", [("read", want)])


@pytest.mark.parametrize("family", ["coder", "glm", "gemma"])
@pytest.mark.parametrize(
    ("schema", "admitted", "refused"),
    [
        (STRING | {"minLength": 1}, ["<p>", "a", "\na"], [""]),
        (STRING | {"minLength": 5, "maxLength": 200}, ["<b>a<", "a" * 200], ["abcd", "a" * 201]),
        (STRING | {"maxLength": 100_000}, ["", 'if a:\n  "<b>"\n</param'], []),
        (STRING | {"pattern": r"^[a-c]+\d$", "maxLength": 3}, ["ab1"], ["d1", "abc1"]),
        (STRING | {"format": "uri"}, ["https://example.com/a?b=1#c"], ["a b"]),
        (STRING | {"format": "date-time"}, ["2026-05-31T10:00:00Z"], ["2026-06-31T10:00:00Z"]),
        ({"anyOf": [INTEGER, {"const": "auto"}, {"type": "null"}]}, [3, "auto", None], ["a", 1.5]),
        ({"enum": ["", "a", "ab", 1]}, ["", "a", "ab", 1], ["b", 2]),
        ({"type": ["string", "array"]}, ["a", ["a"], "[a", "12"], []),
        ({}, ["a", 12, {"a": [1]}, True], []),
        (
            {"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "minItems": 1},
            [[1], [1, "a"]],
            [[], [1, "a", 1]],
        ),
    ],
)
def test_a_string_needs_no_quotes_where_the_family_writes_none(writer, family, schema, admitted, refused):
    model, tools = writer(family), [tool("read", a=schema, b=INTEGER)]
    for value in admitted:
        calls = [("read", {"a": value, "b": 1})]
        assert calls_of(model.write(as_written(model, calls, tools), tools=tools)) == calls
    for value in refused:
        assert not model.admits(as_written(model, [("read", {"a": value})], tools), tools=tools)


HERMES_CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'
GEMMA_CALL = '<|tool_call>call:read{path:<|"|>a<|"|>}<tool_call|>'
READ = [("read", {"path": "a"})]


@pytest.mark.parametrize(
    ("family", "text", "want"),
    [
        ("hermes", f"<think>\nSo.\n{HERMES_CALL}\n", ("So.", "", READ)),
        (
            "hermes in letters",
            f"<think>Use <tool_call>.\n{HERMES_CALL}\n{HERMES_CALL}",
            ("Use <tool_call>.", "", READ * 2),
        ),
        ("hermes", f"<think>Try {HERMES_CALL} No.\n</think>\n\nb", (f"Try {HERMES_CALL} No.", "b", [])),
        ("hermes", f"<think>Try {HERMES_CALL} No.", (f"Try {HERMES_CALL} No.", "", [])),
        ("coder", "<think>So.\n<function=read>\n<parameter=path>\na\n</function>", ("So.", "", READ)),
        ("ministral", '[THINK]So.[TOOL_CALLS]read[ARGS]{"path": "a"}', ("So.", "", READ)),
        ("gemma", f"<|channel>thought\nSo.\n{GEMMA_CALL}<|tool_response>", ("So.", "", READ)),
        ("gemma", f"<|channel>thought\nSo.\n<channel|>b{GEMMA_CALL}<|tool_response>", ("So.", "b", READ)),
    ],
)
def test_a_call_in_thoughts_is_made_only_if_the_answer_ends_on_it(writer, family, text, want):
    done = writer(family).write(text, tools=TOOLS, longest=2)
    assert (done.reasoning, done.content, calls_of(done)) == want


def test_a_call_in_thoughts_that_were_cut_is_not_made(writer):
    assert writer("hermes").write(f"<think>{HERMES_CALL}", tools=TOOLS, finish="length").tool_calls == []


NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = f"<|channel|>analysis<|message|>They want a sum.{NEXT}", "<|channel|>final<|message|>"
THOUGHT = {"harmony": ANALYSIS + FINAL, "gemma": "<|channel>thought\nThey want a sum.\n<channel|>"}


@pytest.mark.parametrize("family", THOUGHT)
def test_thoughts_on_a_channel_stay_out_of_the_text_and_a_schema_begins_after_them(writer, family):
    model, said = writer(family), THOUGHT[family] + "Seven."
    for params in ({}, {"tools": TOOLS}, {"stop": ["assistant", "final"]}, {"choices": ["Six.", "Seven."]}):
        done = model.write(said, **params)
        assert (done.text, done.content, done.reasoning) == ("Seven.", "Seven.", "They want a sum.")
        assert 0 < done.reasoning_tokens < done.completion_tokens
    assert model.write(said, tools=TOOLS, stop="en").text == "Sev"
    assert model.write(said, skip_special_tokens=False).text == said
    assert model.write(THOUGHT[family] + "7", json_schema=INTEGER, tools=TOOLS).content == "7"
    assert not model.admits(said, json_schema=INTEGER) and not model.admits(said, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.read <|constrain|>json",
        "<|channel|>commentary to=functions.read<|constrain|>json",
        "<|channel|>analysis to=functions.read code",
        "<|channel|>commentary to=functions.read",
        " to=functions.read<|channel|>commentary json",
    ],
)
def test_harmonys_recipient_may_stand_on_either_side_of_the_channel(writer, header):
    call, model = header + '<|message|>{"path": "a"}<|call|>', writer("harmony")
    done = model.write(f"{ANALYSIS}<|channel|>commentary<|message|>Wait.{NEXT}{call}", tools=TOOLS, stop=["read", '"'])
    assert (done.reasoning, done.content, calls_of(done)) == ("They want a sum.", "Wait.", READ)
    assert calls_of(model.write(call, tools=TOOLS, stop=["read", '"'])) == READ
    assert not model.admits(call.replace("read", "reed"), tools=TOOLS)


def test_an_answer_on_channels_begins_where_the_prompt_leaves_off(writer):
    model, begun = writer("harmony"), [*ASK, {"role": "assistant", "content": "It is"}]
    assert model.write(" 7", begun, continue_final_message=True, regex=" 7").content == " 7"
    done = model.write(f"a{NEXT}{FINAL}b", "<|start|>assistant<|channel|>analysis<|message|>")
    assert (done.reasoning, done.content) == ("a", "b")
    assert model.write("No header.").content == "No header."
    off = model.prompt(reasoning_effort="none")
    assert "<|message|>low" in off and off.endswith(f"analysis<|message|>{NEXT}")
    done = writer("gemma").write("a<channel|>b", [*ASK, calling(*READ), {"role": "tool", "content": "c"}], tools=TOOLS)
    assert (done.reasoning, done.text) == ("a", "b")


def test_a_template_that_takes_one_call_gets_each_with_its_result(writer):
    results = [{"role": "tool", "tool_call_id": f"c{n}", "content": f"result {n}"} for n in (1, 0)]
    chat = [*ASK, calling(*READ, ("read_all", {}), reasoning_content="Hmm.", content="Wait."), *results]
    prompt = writer("harmony").prompt(chat, tools=TOOLS)
    places = [
        prompt.index(text)
        for text in ("Hmm.\n\nWait.", "functions.read<", "result 0", "functions.read_all", "result 1")
    ]
    assert places == sorted(places)


def test_a_format_that_cannot_be_read_is_not_shown_to_the_model(writer):
    model = writer("hermes", TEMPLATES["hermes"].replace('"arguments"', '"input"'))
    prompt = model.prompt([*ASK, calling(*READ)], tools=TOOLS)
    assert "You can call these functions" in prompt and "<tool_call>" not in prompt
    assert calls_of(model.write('{"name": "read", "arguments": {"path": "a"}}', tools=TOOLS)) == READ
    distilled = writer("hermes in letters", TEMPLATES["r1"])  # it has none of the template's tokens
    assert tool_models.CALLS_BEGIN not in distilled.prompt([*ASK, calling(*READ)], tools=TOOLS)


def test_strict_changes_no_prompt_and_is_true_or_false(writer):
    model = writer("hermes")
    assert model.prompt(tools=[tool(strict=True)]) == model.prompt(tools=[tool()])
    with pytest.raises(InputError, match="strict='yes'"):
        model.prompt(tools=[tool(strict="yes")])


class Settings(pydantic.BaseModel):
    tags: set[str]
    folder: Path
    price: Decimal
    count: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
    limits: dict[str, int]


ZOD_RECORD = {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}
EMITTED = {"tags": ["a"], "folder": "/a", "price": 1.5, "count": 3, "limits": {"a": 1}}


@pytest.mark.parametrize("family", [*TEMPLATES, "plain"])
def test_what_pydantic_and_zod_emit_is_enforced_as_far_as_it_can_be(writer, family):
    model = writer(family)
    tools = [{"name": "save", "parameters": Settings}, tool("count", strict=True, by_name=ZOD_RECORD)]

    def call(name, arguments):
        return as_written(model, [(name, arguments)], tools)

    for name, arguments in (("save", EMITTED), ("count", {"by_name": {"a": 1}})):
        assert calls_of(model.write(call(name, arguments), tools=tools)) == [(name, arguments)]
    price = 1.5 if family in ("coder", "glm") else "1.50"  # those two write a string with no quotes, so it is a number
    done = model.write(call("save", EMITTED | {"price": "1.50"}), tools=tools)
    assert calls_of(done) == [("save", EMITTED | {"price": price})]
    assert not model.admits(call("save", EMITTED | {"tags": [1]}), tools=tools)
    with pytest.raises(InputError, match=r"save.*uniqueItems.*tags"):
        model.prepare(tools=[tools[0] | {"strict": True}])
