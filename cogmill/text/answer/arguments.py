"""A call's arguments, from the model's text to JSON. A grammar has held that text to its form."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from cogmill.text.answer.families import SPACE, Tags
from cogmill.text.answer.scanner import Reading, Scanner

Keep: TypeAlias = Callable[[str], object]

_STRUCTURE = re.compile(r'["\\{}\[\]]')
_KINDS = {int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}


@dataclass(frozen=True)
class Value:
    """How an argument is written between tags: as one of some words, as a string without quotes, or as JSON."""

    words: Mapping[str, str] = field(default_factory=dict)  # text → JSON
    is_text: bool = False
    has_json: bool = False
    kinds: frozenset[str] = frozenset()  # a text that is the JSON of one of these is that value, and no string


class Signature(NamedTuple):
    """What it takes to read a tool's arguments from their tags."""

    values: Mapping[str | None, Value]  # None stands for any key that is not listed
    required: tuple[str, ...]
    size: int | None  # the most arguments that a call can have


def read_json(scanner: Scanner, keep: Keep) -> Reading[None]:
    """One object, array or string."""
    depth, quoted = 0, False
    while (yield from scanner.more()):
        match = _STRUCTURE.search(scanner.text)
        keep(scanner.take(match.end() if match else len(scanner.text)))
        mark = match[0] if match else ""
        if mark == "\\" and (yield from scanner.more()):
            keep(scanner.take(1))
        elif mark == '"':
            quoted = not quoted
        elif mark and not quoted:
            depth += 1 if mark in "{[" else -1
        if mark and not quoted and depth == 0:
            return


def read_quoted(scanner: Scanner, keep: Keep, quote: str) -> Reading[None]:
    """One object in Gemma's notation, where keys are bare and a string stands as it is between two `quote`s."""
    brackets, at_key = list[str](), False
    while (yield from scanner.more()):
        if (yield from scanner.starts([quote])):
            scanner.take(len(quote))
            keep('"')
            if not (yield from scanner.until([quote], lambda text: keep(_escaped(text)))):
                return
            scanner.take(len(quote))
            keep('"')
            at_key = False
        elif scanner.text[0] in SPACE:
            scanner.take(1)
        elif at_key and scanner.text[0] != "}":
            key: list[str] = []
            if not (yield from scanner.until([":"], key.append, SPACE)):
                return
            keep(f'"{_escaped("".join(key))}"')
            at_key = False
        elif (yield from scanner.starts(["None"])):
            scanner.take(len("None"))
            keep("null")
        elif scanner.text == "None"[: len(scanner.text)]:  # the answer was cut within that word
            return
        else:
            mark = scanner.take(1)
            keep(f"{mark} " if mark in (",", ":") else mark)
            if mark in ("{", "["):
                brackets.append(mark)
            elif mark in ("}", "]"):
                del brackets[-1:]
            if not brackets:
                return
            at_key = mark in ("{", ",") and brackets[-1] == "{"


def read_tagged(scanner: Scanner, keep: Keep, tags: Tags, signature: Signature) -> Reading[None]:
    """The elements of one call. The tags are spelt as the scanner has them."""
    name_end, _, value_start = tags.middle.partition("«\n»")
    keys: list[str] = []
    keep("{")
    tag = yield from _next_tag(scanner, tags)
    while tag == tags.opening:
        name: list[str] = []
        if not (yield from scanner.until([name_end], name.append)):
            return
        scanner.take(len(name_end))
        if value_start and (yield from scanner.starts([value_start], "\n")):
            scanner.take(len(value_start))
        key = "".join(name)
        keep(f'{", " if keys else ""}"{_escaped(key)}": ')
        keys.append(key)
        ends = [end for end in tags.ends if end != tags.opening or len(keys) != signature.size]
        value = signature.values.get(key) or signature.values.get(None) or Value(is_text=True)
        tag = yield from _read_value(scanner, keep, value, ends, tags)
        if tag == tags.closing or (tag == tags.end and not set(signature.required) <= set(keys)):
            tag = yield from _next_tag(scanner, tags)
    if tag == tags.end:  # and not the end of a text that was cut short
        keep("}")


def _next_tag(scanner: Scanner, tags: Tags) -> Reading[str | None]:
    tag = yield from scanner.starts([tags.opening, tags.end], "\n")
    scanner.take(len(tag or ""))
    return tag


def _read_value(scanner: Scanner, keep: Keep, value: Value, ends: list[str], tags: Tags) -> Reading[str | None]:
    """Gives the tag that ended the value."""
    held, is_string = "", False

    def add(text: str) -> None:
        """Text is held back until it can be nothing but a string."""
        nonlocal held, is_string
        held += text
        may_be_json = value.kinds and (not held or held[0] in "-0123456789[{" + SPACE)
        if is_string or (value.is_text and not may_be_json and not any(one.startswith(held) for one in value.words)):
            keep(_escaped(held) if is_string else f'"{_escaped(held)}')
            held, is_string = "", True

    only_json = not value.words and not value.is_text
    if nested := (only_json or value.has_json) and (yield from scanner.more()) and scanner.text[0] in '"[{':
        yield from read_json(scanner, keep)  # its strings may spell a tag
    in_line = [tags.closing] if value.is_text and not (yield from scanner.starts(ends)) else ends
    end = yield from scanner.until([*in_line, *(f"\n{end}" for end in ends if tags.lax)], add)
    if end is None:
        return None
    scanner.take(len(end))
    if is_string:
        keep('"')
    elif held in value.words and not nested:
        keep(value.words[held])
    else:
        keep(f'"{_escaped(held)}"' if value.is_text and not _is_json(held, value.kinds) else held)
    return end.removeprefix("\n")


def _is_json(text: str, kinds: frozenset[str]) -> bool:
    try:
        json.dumps(parsed := json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        return False
    return not kinds.isdisjoint(_KINDS.get(type(parsed), ()))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
