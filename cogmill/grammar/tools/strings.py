"""Strings that stand as they are, with no quotes and no escapes, as expressions for one Lark terminal."""

import re
from collections.abc import Sequence

from llguidance import regex_to_lark

from cogmill.grammar import grammars
from cogmill.grammar.schemas.keywords import lark_fault
from cogmill.grammar.schemas.shapes import Shape

ANY_TEXT, NO_TEXT = "/(?s:.*)/", "/.{0}/"
_LONGEST_LEAST = 16  # the largest `minLength` before an end in letters; the lexer's work grows with its square
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_URI = r"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})*",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//\[[0-9a-fA-F:.]+\])?{_URI}(#{_URI})?",
}
# An anchored pattern that plainly matches no `<` and no line break, so that no end can begin within its text.
_ESCAPED = r"\\[dw.\-+*?/\\(){}\[\]|$^_:@#]"
_RANGE = r"[a-z]-[a-z]|[A-Z]-[A-Z]|[0-9]-[0-9]"
_TAME = re.compile(rf"\^(?:{_ESCAPED}|\[-?(?:{_RANGE}|{_ESCAPED}|[\w .+*?/:@#=,])*+-?\]|[\w \-+*?/(){{}}|:@#=,])*+\$")


def bare(shape: Shape, ends: Sequence[str] = ()) -> tuple[str, list[str]]:
    """The expression, and the keywords that it leaves unenforced. The string stops at the first of `ends`, if any."""
    (least, most), rules, unenforced = shape.count("Length"), [], []
    for name in shape.given("format"):
        if name in _FORMATS:
            rules.append(_regex(_FORMATS[name]))
        else:
            unenforced.append("format")
    for pattern in shape.given("pattern"):
        rule = _regex(_searched(pattern))
        if (ends and not _TAME.fullmatch(pattern)) or lark_fault(f"start: {rule}"):
            unenforced.append("pattern")
        else:
            rules.append(rule)
    if rules:
        return f"({' & '.join([*rules, _length(least, most)] if least or most is not None else rules)})", unenforced
    if not ends or not least:
        return _length(least, most), unenforced
    if least > _LONGEST_LEAST:
        unenforced.append("minLength")
    return _before(ends, min(least, _LONGEST_LEAST), most), unenforced


def _before(ends: Sequence[str], least: int, most: int | None) -> str:
    """No end may begin within the least length. llguidance runs out of states if all of a long text is searched."""
    free = f"~({ANY_TEXT} ({' | '.join(map(grammars.marker, ends))}) {ANY_TEXT})"
    start = least + max(map(len, ends))
    padded = rf"({_length(least - 1, least - 1)} /\n/)"  # the parser would take that line break for a part of the end
    short = f"({_length(least, start if most is None else min(start, most))} & {free} & ~{padded})"
    if most is not None and most <= start:
        return short
    return f"({short} | ({_length(start, start)} & {free}) {_length(1, None if most is None else most - start)})"


def _length(least: int, most: int | None) -> str:
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, use_ascii='dw')}/"


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string."""
    if pattern.startswith("^") and pattern.endswith("$"):
        return pattern
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") else "(?s:.*)"
    return f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"
