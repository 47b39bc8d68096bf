"""Tools, thoughts and templates through the public API, on the pocket model under each family's template."""

import contextlib
import enum
import functools
import json
import re

import jsonschema
import numpy as np
import pydantic
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import pocket, tool_models
from support.pocket import GREEDY, HELLO
from support.tool_models import TEMPLATES, TOKENS, ids_of, saying

from cogmill import LLM, CacheMissError, InputError, Params


class Unit(enum.StrEnum):
    CELSIUS = "C"
    KELVIN = "K"


class Place(pydantic.BaseModel, extra="forbid"):
    zone: int = pydantic.Field(ge=0, le=99)
    unit: Unit


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(min_length=1, max_length=4)
    unit: Unit
    exact: bool = False
    note: str | None = pydantic.Field(None, max_length=2)
    near: list[Place] = pydantic.Field([], max_length=1)
    code: str = pydantic.Field("a1", pattern="^[a-c][0-9]$")


def tool(name, parameters, description="Does it."):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def strict(parameters):
    return {"tools": [{"name": "a", "parameters": parameters, "strict": True}]}


def user(content):
    return {"role": "user", "content": content}


def calling(arguments, name="get", **fields):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **fields}


SCHEMAS = {"get": Weather.model_json_schema(), "get_time": {"type": "object", "properties": {}}}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
BRIEF = [tool("get", {"type": "object", "properties": {"city": {"type": "string"}}})]
ASK = [user("Weather?")]
CALL = '<tool_call>\n{"name": "get", "arguments": {"city": "Oslo"}}\n</tool_call>'
WILD = {"temperature": 5, "top_k": 0, "max_new_tokens": 400}
ENDS_OF_CALLS = ("<|im_end|>", "<|eot_id|>", "</s>", "<|tool_response>")
FORMS = [*((family, "tokenizer.json") for family in TEMPLATES), ("coder", "tokenizer.model"), ("hermes", "gguf")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def load(family, form="tokenizer.json", template=None):
            path = tool_models.folder(family, tmp_path_factory.mktemp("tools"), form, template)
            return stack.enter_context(LLM(path, device="cpu", max_seq_len=2048))

        yield lambda family, form="tokenizer.json", template=None: load(family, form, template)


def prompt_of(llm, messages, **params):
    return llm.detokenize(llm.tokenize(messages, None, Params.parse(params)), special=True)


def assert_valid(done):
    assert done.finish_reason == "tool_calls" and done.tool_calls, done.text
    for call in done.tool_calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name] | {"additionalProperties": False})


@pytest.mark.slow
@pytest.mark.parametrize(("family", "form"), FORMS)
def test_required_calls_match_their_schemas_at_any_temperature(model, family, form):
    llm, params = model(family, form), {"tools": TOOLS, "tool_choice": "required", **WILD}
    params |= {} if family == "llama" else {"reasoning_effort": "none"}
    answers = llm.batch([ASK], n=6, seed=0, parallel_tool_calls=False, **params)
    for done in answers:
        assert_valid(done)
        assert (done.reasoning, done.content, len(done.tool_calls)) == (None, "", 1)
    assert "get" in {done.tool_calls[0].name for done in answers}
    assert llm.generate(ASK, seed=3, parallel_tool_calls=False, **params) == answers[3]  # ids included
    assert len({done.tool_calls[0].id for done in answers}) == len(answers)


@pytest.mark.parametrize(
    ("family", "marker"),
    [("hermes", "<tool_call>"), ("coder", "<tool_call>"), ("llama", "<|python_tag|>"), ("nemo", "[TOOL_CALLS]")],
)
def test_a_call_that_the_model_begins_is_held_to_the_schema_unless_calls_are_off(model, family, marker):
    llm = model(family)
    (token,) = ids_of(llm, marker)
    params = {"tools": TOOLS, "logit_bias": {token: 100}, "parallel_tool_calls": False, "seed": 0}
    assert_valid(llm.generate(ASK, **params, **WILD))
    off = llm.generate(ASK, **params, tool_choice="none", max_new_tokens=4)
    assert token not in off.token_ids and off.tool_calls == []


