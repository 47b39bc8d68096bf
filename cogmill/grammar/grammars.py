"""Every kind of constraint, spelt in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from cogmill import limits
from cogmill.errors import InputError
from cogmill.grammar import forcing
from cogmill.grammar.markers import Marker
from cogmill.grammar.schemas.closing import close_objects
from cogmill.grammar.schemas.keywords import UnenforceableError, settle
from cogmill.grammar.schemas.numbers import restate_numbers
from cogmill.grammar.schemas.walk import Node, reachable, subschemas
from cogmill.params import Params

# In place of any options that a schema brings, one of which would skip the keywords that cannot be enforced.
# Without a bound on whitespace, a model can pad an answer until it runs out of tokens.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
# All of \u00e9 and its kin, or none: by default, a model that began one would have to finish it as a control character.
# Where an object takes other keys, a listed key that was spelt with one would escape its schema.
_ANY_ESCAPE: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
_SHORT_ESCAPES: dict[str, Any] = {"json_allowed_escapes": 'nrbtf\\"'}
_TEMPERATURE = re.compile(r"^\W*\w+\s*\[[^\]\n]*\btemperature\s*=", re.MULTILINE)


@dataclass(frozen=True)
class Grammar:
    lark: str
    param: str  # the parameter that it was made from, for errors to name
    forces: bool = False  # whether the text that it leaves no choice about is drafted; see `forcing`
    binds: bool = True  # False if it admits any answer that is plain text, so that a stop string may cut that
    one_ofs: tuple[str, ...] = ()  # where its schemas have a `oneOf`, for the error that llguidance may find there

    def __post_init__(self) -> None:
        _check_size(self.lark, self.param)


def of(params: Params, *, in_outline: bool = False) -> Grammar | None:
    """`in_outline` holds the answer to no more than the type of a lenient schema."""
    if params.json_schema is not None:
        return _of_schema(params.json_schema, strict=not params.lenient_schema, in_outline=in_outline)
    if params.regex is not None:
        return Grammar(f"start: /{_pattern(params.regex)}/", "regex", forcing.pattern_forces_little(params.regex))
    if params.choices is not None:
        limits.check(len(params.choices), limits.CHOICES, "entries", "choices")
        # As one terminal, they cost the parser one item, however many there are.
        lark = f"start: CHOICE\nCHOICE: {' | '.join(map(marker, params.choices))}"
        return Grammar(lark, "choices", all(map(forcing.is_short, params.choices)))
    if params.grammar is None:
        return None
    grammar = Grammar(params.grammar, "grammar")
    if _TEMPERATURE.search(grammar.lark):  # llguidance would accept it, and nothing would apply it
        raise InputError("grammar sets temperature= on a rule; a request has one temperature", "grammar")
    return grammar


def _of_schema(schema: Mapping[str, Any], *, strict: bool, in_outline: bool) -> Grammar:
    if in_outline and not strict:
        schema = {"type": schema["type"]} if "type" in schema else {}
    root = _copy(schema, "json_schema")
    try:
        settle(root, strict=strict)
    except UnenforceableError as error:
        raise refusal("json_schema", str(error)) from None
    one_ofs = tuple(path for node, path in reachable(root) if path and "oneOf" in node)
    lark = f"start: {json_rule(root, 'json_schema')}"
    return Grammar(lark, "json_schema", forcing.schema_forces_little(root), one_ofs=one_ofs)


def _copy(schema: Mapping[str, Any] | str, param: str) -> Node:
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        _check_size(text, param)
        root: Node = json.loads(text)
    except RecursionError:
        raise _too_deep(param) from None
    check_depth(root, param)
    return root


def json_rule(schema: Mapping[str, Any] | str, param: str) -> str:
    """The body of a rule that matches a settled schema's instances. The schema is the root of its own references."""
    close_objects(root := _copy(schema, param))
    nodes = list(subschemas(root))
    for node, _ in list(reachable(root)):  # listed first, since restating adds nodes that need none
        try:
            restate_numbers(node)
        except ValueError as error:
            raise refusal(param, str(error)) from None
    options = _JSON_OPTIONS | (_SHORT_ESCAPES if any(map(_has_listed_and_other_keys, nodes)) else _ANY_ESCAPE)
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
    # Each repetition takes a state of the lexer, so no answer could get through more of them than it has.
    most = max(forcing.least_counts(regex), default=0)
    limits.check(most, limits.PATTERN_REPEATS, "as the least count of a repetition", "regex")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise InputError("regex ends with a backslash that escapes nothing", "regex")
    return regex_to_lark(regex, use_ascii="d")


def _has_listed_and_other_keys(node: Mapping[str, Any]) -> bool:
    return "patternProperties" in node or ("properties" in node and node.get("additionalProperties") is not False)


def check_depth(root: Any, param: str) -> None:
    level = [root]
    for _ in range(limits.SCHEMA_DEPTH):
        values = (value for node in level for value in (node.values() if isinstance(node, dict) else node))
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise _too_deep(param)


def refusal(param: str, reason: str) -> InputError:
    return InputError(f"{param} cannot be enforced: {reason}", param)


def _check_size(text: str, param: str) -> None:
    limits.check(len(text), limits.GRAMMAR_BYTES, "characters", param)
    limits.check(limits.check_text(text, param), limits.GRAMMAR_BYTES, "bytes", param)


def _too_deep(param: str) -> InputError:
    return InputError(
        f"{param} nests objects and arrays more than {limits.SCHEMA_DEPTH} deep, which is the limit", param
    )
