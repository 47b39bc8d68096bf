"""Schemas, and requests whose thoughts and triggers are given outright, since the pocket model's template has none."""

import atexit
import json
from dataclasses import replace
from functools import cache, partial

import jsonschema

from cogmill import Params
from cogmill.grammar import grammars
from cogmill.grammar.constraints import Compiler, Trials


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


PERSON = record(
    name_of_the_person={"type": "string", "maxLength": 8},
    age_in_years={"type": "integer", "minimum": 0, "maximum": 120},
    favourite_animal={"enum": ["red fox", "🦙", "世界"]},
)
TREE = {
    "$defs": {
        "node": record(v={"type": "boolean"}, kids={"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1})
    },
    "$ref": "#/$defs/node",
}
TRIALS = Trials()
atexit.register(TRIALS.close)
compiler_for = cache(partial(Compiler, trials=TRIALS))


def check(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def closers(pieces, bias):
    """A `logit_bias` under which random JSON soon ends."""
    return {n: bias for n, piece in enumerate(pieces) if piece in (b'"', b"}", b"]", b",", b"</s>")}


def stream(llm, prompt, *, lark=None, thoughts=None, triggers=(), banned=(), **params):
    request = llm.prepare(prompt, params := Params.parse(params))
    compiler, constraint = compiler_for(request.served.tokenizer), None
    if lark:
        grammar = grammars.Grammar(lark, "grammar", forces=True)  # as one of ours does, and a caller's does not
        constraint = partial(compiler.compile, grammar, params, request.end_ids, thoughts, triggers)
    return llm.submit(replace(request, constraint=constraint, layout=replace(request.layout, banned=banned)))


def lark(schema, before=""):
    return f"start: {before} value\nvalue: {grammars.json_rule(schema, 'json_schema')}"