def test_parallel_calls_and_a_named_tool(model):
    llm, params = model("ministral"), {"tools": TOOLS, "reasoning_effort": "none", "seed": 0}
    eager = {"logit_bias": {ids_of(llm, "[TOOL_CALLS]")[0]: 100}}
    many = llm.generate(ASK, **params | {"tools": TOOLS[1:]}, **eager, max_new_tokens=90)
    assert many.finish_reason == "length" and len(many.tool_calls) > 1
    named = llm.generate(ASK, **params, **eager, tool_choice={"type": "function", "function": {"name": "get_time"}})
    assert [(call.name, json.loads(call.arguments)) for call in named.tool_calls] == [("get_time", {})]


@pytest.mark.parametrize("family", [name for name in TEMPLATES if name != "harmony"])  # which has no grammar apart
def test_the_grammar_admits_a_call_as_the_template_writes_it(model, family):
    llm, arguments = model(family), {"city": 'a"\n<', "unit": "K", "exact": True, "note": None}
    before, after = (llm.tokenize([*ASK, *more], None, Params(tools=TOOLS)) for more in ([], [calling(arguments)]))
    written = tool_models.as_spelt(llm.detokenize(after[len(before) :], special=True))
    ends = [written.find(end) for end in ENDS_OF_CALLS if end in written]
    ids = ids_of(llm, written := written[: min(ends)])
    matcher = llm.prepare(ASK, Params(tools=TOOLS)).constraint().later.deep_copy()
    assert matcher.validate_tokens(ids) == len(ids), written
    with saying(llm, written):
        (call,) = llm.generate(ASK, tools=TOOLS).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get", arguments)


@pytest.mark.parametrize("bounds", [{}, {"minLength": 5, "maxLength": 200}, {"maxLength": 100_000}])
def test_a_string_between_tags_ends_at_the_first_closing_tag(model, bounds):
    llm, tools = model("coder"), [tool("get", {"properties": {"a": {"type": "string", **bounds}}})]
    matcher = llm.prepare(ASK, Params(tools=tools)).constraint().later

    def admits(value):
        ids = ids_of(
            llm, f"<tool_call>\n<function=get>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
        )
        return matcher.deep_copy().validate_tokens(ids) == len(ids)

    assert admits('if a:\n  "<b>"\n</param') and not admits("a\n</parameter>\nmore text")
    assert admits("") == admits("a" * 201) == ("minLength" not in bounds)


def test_a_round_trip_in_chunks(model):
    llm = model("hermes")
    with saying(llm, text := f"<think>\nHmm.\n</think>\n\nLooking.\n{CALL}\n{CALL}"):
        chunks = list(stream := llm.stream(ASK, tools=BRIEF, stop='"'))  # no stop string cuts a call
    done = stream.completion
    assert (done.text, done.reasoning, done.content, done.finish_reason) == (text, "Hmm.", "Looking.", "tool_calls")
    assert done.reasoning_tokens == len(ids_of(llm, "<think>\nHmm.\n</think>"))
    for name in ("text", "reasoning", "content"):
        assert "".join(getattr(chunk, name) for chunk in chunks) == getattr(done, name)
    second = [delta.arguments for chunk in chunks for delta in chunk.tool_calls if delta.index == 1]
    assert len(second) > 2 and "".join(second) == done.tool_calls[1].arguments == '{"city": "Oslo"}'

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in done.tool_calls]
    prompt = prompt_of(llm, [*ASK, done.to_message(), *results], tools=BRIEF)
    assert f"<think>Hmm.</think>Looking.{CALL}{CALL}<|im_end|>" in prompt and prompt.count(">Rain<") == 2


def test_a_stop_string_ends_the_content_or_the_thoughts(model):
    llm = model("hermes")
    with saying(llm, f"<think>a b</think>c d{CALL}"):
        ended = [llm.generate(ASK, tools=BRIEF, stop=stop) for stop in (" d", " b", "</think>")]
    assert [(one.reasoning, one.content, one.tool_calls, one.finish_reason) for one in ended] == [
        (*parts, [], "stop") for parts in [("a b", "c"), ("a", ""), ("a b", "")]
    ]


