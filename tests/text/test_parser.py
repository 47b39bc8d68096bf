"""The parser, with no model: each marker is a token of its own, and the rest of the text is cut anywhere."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cogmill.grammar.tools.calls import grammar_of
from cogmill.text.answer.families import FAMILIES, PLAIN, ThoughtMarkers
from cogmill.text.answer.layout import Calls, Layout
from cogmill.text.answer.parser import Parser
from cogmill.text.tokenizers.base import any_of, split

HERMES, CODER, LLAMA = FAMILIES[:3]
IN_ONE_MESSAGE = [family for family in FAMILIES if family.name != "gpt-oss"]
THINK = ("<think>", "</think>")
PROPERTIES = {
    "text": {"type": "string"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
}
TOOLS = dict.fromkeys(["get", "get_all"], {"type": "object", "properties": PROPERTIES})  # noqa: RUF024 - never changed

AWKWARD = [
    "<",
    "</",
    "tool_call>",
    "</tool_call>",
    "think>",
    "[ARGS]",
    '"',
    "\\",
    "{",
    "}",
    "\n",
    " ",
    "é",
    "a",
    "null",
]
texts = st.lists(st.sampled_from([*AWKWARD, '{"name": "get", "arguments": ', "</param"]), max_size=6).map("".join)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": texts,
        "maybe": st.none() | texts.filter(lambda text: text != "null"),
        "flag": st.booleans(),
        "items": st.lists(st.dictionaries(texts, texts, max_size=2), max_size=2),
    },
)


def spell(family, calls):
    """Parts of text, in which a marker is alone in its list."""

    def tagged(values):
        tags, spelt = family.tags, []
        for key, value in values.items():
            text = json.dumps(value) if key == "items" else str(value)
            spelt += [*parts(tags.opening), key, *parts(tags.middle), text + "\n" * tags.lax, *parts(tags.closing)]
        return spelt + parts(tags.end)

    def quoted(value):
        if isinstance(value, str):
            return [[family.quote], value, [family.quote]]
        if not isinstance(value, dict | list):
            return [json.dumps(value)]
        if isinstance(value, list):
            brackets, members = "[]", list(map(quoted, value))
        else:
            keys = ([key] if key.isalpha() else quoted(key) for key in value)
            brackets, members = "{}", [[*key, ":", *quoted(one)] for key, one in zip(keys, value.values(), strict=True)]
        return [brackets[0], *[part for member in members for part in (",", *member)][1:], brackets[1]]

    def parts(spelling, **words):
        words |= {"«": "", "»": "", "ID": "abcDEF123"}
        return [[part] if part in family.markers else words.get(part, part) for part in family.parts(spelling)]

    whole = parts(family.opening)
    for n, (name, values) in enumerate(calls):
        whole += parts(family.between) if n else []
        before, after = family.call.split("ARGUMENTS")
        spelt = tagged(values) if family.tags else quoted(values) if family.quote else [json.dumps(values)]
        whole += parts(before, NAME=name) + spelt + parts(after)
    return whole + parts(family.closing)


def parse(parts, family=None, *, markers="added", size=1, opened=False, required=False, constrained=False):
    """Also checks that the pieces add up to the whole."""
    spellings = [] if markers == "letters" else [*THINK, *(family.markers if family else ())]
    ids = {spelling: n for n, spelling in enumerate(spellings)}
    calls = family and Calls(family, TOOLS, required, parallel=True)
    printed = [spelling * (markers == "added") for spelling in spellings]
    calls = calls and replace(calls, signatures=grammar_of(calls, ids, in_outline=False)[1])
    layout = Layout(ThoughtMarkers(*THINK), opened, calls, constrained or required, ids)
    parser = Parser(layout, lambda n: printed[n].encode(), b"", None)

    tokens, text = [], ""
    for part in [*parts, None]:
        if isinstance(part, str) or (part and part[0] not in ids):
            text += "".join(part)
            continue
        tokens += [(None, text[n : n + size]) for n in range(0, len(text), size)]
        tokens += [(ids[part[0]], printed[ids[part[0]]])] if part else []
        text = ""
    steps = []
    for token, text in tokens:
        parser.note(token, text)
        parser.advance(len(text))
        steps.append(parser.new())
    whole, reasoning, content, made = parser.end(is_whole=True)
    steps.append(parser.new())

    assert "".join(step.text for step in steps) == whole
    assert parser.thoughts_apart or whole == "".join(text for _, text in tokens)
    assert ("".join(step.reasoning for step in steps) or None, "".join(step.content for step in steps)) == (
        reasoning,
        content,
    )
    deltas = [delta for step in steps for delta in step.tool_calls]
    assert [delta.index for delta in deltas] == sorted(delta.index for delta in deltas)
    for index, call in enumerate(made):
        first, *later = own = [delta for delta in deltas if delta.index == index]
        assert (first.id, first.name, "".join(delta.arguments for delta in own)) == (call.id, call.name, call.arguments)
        assert all(delta.arguments and delta.id is delta.name is None for delta in later)
    assert len({call.id for call in made}) == len(made)
    return reasoning, content, [(call.name, call.arguments) for call in made]


def marked(text, family=HERMES):
    spellings = [*THINK, *family.markers]
    return split(text, any_of(spellings), {spelling: [spelling] for spelling in spellings})


@pytest.mark.parametrize("family", [*IN_ONE_MESSAGE, PLAIN], ids=lambda family: family.call[:24])
@settings(max_examples=20)
@given(
    calls=st.lists(st.tuples(st.sampled_from(list(TOOLS)), arguments), min_size=1, max_size=3),
    markers=st.sampled_from(["added", "special", "letters"]),
    size=st.integers(1, 40),
    thinks=st.booleans(),
    speaks=st.booleans(),
)
def test_calls_come_back_as_they_were_written(family, calls, markers, size, thinks, speaks):
    calls, content = calls[: 1 if family.between is None else None], "I will <look." * (speaks and not family.bare)
    parts = [["<think>"], "\nHmm <tool_call>\n", ["</think>"], "\n\n"] * thinks + [content and f"{content}\n"]
    got = parse(parts + spell(family, calls), family, markers=markers, size=size, required=family is PLAIN)
    assert got[:2] == ("Hmm <tool_call>" if thinks else None, content)
    assert [(name, json.loads(text)) for name, text in got[2]] == calls


@pytest.mark.parametrize("family", IN_ONE_MESSAGE, ids=lambda family: family.call[:24])
@settings(max_examples=20)
@given(data=st.data(), markers=st.sampled_from(["added", "special", "letters"]), opened=st.booleans())
def test_any_text_gives_one_result_however_it_is_cut(family, data, markers, opened):
    call = spell(family, [("get", data.draw(arguments))])
    noise = st.lists(st.sampled_from([*AWKWARD, *([marker] for marker in (*THINK, *family.markers))]), max_size=8)
    parts = data.draw(noise) + call[: data.draw(st.integers(0, len(call)))] + data.draw(noise)
    results = [parse(parts, family, markers=markers, size=size, opened=opened) for size in (1, 2, 5, 1000)]
    assert results[1:] == results[:-1]


@pytest.mark.parametrize(
    ("text", "options", "want"),
    [
        ("\n<think>\n\na\n\nb\n</think>\n\n\nc\n", {}, ("a\n\nb", "\nc\n")),
        ("<think>\n\n</think>\n\nc", {}, (None, "c")),
        ("a</think>b</think>", {"opened": True}, ("a", "b</think>")),
        ("<think>cut\n", {}, ("cut\n", "")),
        (" a <think>b</think>", {}, (None, " a <think>b</think>")),
        (" \n", {}, (None, " \n")),
        (" <think>", {"markers": "letters", "constrained": True}, (None, " <think>")),
    ],
)
def test_thoughts(text, options, want):
    assert parse(marked(text), **options)[:2] == want


def test_the_letters_of_a_marker_that_is_a_token_are_text():
    text = '<think>a</think><tool_call>{"name": "get", "arguments": {}}</tool_call>'
    assert parse([text], HERMES) == (None, text, [])


def test_a_marker_that_closes_nothing_does_not_leak():
    assert parse(marked("a </tool_call> b"), HERMES) == (None, "a b", [])


def test_only_the_start_of_an_answer_can_be_a_bare_call():
    text = 'Write {"name": "get", "parameters": {}}'
    assert parse([text], LLAMA) == (None, text, [])
    assert parse([text[5:]], LLAMA) == (None, "", [("get", "{}")])


def test_an_answer_under_a_schema_may_spell_a_marker():
    text = '{"a": " <tool_call>"}'
    assert parse([text], HERMES, markers="letters", constrained=True) == (None, text, [])


@pytest.mark.parametrize(
    ("family", "text", "want"),
    [
        (HERMES, '<tool_call>\n{"name": "ge', []),
        (HERMES, '<tool_call>\n{"name": "get", "arguments": {"text": "a\\', [("get", '{"text": "a\\')]),
        (CODER, "<tool_call>\n<function=get>\n<parameter=text>\na", [("get", '{"text": "a')]),
        (CODER, "<tool_call>\n<function=get>\n<parameter=text>\na\n</parameter>\n<", [("get", '{"text": "a"')]),
    ],
)
def test_a_call_that_is_cut_does_not_pass_for_a_whole_one(family, text, want):
    assert parse(marked(text), family) == (None, "", want)
