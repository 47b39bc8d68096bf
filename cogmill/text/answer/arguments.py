"""A call's arguments, from the model's text to JSON. A grammar has held that text to its form."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from cogmill.errors import InputError, brief
from cogmill.text.answer.scanner import Reading, Scanner

OPENING, NAME_END, CLOSING = "<parameter=", ">\n", "\n</parameter>"

_STRUCTURE = re.compile(r'["\\{}]')
_FIRST_LINE = 16  # the largest `minLength` of a string without quotes, which has to meet it on its first line
_OPTIONS = 16  # in an `anyOf` that may be written without quotes. Each can bring a long list by `$ref`
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_DEFINITIONS = {"$schema", "$id", "$defs", "definitions"}
_LISTING = {"type", "properties", "required", "additionalProperties"}
_WORDS = {  # templates print Python's spellings, so models have seen both
    "null": dict.fromkeys(["null", "None"], "null"),
    "boolean": {"true": "true", "True": "true", "false": "false", "False": "false"},
}


@dataclass(frozen=True)
class Value:
    """How an argument is written between tags: as one of some words, as a string without quotes, or else as JSON."""

    words: dict[str, str] = field(default_factory=dict)  # text → JSON
    lengths: tuple[int, int | None] | None = None  # of the string, if it may be one
    schema: Any = None  # of the JSON


def signature(name: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema that a tool's arguments are held to. As with a function, those that it lists are all there are."""
    if schema.get("type", "object") != "object":
        raise InputError(f"the parameters of {name} have the type {brief(schema['type'])}, not 'object'", "tools")
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list) or not all(type(k) is str for k in required):
        raise InputError(f"in the parameters of {name}, properties should be an object and required a list", "tools")
    lists_all = schema.keys() <= _LISTING | _NOTES | _DEFINITIONS and properties.keys() >= set(required)
    closed = lists_all and ("properties" in schema or "type" not in schema)
    return {"type": "object", **({"additionalProperties": False} if closed else {}), **schema}


def tagged_values(name: str, schema: Mapping[str, Any]) -> Iterator[tuple[str, Value, bool]]:
    """Each argument of a tool whose calls have tags: its name, how it is written, and whether it is required."""
    root = signature(name, _resolved(schema, schema))
    if unknown := root.keys() - _LISTING - _NOTES - _DEFINITIONS:
        raise InputError(
            f"the parameters of {name} use {brief(min(unknown))}, which cannot be enforced at their top level for a "
            "model that writes arguments in tags",
            "tools",
        )
    properties, required = root.get("properties", {}), dict.fromkeys(root.get("required", []))
    properties = properties | {key: root.get("additionalProperties", {}) for key in required if key not in properties}
    if unfit := [key for key in properties if not re.fullmatch(r"[^<>\n]+", key)]:
        raise InputError(f"{name} has the parameter {brief(unfit[0])}, which cannot be written in a tag", "tools")
    for key, one in properties.items():
        yield key, _bare(one, schema) or _json(one, schema), key in required


def read_json(scanner: Scanner, keep: Callable[[str], object]) -> Reading[None]:
    """One object."""
    depth, quoted = 0, False
    while (yield from scanner.more()):
        match = _STRUCTURE.search(scanner.text)
        keep(scanner.take(match.end() if match else len(scanner.text)))
        mark = match[0] if match else ""
        if mark == "\\" and (yield from scanner.more()):
            keep(scanner.take(1))
        elif mark == '"':
            quoted = not quoted
        elif mark in ("{", "}") and not quoted:
            depth += 1 if mark == "{" else -1
            if depth == 0:
                return


def read_tagged(scanner: Scanner, keep: Callable[[str], object], values: Mapping[str, Value]) -> Reading[None]:
    """The elements of one call."""
    openings, separator = {f"{OPENING}{key}{NAME_END}": key for key in values}, ""
    keep("{")
    while opening := (yield from scanner.starts(openings, "\n")):
        scanner.take(len(opening))
        keep(f"{separator}{_quoted(openings[opening])}: ")
        value, separator = values[openings[opening]], ", "
        if word := (yield from scanner.starts([word + CLOSING for word in value.words])):
            keep(value.words[word.removesuffix(CLOSING)])
            scanner.take(len(word))
            continue
        quote = "" if value.schema is not None else '"'
        keep(quote)
        if not (yield from scanner.until([CLOSING], (lambda text: keep(_quoted(text)[1:-1])) if quote else keep)):
            return
        scanner.take(len(CLOSING))
        keep(quote)
    if (yield from scanner.starts(["</"], "\n")):  # and not the end of a text that was cut short
        keep("}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _resolved(schema: Any, root: Mapping[str, Any]) -> Any:
    """What `schema` refers to, if it is no more than a reference to one of the root's definitions."""
    if isinstance(schema, Mapping) and schema.keys() - _NOTES - _DEFINITIONS == {"$ref"}:
        match str(schema["$ref"]).split("/"):
            case ["#", place, name] if isinstance(root.get(place), dict) and isinstance(root[place].get(name), dict):
                return root[place][name]
    return schema


def _bare(schema: Any, root: Mapping[str, Any]) -> Value | None:
    """None, unless it is made of plain strings, listed strings, booleans and null."""
    schema, value = _resolved(schema, root), Value()
    united = isinstance(schema, dict) and schema.keys() - _NOTES == {"anyOf"} and isinstance(schema["anyOf"], list)
    options = schema["anyOf"] if united and len(schema["anyOf"]) <= _OPTIONS else [schema]
    for option in (_resolved(one, root) for one in options):
        if not isinstance(option, dict):
            return None
        rules = option.keys() - _NOTES - {"type"}
        kinds: list[Any] = option["type"] if isinstance(option.get("type"), list) else [option.get("type")]
        if rules in ({"enum"}, {"const"}) and kinds in (["string"], [None]):
            words = option.get("enum", [option.get("const")])
            if not isinstance(words, list) or not all(type(word) is str and CLOSING not in word for word in words):
                return None
            value.words.update({word: _quoted(word) for word in words})
        elif rules <= {"minLength", "maxLength"} and all(kind in ("string", *_WORDS) for kind in kinds):
            least, most = option.get("minLength", 0), option.get("maxLength")
            if any(type(option[rule]) is not int for rule in rules):
                return None
            if not 0 <= least <= (_FIRST_LINE if most is None else min(most, _FIRST_LINE)):
                return None
            value.words.update({word: text for kind in kinds for word, text in _WORDS.get(kind, {}).items()})
            if "string" in kinds:
                value = Value(value.words, (least, most))
        else:
            return None
    return value if value.words or value.lengths else None


def _json(schema: Any, root: Mapping[str, Any]) -> Value:
    """The schema of a part must stand alone, so one with references takes the whole along."""

    def moved(node: Any) -> Any:
        if isinstance(node, list):
            return [moved(item) for item in node]
        if not isinstance(node, dict):
            return node
        local = isinstance(node.get("$ref"), str) and node["$ref"].startswith("#")
        here = {"$ref": f"#/$defs/root{node['$ref'][1:]}"} if local else {}
        return {key: moved(item) for key, item in node.items()} | here

    if '"$ref"' not in json.dumps(schema):
        return Value(schema=schema if isinstance(schema, dict) else {"allOf": [schema]})
    return Value(schema={"allOf": [moved(schema)], "$defs": {"root": moved(dict(root))}})