def test_tools_with_a_schema_give_a_call_or_a_match(model):
    llm, params = model("hermes"), {"tools": TOOLS, "json_schema": Place, "reasoning_effort": "none", "seed": 0, **WILD}
    (token,) = ids_of(llm, "<tool_call>")
    assert_valid(llm.generate(ASK, **params, logit_bias={token: 100}, parallel_tool_calls=False))
    answer = llm.generate(ASK, **params, logit_bias={token: -100})
    assert answer.finish_reason == "stop" and Place.model_validate_json(answer.content)


def test_a_model_of_no_known_family_is_told_of_tools_in_ordinary_turns(llm):
    assert_valid(done := llm.generate(ASK, tools=TOOLS[1:], tool_choice="get_time", seed=0))
    results = [{"role": "tool", "content": content} for content in ("Noon", "Late")]
    assert prompt_of(llm, [*ASK, done.to_message(), *results], tools=TOOLS[1:]).endswith(
        'Weather?\nASSISTANT: {"name": "get_time", "arguments": {}}</s>\n'
        "USER: The result of get_time: Noon\nThe result of the call: Late\nASSISTANT:"
    )
    assert "Does it." in prompt_of(llm, ASK, tools=TOOLS)
    assert prompt_of(llm, ASK, tools=TOOLS, tool_choice="none") == prompt_of(llm, ASK)


def test_under_none_a_model_sees_no_marker_that_it_could_not_be_kept_from_copying(model):
    chat, params = [*ASK, calling({}), {"role": "tool", "content": "Rain"}], {"tools": BRIEF, "tool_choice": "none"}
    assert "<tool_call>" in prompt_of(model("hermes"), chat, **params)
    plain = prompt_of(model("hermes in letters"), chat, **params)
    assert "<tool_" not in plain and "The result of get: Rain" in plain


def test_a_pydantic_class_admits_other_keys_only_if_it_says_so():
    class Open(pydantic.BaseModel, extra="allow"):
        weather: Weather
        counts: pydantic.RootModel[dict[str, int]]

    judge = jsonschema.Draft202012Validator(Params(json_schema=Open).json_schema)
    weather = {"city": "Oslo", "unit": "C"}
    assert judge.is_valid({"weather": weather, "counts": {"a": 1}, "other": 1})
    assert not judge.is_valid({"weather": weather | {"other": 1}, "counts": {}})


def test_prompts_match_transformers(model):
    llm = model("hermes")
    theirs = transformers.AutoTokenizer.from_pretrained(llm.files.folder)
    result, past = {"role": "tool", "tool_call_id": "call_1", "content": "Rain é"}, calling({"b": "é", "a": [1]})
    parsed = calling({}, content="")
    parsed["tool_calls"][0]["function"]["arguments"] = {"b": "é", "a": [1]}
    variables = {"enable_thinking": False, "note": "!"}
    want = theirs.apply_chat_template([*ASK, parsed, result], tools=TOOLS, add_generation_prompt=True, **variables)
    params = Params(tools=TOOLS, chat_template_kwargs=variables)
    assert llm.tokenize([*ASK, past, result], None, params)[1:] == want["input_ids"]

    begun = [*ASK, {"role": "assistant", "content": "It is"}]
    want = theirs.apply_chat_template(begun, continue_final_message=True)
    assert llm.tokenize(begun, None, Params(continue_final_message=True))[1:] == want["input_ids"]


def test_a_second_template_for_tools(tmp_path):
    named = [
        {"name": "default", "template": "{{ messages[0].content }}"},
        {"name": "tool_use", "template": TEMPLATES["hermes"]},
    ]
    with LLM(tool_models.folder("hermes", tmp_path, template=named), device="cpu") as llm, saying(llm, CALL):
        assert "Functions" in prompt_of(llm, ASK, tools=BRIEF) and prompt_of(llm, ASK) == "<s> Weather?"
        assert llm.generate(ASK, tools=BRIEF).finish_reason == "tool_calls"


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up(model):
    prompt = prompt_of(model("small"), [*ASK, calling({}), {"role": "tool", "tool_call_id": "call_1", "content": "a"}])
    assert f"[TOOL_RESULTS]{prompt.partition('[CALL_ID]')[2].partition('[ARGS]')[0]} a" in prompt


