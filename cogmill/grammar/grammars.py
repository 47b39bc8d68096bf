"""Every kind of constraint, spelt in llguidance's Lark."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from cogmill import limits
from cogmill.errors import InputError, brief
from cogmill.grammar.markers import Marker
from cogmill.params import Params

# In place of any options that a schema brings, one of which would skip the keywords that cannot be enforced.
# Without a bound on whitespace, a model can pad an answer until it runs out of tokens.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
# All of \u00e9 and its kin, or none: by default, a model that began one would have to finish it as a control character.
# Where an object takes other keys, a listed key that was spelt with one would escape its schema.
_ANY_ESCAPE: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
_SHORT_ESCAPES: dict[str, Any] = {"json_allowed_escapes": 'nrbtf\\"'}
_NUMERIC = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_TEMPERATURE = re.compile(r"^\W*\w+\s*\[[^\]\n]*\btemperature\s*=", re.MULTILINE)


@dataclass(frozen=True)
class Grammar:
    lark: str
    param: str  # the parameter that it was made from, for errors to name

    def __post_init__(self) -> None:
        _check_size(self.lark, self.param)


def of(params: Params) -> Grammar | None:
    if params.json_schema is not None:
        return Grammar(f"start: {json_rule(params.json_schema, 'json_schema')}", "json_schema")
    if params.regex is not None:
        return Grammar(f"start: /{_pattern(params.regex)}/", "regex")
    if params.choices is not None:
        limits.check(len(params.choices), limits.CHOICES, "entries", "choices")
        # As one terminal, they cost the parser one item, however many there are.
        return Grammar(f"start: CHOICE\nCHOICE: {' | '.join(map(marker, params.choices))}", "choices")
    if params.grammar is None:
        return None
    grammar = Grammar(params.grammar, "grammar")
    if _TEMPERATURE.search(grammar.lark):  # llguidance would accept it, and nothing would apply it
        raise InputError("grammar sets temperature= on a rule; a request has one temperature", "grammar")
    return grammar


def json_rule(schema: Mapping[str, Any] | str, param: str) -> str:
    """The body of a rule that matches the schema's instances. The schema is the root of its own references."""
    try:
        if isinstance(schema, str):
            _check_size(schema, param)
        root = json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError:
        raise _too_deep(param) from None
    level: list[Any] = [root]
    escapes = True
    for _ in range(limits.SCHEMA_DEPTH):
        for node in level:
            if isinstance(node, Mapping):
                _check_keywords(node, param)
                escapes &= not _has_listed_and_other_keys(node)
        values = (value for node in level for value in (node.values() if isinstance(node, Mapping) else node))
        level = [value for value in values if isinstance(value, Mapping | list | tuple)]
    if level:
        raise _too_deep(param)
    options = _JSON_OPTIONS | (_ANY_ESCAPE if escapes else _SHORT_ESCAPES)
    return "%json " + json.dumps({**root, "x-guidance": options}, ensure_ascii=False, separators=(",", ":"))


def rule(grammar: Grammar) -> str:
    """The body of a rule that matches what the grammar does."""
    return f"%lark {{\n{grammar.lark}\n}}"


def marker(token_or_text: Marker) -> str:
    """An expression that matches one token by its id, or one text to the letter."""
    if isinstance(token_or_text, int):
        return f"<[{token_or_text}]>"
    return json.dumps(token_or_text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _pattern(regex: str) -> str:
    r"""`\d` means the ASCII digits, as it does in a schema's `pattern`."""
    limits.check(len(regex), limits.PATTERN_LENGTH, "characters", "regex")
    limits.check_text(regex, "regex")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise InputError("regex ends with a backslash that escapes nothing", "regex")
    return regex_to_lark(regex, use_ascii="d")


def _check_keywords(node: Mapping[str, Any], param: str) -> None:
    """What llguidance would take, and then get wrong or be slow over."""
    keyed, required, least = node.get("patternProperties"), node.get("required"), node.get("minProperties")
    # One step through a pattern can take the square of its length, and llguidance's limits act only between steps.
    for pattern in (node.get("pattern"), *(keyed if isinstance(keyed, Mapping) else ())):
        if isinstance(pattern, str):
            limits.check(len(pattern), limits.PATTERN_LENGTH, "characters in one pattern", param)
    if isinstance(least, int) and least > 1 + (len(required) if isinstance(required, list) else 0):
        raise refusal(param, f"minProperties={brief(least)} could be met by repeating a key; list the keys in required")
    for keyword in _NUMERIC:
        if (number := next(_rounded(node.get(keyword)), None)) is not None:
            raise refusal(param, f"{keyword} has {brief(number)}, which a 64-bit float would round")


def _has_listed_and_other_keys(node: Mapping[str, Any]) -> bool:
    return "patternProperties" in node or ("properties" in node and node.get("additionalProperties") is not False)


def _rounded(value: Any) -> Iterator[int]:
    values = [value]
    while values:
        if isinstance(value := values.pop(), list | tuple):
            values += value
        elif isinstance(value, Mapping):
            values += value.values()
        elif isinstance(value, int) and abs(value) > 2**53 and (value.bit_length() > 1023 or float(value) != value):
            yield value


def refusal(param: str, reason: str) -> InputError:
    return InputError(f"{param} cannot be enforced: {reason}", param)


def _check_size(text: str, param: str) -> None:
    limits.check(len(text), limits.GRAMMAR_BYTES, "characters", param)
    limits.check(limits.check_text(text, param), limits.GRAMMAR_BYTES, "bytes", param)


def _too_deep(param: str) -> InputError:
    return InputError(
        f"{param} nests objects and arrays more than {limits.SCHEMA_DEPTH} deep, which is the limit", param
    )
