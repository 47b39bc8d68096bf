"""Which texts the grammar of a schema admits."""

import json
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from cogmill import InputError
from cogmill.grammar import grammars

BYTES = LLTokenizer("byte")


def judge(schema):
    matcher = LLMatcher(BYTES, f"start: {grammars.json_rule(schema, 'json_schema')}", log_level=0)

    def admits(text):
        copy = matcher.deep_copy()
        return copy.consume_tokens(list(text.encode())) and copy.is_accepting()

    return admits


def listing(*keys, **keywords):
    return {"type": "object", "properties": {key: {"type": "integer"} for key in keys}, **keywords}


@pytest.mark.parametrize(
    ("schema", "admitted", "refused"),
    [
        (listing("a"), {"a": 1}, {"a": 1, "z": 1}),
        (listing("a", required=["b"]), {"a": 1, "b": "x"}, {"b": 1, "z": 1}),
        ({"items": listing("a")}, [{"a": 1}], [{"z": 1}]),
        ({"properties": {"p": {"$ref": "#/$defs/p"}}, "$defs": {"p": listing("a")}}, {"p": {"a": 1}}, {"p": {"z": 1}}),
        ({"anyOf": [listing("a"), listing("b")]}, {"b": 1}, {"z": 1}),
        ({"allOf": [listing("a"), listing("b")]}, {"a": 1, "b": 1}, {"a": 1, "z": 1}),
        (listing("a", anyOf=[listing("b"), listing("c")]), {"a": 1, "c": 1}, {"a": 1, "z": 1}),
        (listing("a", additionalProperties=True), {"a": 1, "z": 1}, {"a": "x"}),
        (listing("a", patternProperties={"^z": {"type": "null"}}), {"z": None}, {"z": 1}),
        (listing(), {"z": 1}, []),
    ],
)
def test_an_object_that_lists_its_keys_takes_no_others_unless_it_says_so(schema, admitted, refused):
    admits = judge(schema)
    jsonschema.validate(admitted, schema)
    assert admits(json.dumps(admitted)) and not admits(json.dumps(refused))


def test_a_listed_key_cannot_escape_its_schema():
    listed = {"type": "object", "properties": {"a": {"type": "string"}}}
    admits = judge(listed | {"additionalProperties": True})
    assert admits('{"a":"é","b":1}') and not admits(r'{"a":"","\u0061":1}')
    assert judge(listed)(r'{"a":"\u00e9"}')


@pytest.mark.parametrize(
    ("schema", "admitted", "refused"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.001"], ["0", "0.0", "0.51"]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, ["0.1"], ["0"]),
        ({"type": "number", "minimum": -0.25, "maximum": 0.25}, ["0.2", "-0.2", "0.25"], ["0.3", "-0.26"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, ["-1", str(17 * 10**17)], [str(2**63)]),
        ({"type": "number", "maximum": 1.7976931348623157e308}, ["1.5"], ["2e308"]),
    ],
)
def test_a_range_holds_to_its_very_ends(schema, admitted, refused):
    assert list(filter(judge(schema), admitted + refused)) == admitted


EDGES = st.sampled_from([0, 1, -1, 0.05, -0.25, 0.1 + 0.2, 12.75, 1e-30, 2**53 + 1, 2**63 - 1, -(2**63), 1e18, 2e19])
HOLDS = {
    "minimum": Decimal.__ge__,
    "exclusiveMinimum": Decimal.__gt__,
    "maximum": Decimal.__le__,
    "exclusiveMaximum": Decimal.__lt__,
    "const": Decimal.__eq__,
}


@settings(max_examples=60)
@given(
    st.dictionaries(st.sampled_from(list(HOLDS)), EDGES, min_size=1, max_size=2), st.sampled_from(["number", "integer"])
)
def test_no_number_near_a_bound_breaks_it(bounds, kind):
    try:
        admits = judge({"type": kind, **bounds})
    except InputError:
        assume(False)
    exact = {keyword: Decimal(repr(bound)) for keyword, bound in bounds.items()}
    near = [bound + Decimal(step) for bound in exact.values() for step in ("0", "1", "-1", "1e-9", "-1e-9")]
    for number in [*near, Decimal(0), Decimal(2**53), Decimal(2**63 - 1)]:
        if admits(f"{number:f}"):
            assert all(HOLDS[keyword](number, bound) for keyword, bound in exact.items()), number
