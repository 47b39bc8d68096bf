"""The rules for arguments that stand in tags, where a string has no quotes and only the schema tells its type."""

import json
import re

from cogmill.errors import brief
from cogmill.grammar import grammars
from cogmill.grammar.schemas.keywords import UnenforceableError
from cogmill.grammar.schemas.shapes import Members, Options, kind_of
from cogmill.grammar.tools import strings
from cogmill.grammar.tools.rules import Rules, Seen
from cogmill.grammar.tools.values import Values
from cogmill.text.answer.arguments import Signature, Value
from cogmill.text.answer.families import Tags

_KEY = r"[^<>\n]+"
_WORDS = {None: ("null", "None"), True: ("true", "True"), False: ("false", "False")}  # models have seen Python's too
_CONSTANTS: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}


class Tagged:
    """For the arguments of one tool."""

    def __init__(self, rules: Rules, values: Values, tags: Tags) -> None:
        self._rules, self._values, self._tags = rules, values, tags
        self._in_letters = [end for end in tags.ends if end not in rules.ids]

    def arguments(self) -> tuple[str, Signature]:
        """An expression for the elements and the tag that ends them, and how the parser is to read them."""
        rules, tags, members = self._rules, self._tags, self._members()
        listed: dict[str | None, Options] = {key: options for key, options in members.listed.items() if options}
        seen = Seen(filter(None, listed), members.required, has_others=bool(members.others))
        listed |= {None: members.others} if members.others else {}
        if not listed:
            return rules.spelt(tags.end), Signature({}, (), 0)
        between, element, ended = rules.new(), rules.new(), rules.new()
        opening, signature, ways = f"{rules.spelt(tags.opening)} {element}::_", {}, []
        for key, options in listed.items():
            signature[key], closed = self._value(options, key or "*")
            head, after = f"{self._key(key, members)} {rules.spelt(tags.middle)}", seen.after(key)
            ways.append(f'{head} {closed[tags.closing]} "\\n"? {between}::{after} %if {seen.lacks(key)}')
            if tags.lax:
                room = f"and({seen.lacks(key)}, {seen.has_room(2)})"
                ways.append(f"{head} {closed[tags.opening]} {element}::{after} %if {room}")
                ways.append(f"{head} {closed[tags.end]} {ended}::{after} %if {seen.lacks(key)}")
        rules.define(f"{element}::_", ways)
        rules.define(
            f"{between}::_", [f"{opening} %if {seen.has_room()}", f"{rules.spelt(tags.end)} %if {seen.complete}"]
        )
        if tags.lax:  # a call that the model ends too early goes on with what it lacks
            rules.define(f"{ended}::_", [f'"" %if {seen.complete}', f'"\\n" {opening} %if not({seen.complete})'])
        return f"{between}::0x0", Signature(signature, tuple(seen.required), seen.size)

    def _members(self) -> Members:
        """A key is read in one way, so the members of several shapes are taken together."""
        values, shapes = self._values, self._values.shapes
        options = shapes.of(shapes.root)
        if keyword := next(filter(None, map(values.beyond, options)), None):
            raise values.refusal(keyword, "")
        if values.strict and len(options) > 1:
            raise values.refusal("anyOf", "")
        if not (found := list(filter(None, map(shapes.members, options)))):
            raise UnenforceableError("no arguments match it")
        listed: dict[str, Options] = {}
        for key in dict.fromkeys(key for members in found for key in members.listed):
            if re.fullmatch(_KEY, key):
                listed[key] = [shape for members in found for shape in members.listed.get(key, ())]
            elif values.strict:
                raise UnenforceableError(f"the parameter {brief(key)} cannot be written in a tag")
        required = [key for key in listed if all(key in members.required for members in found)]
        return Members(listed, required, [shape for members in found for shape in members.others])

    def _key(self, key: str | None, members: Members) -> str:
        if key is not None:
            return grammars.marker(key)
        listed = " | ".join(map(grammars.marker, members.listed))
        return self._rules.terminal(f"/{_KEY}/ & ~({listed})" if listed else f"/{_KEY}/")

    def _value(self, options: Options, key: str) -> tuple[Value, dict[str, str]]:
        """How the value is read, and for each tag that can end it, an expression for the value and that tag."""
        words, texts, kinds, exact = dict[str, str](), list[str](), set[str](), True
        for shape in options:
            own = [one for kind in shape.kinds for one in _CONSTANTS.get(kind, ())]
            for one in own if shape.constants is None else shape.constants:
                spellings = [one] if isinstance(one, str) else _WORDS[one] if kind_of(one) in _CONSTANTS else []
                words |= dict.fromkeys(spellings, json.dumps(one, ensure_ascii=False))
            kinds.update(shape.kinds if shape.constants is None else map(kind_of, shape.constants))
            if shape.constants is None and "string" in shape.kinds:
                text, unenforced = strings.bare(shape, self._in_letters)
                texts, exact = [*texts, text], exact and not unenforced
            exact = exact and not self._values.beyond(shape)
        kinds -= {"string", *_CONSTANTS}

        unreadable = any(end in word for word in words for end in self._tags.ends) or any(
            word.endswith("\n") or (kinds and re.match(r'[-\d"\[{]', word)) for word in words
        )
        if unreadable or (self._values.strict and (not exact or (texts and kinds))):
            # All of it is JSON, and strings have quotes.
            value, texts, as_json = Value(), [], self._values.rule(options, key)
        elif texts and kinds:  # only the whole text can tell a string from the others
            value, texts, as_json = Value(words, is_text=True, kinds=frozenset(kinds)), [strings.ANY_TEXT], ""
        else:
            as_json = self._values.rule(options, key, with_strings=False) if kinds else ""
            value = Value(words, is_text=bool(texts), has_json=bool(as_json))
            texts += [grammars.marker(word) for word in words if not as_json or word != words[word]]
        text = self._rules.terminal(" | ".join(texts)) if texts else ""
        return value, {end: self._ended(value, text, as_json, end) for end in self._tags.ends}

    def _ended(self, value: Value, text: str, as_json: str, end: str) -> str:
        """The name of a rule for a value and the tag that ends it."""
        rules = self._rules
        if end in rules.ids:
            return rules.named(" | ".join(f"{way} {rules.spelt(end)}" for way in (text, as_json) if way))
        spelt = grammars.marker(end)
        tag = rules.terminal(rf"/\n?/ {spelt}" if self._tags.lax else spelt)
        ways = [f"{as_json} {tag}"] if as_json else []
        # A lazy rule stops at the first such tag, as the parser does.
        if value.is_text and end != self._tags.closing:  # within a line, any other tag is a part of the string
            ways.append(rules.named(rf'({text} "\n" | {text} & {strings.NO_TEXT}) {spelt}', "[lazy]"))
        elif text:
            ways.append(rules.named(f"{text} {tag}", "[lazy]"))
        return rules.named(" | ".join(ways))
