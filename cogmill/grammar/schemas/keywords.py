"""Which of a schema's keywords can be enforced, and what becomes of the others."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from cogmill import limits
from cogmill.errors import brief
from cogmill.grammar import forcing
from cogmill.grammar.faults import reworded
from cogmill.grammar.schemas.numbers import restate_numbers
from cogmill.grammar.schemas.walk import Node, reachable, target_of

KINDS = ("null", "boolean", "integer", "number", "string", "array", "object")
OF_STRINGS = ("pattern", "format", "minLength", "maxLength")
OF_NUMBERS = ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LISTING_KEYS = ("then", "else", "dependentSchemas", "dependencies", "dependentRequired", "patternProperties")
_UNSUPPORTED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if", "then", "else"),
    *("propertyNames", "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
_NOTES = ("$schema", "$dynamicAnchor", "$recursiveAnchor")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_TYPES: dict[str, Any] = {  # of the keywords' values
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("required", "enum", "allOf", "anyOf", "oneOf", "prefixItems"), list),
    **dict.fromkeys(("additionalProperties", "additionalItems"), dict | bool),
    "items": dict | bool | list,
    "pattern": str,
}
_TRIALS = 512  # of different patterns and ranges in one schema. One can take 10 ms


class UnenforceableError(ValueError):
    def __init__(self, reason: str, path: str = "") -> None:
        super().__init__(f"{reason} (at {brief(path)})" if path else reason)


def settle(root: Node, *, strict: bool) -> None:
    """Changes a schema in place. What cannot be enforced is an error if `strict`, and is dropped if not."""
    tried: set[str] = set()
    for node, path in reachable(root):
        _drop_annotations(node, root)
        if not strict:
            _widen(node, root)
        for keyword, reason in _faults(node, tried):
            if strict:
                raise UnenforceableError(reason, path)
            node.pop(keyword, None)
            if keyword in _LISTING_KEYS:  # the keys that it alone named must not be shut out
                node["additionalProperties"] = True


def _drop_annotations(node: Node, root: Node) -> None:
    """Drops what constrains nothing, and respells what llguidance knows only by another name."""
    idle = {
        **dict.fromkeys(_NOTES, True),
        "format": node.get("format") not in _FORMATS,
        "propertyNames": node.get("propertyNames") in (True, {}, {"type": "string"}),
        "uniqueItems": node.get("uniqueItems") is False or node.get("maxItems") in (0, 1),
        "not": node.get("not") is False,
        "if": not node.keys() & {"then", "else"},
        **dict.fromkeys(("then", "else"), "if" not in node),
        **dict.fromkeys(("minContains", "maxContains"), "contains" not in node),
        **{keyword: node.get(keyword) in (True, {}) for keyword in ("unevaluatedItems", "unevaluatedProperties")},
        **{keyword: node.get(keyword) == {} for keyword in ("dependentRequired", "dependentSchemas", "dependencies")},
    }
    for keyword in node.keys() & idle.keys():
        if idle[keyword]:
            del node[keyword]
    if node.get("not") in ({}, True):  # zod's `never`, and a branch of its `optional`
        del node["not"]
        node["allOf"] = [False]
    if isinstance(node.get("oneOf"), list) and "anyOf" not in node and _are_tagged(node["oneOf"], root):
        node["anyOf"] = node.pop("oneOf")


def _are_tagged(branches: list[Any], root: Node) -> bool:
    """Whether the branches are objects that the constant of one required key tells apart."""
    branches = [target_of(one["$ref"], root) if isinstance(one, dict) and "$ref" in one else one for one in branches]
    try:
        return all(one["type"] == "object" for one in branches) and any(
            len({one["properties"][key]["const"] for one in branches if key in one["required"]}) == len(branches)
            for key in branches[0]["required"]
            if all("const" in one["properties"].get(key, {}) for one in branches)
        )
    except (LookupError, TypeError, AttributeError):
        return False


def _widen(node: Node, root: Node) -> None:
    """Admits what the schema's writer may have meant to admit, where JSON Schema would not."""
    if "$ref" in node and target_of(node["$ref"], root) is None:
        del node["$ref"]
    for keyword in ("$id", "id"):  # which would move the root of the references within
        node.pop(keyword, None)
    if isinstance(branches := node.pop("oneOf", None), list) and isinstance(node.setdefault("allOf", []), list):
        node["allOf"].append({"anyOf": branches})
    if node.get("allOf") == []:
        del node["allOf"]
    if node.get("nullable") is True and isinstance(node.get("type"), str):  # as OpenAPI 3.0 writes it
        node["type"] = [node["type"], "null"]
        if isinstance(node.get("enum"), list):
            node["enum"].append(None)


def _faults(node: Node, tried: set[str]) -> Iterator[tuple[str, str]]:
    """Each keyword that cannot be enforced, and why. The caller takes it out before it asks for the next."""
    for keyword in list(node):
        if keyword in _UNSUPPORTED:
            yield keyword, f'the keyword "{keyword}" is not supported'
        elif not _is_well_formed(keyword, node[keyword]):
            yield keyword, f"{keyword} cannot be {brief(node[keyword])}"
    if (least := node.get("minProperties", 0)) > 1 + len(node.get("required", ())):
        yield (
            "minProperties",
            f"minProperties={brief(least)} could be met by repeating a key; list the keys in required",
        )
    for pattern in node.get("patternProperties", ()):
        if reason := _scalar_fault({"type": "string", "pattern": pattern}, tried):
            yield "patternProperties", reason
            break
    for keywords in (OF_STRINGS, OF_NUMBERS, ("const", "enum")):
        for keyword in filter(node.__contains__, keywords):  # the likeliest culprits come first
            if not (reason := _scalar_fault({key: node[key] for key in ("type", *keywords) if key in node}, tried)):
                break
            yield keyword, reason


def _is_well_formed(keyword: str, value: Any) -> bool:
    if keyword == "type":
        return bool(value) and all(kind in KINDS for kind in (value if isinstance(value, list) else [value]))
    if keyword in _COUNTS:
        return type(value) in (int, float) and value >= 0 and value == int(value)
    if not isinstance(value, _TYPES.get(keyword, object)):
        return False
    if keyword in ("enum", "allOf", "anyOf", "oneOf") and not value:
        return False
    return keyword != "required" or all(isinstance(key, str) for key in value)


def _scalar_fault(rules: Node, tried: set[str]) -> str:
    """Why llguidance would refuse these rules for a string or a number, or get them wrong, or be slow over them."""
    pattern = rules.get("pattern", "")
    # One step through a pattern can take the square of its length, and llguidance's limits act only between steps.
    if len(pattern) > limits.PATTERN_LENGTH:
        return f"it has {len(pattern):,} characters in one pattern; the limit is {limits.PATTERN_LENGTH:,}"
    if (most := max(forcing.least_counts(pattern), default=0)) > limits.PATTERN_REPEATS:
        return f"it has {most:,} as the least count of a repetition; the limit is {limits.PATTERN_REPEATS:,}"
    try:
        restate_numbers(rules)
    except ValueError as error:
        return str(error)
    if rules.keys() & {"const", "enum"} or len(tried) > _TRIALS:  # the grammar as a whole is tried in any case
        return ""
    tried.add(text := json.dumps(rules))
    return lark_fault(f"start: %json {text}")


@lru_cache(4 * _TRIALS)
def lark_fault(lark: str) -> str:
    """Why a short grammar does not compile, or nothing if it does."""
    return reworded(LLMatcher.validate_grammar(lark), "")
