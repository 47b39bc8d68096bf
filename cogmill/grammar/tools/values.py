"""The rules for a call's values, in JSON or in Gemma's notation.

llguidance holds an object's keys to the schema's order, so a key that a model writes late would be lost. Here objects
and arrays get rules of our own, and only scalars are left to llguidance.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from cogmill.errors import brief
from cogmill.grammar import grammars
from cogmill.grammar.schemas.keywords import OF_NUMBERS, OF_STRINGS, UnenforceableError
from cogmill.grammar.schemas.shapes import Members, Options, Shape, Shapes
from cogmill.grammar.schemas.walk import Node
from cogmill.grammar.tools import strings
from cogmill.grammar.tools.rules import BITS, Rules, Seen

_SPACE = r"[\x20\x0A\x0D\x09]{0,20}"
_COMMA, _COLON = f"/{_SPACE},{_SPACE}/", f"/{_SPACE}:{_SPACE}/"
_OPEN, _CLOSE = rf"/\{{{_SPACE}/", rf"/{_SPACE}\}}/"
_JSON_KEY = r'/"([^"\\\x00-\x1F]|\\["\\nrbtf])*"/'  # with \u, it could be a listed key in disguise
_BARE_KEY = r"[^\s:,{}\[\]]([^:,{}\[\]\n]*[^\s:,{}\[\]])?"
_MOST_ITEMS = 2**20  # no answer has room for more
_NO_STRING = {"type": ["null", "boolean", "number", "array", "object"]}


class Values:
    """For the schema of one tool. If that is not strict, what these rules cannot say is left to the model."""

    def __init__(self, rules: Rules, root: Node, *, strict: bool) -> None:
        self.shapes, self.strict, self._rules = Shapes(root), strict, rules
        self._quote = rules.family.quote and rules.spelt(rules.family.quote)
        self._names: dict[tuple[int, ...], str] = {}
        self._waiting: deque[tuple[str, Shape, str]] = deque()

    def rule(self, options: Options, path: str = "", *, with_strings: bool = True) -> str:
        """An expression for a value that has one of the shapes. `finish` defines the rules that it names."""
        ways, constants = [], []
        for shape in options:
            if shape.constants is not None and not self._quote and not self.beyond(shape):
                constants += [one for one in shape.constants if with_strings or not isinstance(one, str)]
                continue
            if not with_strings:
                shape = Shape((*shape.parts, _NO_STRING))
            if not shape.kinds or shape.constants == []:
                continue
            if (key := tuple(map(id, shape.parts))) not in self._names:
                self._names[key] = self._rules.new()
                self._waiting.append((self._names[key], shape, path))
            ways.append(self._names[key])
        ways += [self._leaf({"enum": constants})] if constants else []
        return f"({' | '.join(ways)})" if ways else ""

    def finish(self) -> None:
        while self._waiting:
            name, shape, path = self._waiting.popleft()
            if (keyword := self.beyond(shape)) and not self._quote:
                ways = [self._whole(shape)]
            elif keyword:
                raise self.refusal(keyword, path)
            elif not (ways := list(self._ways(shape, path))):
                raise UnenforceableError("no value matches it", path)
            self._rules.define(name, ways)

    def beyond(self, shape: Shape) -> str | None:
        """A keyword that must be enforced, and that these rules cannot say."""
        if not self.strict:
            return None
        if len({key for keys in shape.given("required") for key in keys}) > BITS:
            return "required"
        keywords = ["oneOf"]
        if "object" in shape.kinds:
            keywords += ["patternProperties", "minProperties", "maxProperties"]
        if shape.constants is not None:
            keywords += [*OF_STRINGS, *OF_NUMBERS, "properties", "items"]
        return next(filter(shape.given, keywords), None)

    def refusal(self, keyword: str, path: str) -> UnenforceableError:
        return UnenforceableError(f"{brief(keyword)} cannot be enforced in {self._rules.family.name}'s notation", path)

    def _ways(self, shape: Shape, path: str) -> Iterator[str]:
        if shape.constants is not None:
            yield from map(self._literal, shape.constants)
            return
        kinds = [kind for kind in shape.kinds if kind != "integer" or "number" not in shape.kinds]
        for kind in kinds:
            if kind == "object":
                if members := self.shapes.members(shape):
                    yield self._object(members, shape, path)
            elif kind == "array":
                yield from self._array(shape, path)
            elif kind == "string" and self._quote:
                text, unenforced = strings.bare(shape)
                if unenforced and self.strict:
                    raise self.refusal(unenforced[0], path)
                yield f"{self._quote} {self._rules.terminal(text)} {self._quote}"
            elif kind == "null" and self._quote:
                yield '"null" | "None"'  # templates print Python's spelling, so models have seen both
            else:
                keywords = {"string": OF_STRINGS, "integer": OF_NUMBERS, "number": OF_NUMBERS}.get(kind, ())
                found = [{"type": kind, **rules} for rules in self._scalar_rules(shape, *keywords)]
                yield self._leaf({"allOf": found} if found else {"type": kind})

    def _object(self, members: Members, shape: Shape, path: str) -> str:
        values = {key: self.rule(one, f"{path}.{key}".removeprefix(".")) for key, one in members.listed.items() if one}
        other = ""
        if members.others:
            other = f"{self._other_key(members)} {_COLON} {self.rule(members.others, f'{path}.*')}"
        if not values:
            return f"{_OPEN} ({other} ({_COMMA} {other})*)? {_CLOSE}" if other else f"{_OPEN} {_CLOSE}"
        seen = Seen(values, members.required, has_others=bool(other))
        member, rest = self._rules.new(), self._rules.new()
        colon = self._rules.terminal(_COLON)
        ways = [
            f"{self._key(key)} {colon} {value} {rest}::{seen.after(key)} %if {seen.lacks(key)}"
            for key, value in values.items()
        ]
        self._rules.define(f"{member}::_", [*ways, f"{other} {rest}::_"] if other else ways)
        ways = [f"{_COMMA} {member}::_ %if {seen.has_room()}", f"{_CLOSE} %if {seen.complete}"]
        self._rules.define(f"{rest}::_", ways)
        may_be_empty = not members.required and not shape.count("Properties")[0]
        return f"{_OPEN} ({member}::0x0 | {_CLOSE})" if may_be_empty else f"{_OPEN} {member}::0x0"

    def _array(self, shape: Shape, path: str) -> Iterator[str]:
        *first, rest = [self.rule(options, f"{path}[]") for options in self.shapes.items(shape)]
        least, most = shape.count("Items")
        first = (first or [rest])[:most]
        if "" in first:  # no item can stand there, so the array ends before it
            first, rest = first[: first.index("")], ""
        if not rest:
            most = len(first)
        elif most is not None and most > _MOST_ITEMS:
            most = None
        if most is not None and least > most:
            return
        counts = f"{{{max(least - len(first), 0)},{'' if most is None else most - len(first)}}}"
        items = "" if most == len(first) else f"({_COMMA} {rest}){counts}"
        for n, item in reversed(list(enumerate(first))):
            items = self._rules.named(f"{_COMMA if n else ''} {item} {items}") + ("" if n < least else "?")
        yield rf"/\[{_SPACE}/ {items} /{_SPACE}\]/"

    def _key(self, key: str) -> str:
        if not self._quote:
            return grammars.marker(json.dumps(key, ensure_ascii=False))
        return grammars.marker(key) if re.fullmatch(_BARE_KEY, key) else self._literal(key)

    def _other_key(self, members: Members) -> str:
        if self._quote:
            any_key, listed = f"/{_BARE_KEY}/", list(map(grammars.marker, members.listed))
        elif members.listed:
            any_key, listed = _JSON_KEY, list(map(self._key, members.listed))
        else:
            return self._leaf({"type": "string"})
        return self._rules.terminal(f"{any_key} & ~({' | '.join(listed)})" if listed else any_key)

    def _literal(self, value: Any) -> str:
        """A constant in Gemma's notation."""
        if isinstance(value, str):
            return f"{self._quote} {grammars.marker(value) if value else ''} {self._quote}"
        if isinstance(value, list):
            return f'"[" {f" {_COMMA} ".join(map(self._literal, value))} "]"'
        if isinstance(value, dict):
            members = (f"{self._key(key)} {_COLON} {self._literal(one)}" for key, one in value.items())
            return f"{_OPEN} {f' {_COMMA} '.join(members)} {_CLOSE}"
        return '("null" | "None")' if value is None else self._leaf({"const": value})

    def _leaf(self, schema: Node) -> str:
        return self._rules.leaf(json.dumps(schema, ensure_ascii=False))

    def _scalar_rules(self, shape: Shape, *keywords: str) -> list[Node]:
        return list(filter(None, ({key: part[key] for key in keywords if key in part} for part in shape.parts)))

    def _whole(self, shape: Shape) -> str:
        """llguidance's own rules, with keys in the schema's order. A part that has references takes the root along."""

        def moved(node: Any) -> Any:
            if isinstance(node, list | tuple):
                return [moved(item) for item in node]
            if not isinstance(node, dict):
                return node
            local = isinstance(node.get("$ref"), str) and node["$ref"].startswith("#")
            here = {"$ref": f"#/$defs/root{node['$ref'][1:]}"} if local else {}
            return {key: moved(item) for key, item in node.items()} | here

        parts = [
            {key: one for key, one in part.items() if key not in ("$ref", "allOf", "anyOf")} for part in shape.parts
        ]
        refers = '"$ref"' in json.dumps(parts)
        return self._leaf({"allOf": moved(parts), **({"$defs": {"root": moved(self.shapes.root)}} if refers else {})})