@pytest.mark.parametrize(("family", "form"), [form for form in FORMS if form[0] not in ("small", "ministral")])
@settings(max_examples=25)
@given(data=st.data())
def test_no_text_of_a_caller_becomes_a_marker(model, family, form, data):
    llm, spellings = model(family, form), [one for kind in TOKENS[family].values() for one in kind] + ["</s>"]
    markers = {ids_of(llm, spelling)[-1] for spelling in spellings}

    def markers_with(text, other):
        result = {"role": "tool", "tool_call_id": "call_1", "content": text, "name": text}
        messages = [user(text), calling({text: [text], "a": text}, reasoning_content=text), result]
        variables = {"note": other} if "note" in TEMPLATES[family] else None
        params = Params(tools=[tool("get", {text: [text]}, text)], chat_template_kwargs=variables)
        return [token for token in llm.tokenize(messages, None, params) if token in markers]

    spelling = data.draw(st.sampled_from(spellings))
    cut, usual = data.draw(st.integers(1, len(spelling) - 1)), markers_with("b", "c")
    assert markers_with(spelling, spelling) == usual
    assert markers_with(f"{spelling[:cut]} ", spelling[cut:]) == usual  # two texts that the template joins
    assert markers_with(spelling[1:-1], "") == usual  # a key that the template makes a tag of


@pytest.mark.parametrize("family", ["coder", "llama"])
def test_what_is_hidden_from_the_tokenizer_still_reaches_the_model(model, family):
    assert "a</s>" in prompt_of(model(family), ASK, tools=[tool("get", {"examples": ["a</s>"]})])
    assert "\\udc80 <" in prompt_of(model(family), [user("\\udc80 <")])


@pytest.mark.parametrize(
    ("family", "said", "text"),
    [
        ("hermes", "<think>a</think>b", None),
        ("hermes in letters", "<think>a</think>b", None),
        ("small", "[THINK]a[/THINK]b", "b"),
    ],
)
def test_thoughts_are_split_whatever_their_markers_are(model, family, said, text):
    with saying(llm := model(family), said):
        chunks = list(stream := llm.stream(ASK))
        assert llm.generate(ASK, skip_special_tokens=False).text == said
    done = stream.completion
    assert (done.text, done.reasoning, done.content) == (text or said, "a", "b")
    assert all(one.text or one.reasoning for one in chunks)


@pytest.mark.parametrize("family", ["hermes", "hermes in letters"])
def test_thoughts_that_the_prompt_has_opened(model, family):
    always = TEMPLATES[family].replace(
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}", "<think>\n"
    )
    opener, llm, begun = model(family, template=always), model(family), {"role": "assistant", "content": "<think>So"}
    with saying(llm, "a</think>b"), saying(opener, "a</think>b"):
        for done in (
            opener.generate(ASK),
            llm.generate("<|im_start|>assistant\n<think>\n"),
            llm.generate([*ASK, begun], continue_final_message=True),
        ):
            assert (done.reasoning, done.content) == ("a", "b")
        for done in (llm.generate([user("<think>")]), opener.generate(ASK, reasoning_effort="none")):
            assert (done.reasoning, done.content) == (None, "a</think>b")
    assert prompt_of(opener, ASK, reasoning_effort="none").endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("family", "prompt", "said", "params", "parts"),
    [
        ("hermes", ASK, "<think>\né\n</think>\n\nb", {}, ("é", "b")),
        ("hermes", ASK, "<think>a</think>b c", {"max_new_tokens": 2}, ("a", "")),
        ("hermes", ASK, "<think>a</think>b c", {"stop": " c"}, ("a", "b")),
        ("hermes", ASK, "a</think>b", {}, (None, "a</think>b")),
        ("hermes", "<|im_start|>assistant\n<think>\n", "a</think>b", {}, ("a", "b")),
        ("small", ASK, "[THINK]a[/THINK]b", {}, ("a", "b")),
    ],
)
def test_a_stored_answer_is_split_as_a_new_one_is(model, family, prompt, said, params, parts, tmp_path):
    with saying(llm := model(family), said):
        (done,) = llm.batch([prompt], cache=tmp_path / "answers", **params)
        (stored,) = llm.batch([prompt], cache=tmp_path / "answers", cache_only=True, **params)
    assert (stored.reasoning, stored.content) == parts
    assert (stored, stored.reasoning_tokens) == (done, done.reasoning_tokens)


