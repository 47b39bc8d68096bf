"""What is refused before any output, and what is compiled once."""

import json
import threading

import pytest
from support import constrained
from support.constrained import PERSON, TRIALS
from support.pocket import POCKET

from cogmill import InputError, Params, limits
from cogmill.grammar import constraints, grammars
from cogmill.grammar.markers import Trigger
from cogmill.text.tokenizers.folder import load_tokenizer

TOKENIZER = load_tokenizer(POCKET / "fp16")


def compiled(triggers=(), ends=(2,), **given):
    params = Params.parse(given)
    return constrained.compiler_for(TOKENIZER).compile(grammars.of(params), params, ends, triggers=triggers)


def refusal(**given):
    with pytest.raises(InputError) as caught:
        compiled(**given)
    message = str(caught.value)
    assert len(message) < 500 and "\n" not in message
    return caught.value.param, message


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


UNIQUE = {"type": "array", "uniqueItems": True}
REFUSED = [
    ("json_schema", UNIQUE, "uniqueItems"),
    ("json_schema", UNIQUE | {"x-guidance": {"lenient": True}}, "uniqueItems"),
    ("json_schema", constrained.record(a={"not": {"const": 1}}), '"not"'),
    ("json_schema", {"if": {}, "then": {}}, '"if"'),
    ("json_schema", {"contains": {}}, "contains"),
    ("json_schema", {"propertyNames": {"maxLength": 3}}, "propertyNames"),
    ("json_schema", {"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
    ("json_schema", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf may overlap"),
    ("json_schema", {"type": "string", "pattern": "(?=a)"}, "pattern is not valid: look-around"),
    ("json_schema", {"$ref": "other.json"}, "points to 'other.json', outside the schema"),
    ("json_schema", {"$ref": "#/$defs/a"}, "$ref points to '/$defs/a', which does not exist"),
    ("json_schema", {"$ref": "#"}, "no text that this model can write matches it"),
    ("json_schema", {"type": "integer", "minimum": 3, "maximum": 1}, "minimum (3) is greater than maximum (1)"),
    ("json_schema", {"enum": [1, 2**53 + 1]}, "enum has 9007199254740993"),
    ("json_schema", {"const": {"a": [2**53 + 1]}}, "const has 9007199254740993"),
    ("json_schema", {"name": "person", "schema": PERSON}, "under the key 'schema'"),
    ("json_schema", {"const": 2**64}, "const has 18446744073709551616"),
    ("json_schema", {"type": "integer", "minimum": 1e19, "maximum": 2e19}, "the bound 1e+19"),
    ("json_schema", {"pattern": "c{1000000}"}, "1,000,000 as the least count"),
    ("regex", "[ab]c{1000000}", "1,000,000 as the least count of a repetition; the limit is 65,536"),
    ("json_schema", {"type": "object", "minProperties": 2}, "minProperties=2"),
    ("json_schema", nested(limits.SCHEMA_DEPTH + 1), "more than 64 deep"),
    ("json_schema", {"title": "é" * (limits.GRAMMAR_BYTES // 2)}, "bytes; the limit is 524,288"),
    ("json_schema", {"items": {"pattern": "a?" * 3000}}, "6,000 characters in one pattern"),
    ("json_schema", {"patternProperties": {"a?" * 3000: {}}}, "6,000 characters in one pattern"),
    ("json_schema", chain(14_000), "$refs lead through too many others"),
    ("regex", "a(", "unclosed group"),
    ("regex", r"(a)\1", "backreferences"),
    ("regex", r"\ba", r"\ba"),
    ("regex", "a\\", "backslash"),
    ("regex", "\ud800", "surrogate"),
    ("regex", "a" * 4097, "4,097 characters"),
    ("json_schema", {"type": "integer", "multipleOf": 999999937, "minimum": 5}, "too complex"),
    ("choices", ["a"] * 4097, "4,097 entries"),
    ("grammar", "start: a\na: b", 'line 2, column 4: unknown name: "b"'),
    ("grammar", "", "no start rule"),
    ("grammar", "start: <[9999]>", "9999"),
    ("grammar", 'start: a "b"\na[stop="x"]: /.*/', "stop="),
    ("grammar", "start: a\na[max_tokens=3]: /a*/", "max_tokens="),
    ("grammar", "start: a\na[temperature=2]: /a*/", "temperature="),
    ("grammar", f"start: %json {json.dumps(UNIQUE | {'x-guidance': {'lenient': True}})}", "uniqueItems"),
]


@pytest.mark.parametrize(("param", "value", "named"), REFUSED, ids=[f"{case[0]}: {case[2]}" for case in REFUSED])
def test_what_cannot_be_enforced_is_refused_by_name(param, value, named):
    blamed, message = refusal(**{param: value})
    assert named in message and (blamed == param or param in message)


def test_what_lies_just_within_the_limits_is_taken():
    many = [f"choice {n * 7919}" for n in range(limits.CHOICES)]
    for given in [{"json_schema": nested(limits.SCHEMA_DEPTH)}, {"json_schema": chain(100)}, {"choices": many}]:
        assert not compiled(**given).first.is_error()


def test_compiling_has_a_time_limit_and_the_next_grammar_is_unharmed(monkeypatch):
    monkeypatch.setattr(limits, "GRAMMAR_SECONDS", 0.2)
    assert "takes more than 0.2 seconds" in refusal(grammar=f"start: /{'a?' * 100_000}/")[1]
    assert compiled(regex="after the limit").first.compute_ff_bytes() == b"after the limit"


@pytest.mark.parametrize(
    "given",
    [{"min_new_tokens": 1}, {"ignore_eos": True}, {"token_healing": True}, {"stop": "}"}, {"stop_token_ids": [1, 300]}],
    ids=lambda given: next(iter(given)),
)
def test_what_could_break_a_match_is_refused(given):
    blamed, message = refusal(json_schema=PERSON, **given)
    assert [blamed] == list(given) and "json_schema" in message


def test_what_cannot_break_one_is_taken():
    assert compiled(regex="a", stop_token_ids=[1]) is compiled(regex="a")
    assert not compiled(regex="ab", stop="c", triggers=[Trigger("a")]).markers.binds
    assert "needs an end token" in refusal(regex="a", ends=())[1]


def test_one_lexicon_serves_all_threads_and_a_schema_is_compiled_once(monkeypatch):
    built, lexicon = [], constraints.Lexicon
    monkeypatch.setattr(constraints, "Lexicon", lambda tokenizer: built.append(tokenizer) or lexicon(tokenizer))
    compiler, params = constraints.Compiler(TOKENIZER, TRIALS), Params.parse({"json_schema": PERSON})
    assert built == []
    threads = [threading.Thread(target=compiler.compile, args=(grammars.of(params), params, {2})) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert built == [TOKENIZER]
    assert compiler.compile(grammars.of(params), params, {2}) is compiler.compile(grammars.of(params), params, {1})


def test_embedded_schemas_and_grammars_keep_their_own_names():
    one, two = (grammars.json_rule({"$ref": "#/$defs/a", "$defs": {"a": {"const": n}}}, "tools") for n in (1, 2))
    inner = grammars.rule(grammars.Grammar('start: one\none: "x"  // a comment', "grammar"))
    lark = f'start: one "," two "," three\none: {one}\ntwo: {two}\nthree: {inner}'
    matcher = (constraint := compiled(grammar=lark)).first.deep_copy()
    assert matcher.consume_tokens(constraint.lexicon.spelling(b"1,2,x")) and matcher.is_accepting()
