"""Prompts made from a row's columns, for `--template`."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from cogmill.batch.columns import listed, plain
from cogmill.errors import InputError, brief
from cogmill.text.chat.filled import Filled, filling, joined

_BRACES = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]+)\}|[{}]")
_ESCAPES = "write {{ and }} for braces that are text"


class Template:
    """`{name}` stands for a column, whatever the letter case or spacing of its heading. `{{` and `}}` are braces."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._matches = matches = list(_BRACES.finditer(text))
        if lone := next((match for match in matches if len(match[0]) == 1), None):
            raise InputError(f"--template has a lone {lone[0]} at character {lone.start() + 1}; {_ESCAPES}", "template")
        self.columns = list(dict.fromkeys(match["column"] for match in matches if match["column"]))
        if not self.columns:
            raise InputError(f"--template {brief(text)} names no column; write one as {{name}}", "template")

    def missing(self, headings: Collection[str]) -> list[str]:
        found = set(map(plain, headings))
        return [column for column in self.columns if plain(column) not in found]

    def check(self, headings: Collection[str]) -> None:
        if missing := self.missing(headings):
            hint = "" if all(plain(column).isidentifier() for column in missing) else f"; {_ESCAPES}"
            raise InputError(
                f"--template names {listed(missing)}, but the columns are {listed(headings) or 'none'}{hint}",
                "template",
            )

    def fill(self, cells: Mapping[str, Any]) -> Filled:
        """In one pass, so braces in a cell stay text. A value that is not text goes in as JSON."""
        loosely = {plain(name): value for name, value in cells.items()}
        texts = {}
        for column in self.columns:
            if (value := cells.get(column, loosely.get(plain(column)))) is None:
                raise InputError(f"it has no {brief(column)}, which --template names")
            texts[column] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if not any(text.strip() for text in texts.values()):
            raise InputError(f"it has nothing under {listed(self.columns)} for --template")
        parts, done = [], 0
        for match in self._matches:
            parts.append(self._text[done : match.start()])
            parts.append(filling(texts[match["column"]]) if match["column"] else match[0][0])
            done = match.end()
        return joined([*parts, self._text[done:]])