def test_a_constraint_begins_after_the_thoughts(model):
    llm = model("hermes")
    opening, closing = ids_of(llm, "<think></think>")
    done = llm.generate(ASK, choices=["yes", "no"], logit_bias={opening: 100, closing: 100}, presence_penalty=2, seed=0)
    assert done.token_ids[0] == opening and closing in done.token_ids and done.content in ("yes", "no")


def test_thinking_is_turned_off_with_or_without_a_switch_in_the_template(model):
    switched, llm = model("hermes"), model("small")
    off = prompt_of(switched, ASK, reasoning_effort="none")
    assert off == prompt_of(switched, ASK, chat_template_kwargs={"enable_thinking": False}) and "</think>" in off
    assert prompt_of(switched, ASK, reasoning_effort="high") == prompt_of(switched, ASK)
    eager = {"logit_bias": {(token := ids_of(llm, "[THINK]")[0]): 100}, "max_new_tokens": 2}
    assert token in llm.generate(ASK, **eager).token_ids
    assert token not in llm.generate(ASK, **eager, reasoning_effort="none").token_ids


def test_a_continued_answer_keeps_its_space(llm):
    chat = [user("Hello, who are you?")]
    whole = llm.generate(chat, **GREEDY).text
    rest = llm.generate([*chat, {"role": "assistant", "content": "I am"}], continue_final_message=True, **GREEDY)
    assert f"I am{rest.text}" == whole


Unfinished = pydantic.create_model("Unfinished", part="Missing")
DEEP = functools.reduce(lambda inner, _: {"a": inner}, range(200), {})


