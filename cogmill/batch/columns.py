"""Which columns of a batch file are parameters, and what the others are called in the output."""

import difflib
import re
from collections.abc import Collection, Sequence

from cogmill import limits
from cogmill.errors import InputError, brief


def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


class Columns:
    """The names met so far in one file. Each is looked at once, however many rows have it."""

    def __init__(self, parameters: Collection[str]) -> None:
        self._parameters = parameters
        self.parameter: dict[str, str | None] = {}  # by column; None for one that is copied to the output
        self.resembles: dict[str, str] = {}  # the copied columns that are close to a parameter

    def fault(self, names: Sequence[str]) -> str | None:
        """What is wrong with the names of a header or of one row. Raises once the whole file has too many."""
        if len(names) > limits.COLUMNS:
            return f"it has {len(names):,} columns; the limit is {limits.COLUMNS:,}"
        for name in names:
            if name not in self.parameter:
                self._learn(name)
        seen = set()
        for name in names:
            if (meaning := self.parameter[name] or name) in seen:
                return f"{brief(meaning)} is given twice"
            if name in self.resembles and _is_slip(plain(name), self.resembles[name]):
                return f"{brief(name)} is not a parameter; did you mean {self.resembles[name]!r}?"
            seen.add(meaning)
        return None

    def _learn(self, name: str) -> None:
        if len(self.parameter) == limits.COLUMNS:
            raise InputError(f"the rows have more than the limit of {limits.COLUMNS:,} columns between them")
        self.parameter[name] = spelt if (spelt := plain(name)) in self._parameters else None
        if spelt not in self._parameters and (
            close := difflib.get_close_matches(spelt[:99], self._parameters, 1, 0.85)
        ):
            self.resembles[name] = close[0]


def _is_slip(name: str, parameter: str) -> bool:
    """One slip inside a long name makes no word. Near a short name (`speed`) or at an end (`temperatura`), it may."""
    inside = (name[0], name[-1]) == (parameter[0], parameter[-1]) and abs(len(name) - len(parameter)) <= 1
    return len(parameter) >= 10 and inside and difflib.SequenceMatcher(None, name, parameter).ratio() >= 0.9


def output_names(carried: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """A column keeps its name. If the output needs that name, it takes `input_` in front until it is like no other."""
    taken, names = {*carried, *ours}, {}
    for column in carried:
        name = column
        while column in ours and name in taken:
            name = f"input_{name}"
        taken.add(name)
        names[column] = name
    return names