@pytest.mark.parametrize(
    ("family", "prompt", "params", "message"),
    [
        ("hermes", HELLO, {"tools": TOOLS}, "tools acts through the chat template"),
        ("hermes", ASK, {"tools": [tool("a b", {})]}, "has the name 'a b'"),
        ("hermes", ASK, {"tools": [tool("a", Unfinished)]}, "should be a class that has a JSON schema"),
        ("hermes", ASK, {"json_schema": Unfinished}, "`Unfinished` is not fully defined"),
        ("hermes", [user(np.array(["a", "b"]))], {}, "content should be text, not ndarray"),
        ("hermes", ASK, {"tools": TOOLS * 2}, "two tools have the name 'get'"),
        ("hermes", ASK, {"tools": [{"type": "web_search"}]}, "only tools of the type 'function'"),
        ("hermes", ASK, {"tools": [{"name": "a", "input_schema": {}}]}, "has 'input_schema'"),
        ("hermes", ASK, {"tools": [tool("a", {"type": "string"})]}, "parameters of a have the type 'string'"),
        ("hermes", ASK, strict({"properties": {"b": {"uniqueItems": True}}}), "tools.*uniqueItems"),
        ("coder", ASK, strict({"properties": {"b": {"uniqueItems": True}}}), "tools.*uniqueItems"),
        ("coder", ASK, strict({"minProperties": 1}), "'minProperties' cannot be enforced"),
        ("coder", ASK, strict({"properties": {"b>": {}}}), "cannot be written in a tag"),
        ("hermes", ASK, {"tools": [tool("a", DEEP)]}, "limit is 128"),
        ("hermes", ASK, {"tools": [tool("a", {}, "\udc80")]}, "lone surrogate"),
        ("hermes", ASK, {"tools": TOOLS, "tool_choice": "got"}, "the tools are: get, get_time"),
        ("hermes", ASK, {"tool_choice": "required"}, "the tools are: none"),
        ("hermes", ASK, {"tools": TOOLS, "regex": "a"}, "regex cannot be used with tools"),
        ("llama", ASK, {"tools": TOOLS, "json_schema": Place}, "could not be told from the answer"),
        ("hermes", ASK, {"regex": "a", "choices": ["a"]}, "regex and choices cannot be given together"),
        ("hermes", [*ASK, calling([1])], {}, r"messages\[1\].tool_calls\[0\].function.arguments.*a JSON object"),
        ("hermes", [*ASK, calling({"a": "\udc80"})], {}, "lone surrogate"),
        ("hermes", [*ASK, calling({}, name='a"')], {}, "which no tool can have"),
        ("hermes", ASK, {"continue_final_message": True}, "last message that is the assistant's"),
        ("hermes", ASK, {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ("hermes", ASK, {"chat_template_kwargs": {"chat_template": ""}}, "cannot set 'chat_template'"),
        ("hermes", ASK, {"chat_template_kwargs": {"eos_token": ""}}, "cannot set 'eos_token'"),
        ("hermes", ASK, {"chat_template_kwargs": {"enable_thinkng": False}}, "'enable_thinkng', which .* does not use"),
        ("hermes", ASK, {"chat_template_kwargs": {"enable_thinking": "false"}}, "should be true or false"),
        ("hermes", ASK, {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"}, "disagree"),
        ("llama", ASK, {"reasoning_effort": "low"}, "reasoning_effort asks for thinking"),
    ],
)
def test_bad_input_is_named(model, family, prompt, params, message):
    with pytest.raises(InputError, match=message):
        model(family).stream(prompt, **params)
    pocket.assert_idle(model(family))


def test_results_reach_the_model_in_the_order_of_their_calls(llm):
    def results(ids, *answers):
        calls = [calling({}, name)["tool_calls"][0] | {"id": given} for name, given in zip("abc", ids, strict=True)]
        chat = [*ASK, {"role": "assistant", "tool_calls": calls}]
        chat += [{"role": "tool", "tool_call_id": given, "content": content} for given, content in answers]
        return re.findall(r"The result of (.+): (.)", prompt_of(llm, chat))

    paired = [("a", "1"), ("b", "2"), ("c", "3")]
    assert results("xyz", ("z", "3"), ("x", "1"), ("y", "2")) == paired
    assert results("xyz", (None, "2"), (None, "3"), ("x", "1")) == paired
    assert results("xxx", ("x", "1"), ("x", "2"), ("x", "3")) == paired
    assert results("xyz", ("w", "4"), ("y", "2")) == [("b", "2"), ("the call", "4")]


def test_stored_answers_follow_the_order_of_past_arguments(model, tmp_path):
    def chat(arguments, **fields):
        call = {"function": {"name": "get", "arguments": arguments}}
        return [*ASK, {"role": "assistant", "tool_calls": [call], **fields}, {"role": "tool", "content": "Rain"}]

    llm, stored = model("hermes"), {"cache": tmp_path / "answers", "max_new_tokens": 1, "seed": 0}
    (done,) = llm.batch([chat({"a": 1, "b": 2})], **stored)
    assert llm.batch([chat('{"a": 1, "b": 2}', parsed=object())], **stored, cache_only=True) == [done]
    with pytest.raises(CacheMissError):
        llm.batch([chat({"b": 2, "a": 1})], **stored, cache_only=True)


def test_a_new_template_for_tools_makes_another_model_of_the_folder(tmp_path):
    folder, stored = tool_models.folder("hermes", tmp_path), {"cache": tmp_path / "answers", "max_new_tokens": 1}
    with LLM(folder, device="cpu") as llm:
        llm.batch([ASK] * 2, [{}, {"tools": BRIEF}], **stored)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATES["coder"])
    with LLM(folder, device="cpu") as llm, pytest.raises(CacheMissError) as miss:
        llm.batch([ASK] * 2, [{}, {"tools": BRIEF}], **stored, cache_only=True)
    assert miss.value.missing == ["prompts[0]", "prompts[1]"]
