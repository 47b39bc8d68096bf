"""A Lark grammar that is written rule by rule."""

from collections.abc import Iterable, Mapping
from itertools import count, islice

from cogmill import limits
from cogmill.grammar import grammars
from cogmill.text.answer.families import PATTERNS, Family

BITS = 64  # in the parameter of a rule


class Rules:
    def __init__(self, family: Family, ids: Mapping[str, int]) -> None:
        """`ids` are those of the family's markers that are tokens."""
        self.family, self.ids, self.lines = family, ids, list[str]()
        self._numbers, self._size, self._named = count(), 0, dict[str, str]()

    def new(self) -> str:
        return f"r{next(self._numbers)}"

    def checkpoint(self) -> tuple[int, int]:
        return len(self.lines), len(self._named)

    def restore(self, checkpoint: tuple[int, int]) -> None:
        """Forgets the rules that have been defined since."""
        lines, names = checkpoint
        self._size -= sum(map(len, self.lines[lines:]))
        del self.lines[lines:]
        self._named = dict(islice(self._named.items(), names))

    def define(self, name: str, ways: Iterable[str]) -> None:
        self.lines.append(line := f"{name}: {' | '.join(ways)}")
        self._size += len(line)
        limits.check(self._size, limits.GRAMMAR_BYTES, "characters or more as a grammar", "tools")

    def named(self, body: str, attributes: str = "") -> str:
        """The name of a rule with that body. Tools have most of their scalars in common, so each is compiled once."""
        if (key := attributes + body) not in self._named:
            self._named[key] = self.new()
            self.define(self._named[key] + attributes, [body])
        return self._named[key]

    def terminal(self, body: str) -> str:
        if (key := f"terminal {body}") not in self._named:
            self._named[key] = self.new().upper()
            self.define(self._named[key], [body])
        return self._named[key]

    def leaf(self, schema: str) -> str:
        """The name of a rule that llguidance makes from a schema's JSON."""
        if (key := f"leaf {schema}") not in self._named:
            self._named[key] = self.named(grammars.json_rule(schema, "tools"))
        return self._named[key]

    def spelt(self, spelling: str, arguments: str = "") -> str:
        """An expression for one of the family's spellings."""
        words = {"«": "(", "»": ")?", "ARGUMENTS": arguments} | {word: f"/{one}/" for word, one in PATTERNS.items()}
        parts = self.family.parts(spelling)
        return " ".join(words.get(part) or grammars.marker(self.ids.get(part, part)) for part in parts)


class Seen:
    """The keys that an object has so far, as the bits of a parametric rule. So they come in any order, and each once.

    Past 64 keys, the optional ones have no bit, and may come again.
    """

    def __init__(self, keys: Iterable[str], required: Iterable[str], *, has_others: bool) -> None:
        keys, required = list(keys), list(required)
        self._bits = {key: n for n, key in enumerate(dict.fromkeys([*required, *keys])) if n < BITS}
        self.required = required[:BITS]
        self.size = None if has_others or len(keys) > BITS else len(keys)  # if that many keys are all there are
        self.complete = f"is_ones([0:{len(self.required)}])" if required else "true"

    def lacks(self, key: str | None) -> str:
        return f"bit_clear({self._bits[key]})" if key in self._bits else "true"

    def after(self, key: str | None) -> str:
        return f"set_bit({self._bits[key]})" if key in self._bits else "_"

    def has_room(self, keys: int = 1) -> str:
        """The condition that so many more keys can come."""
        return "true" if self.size is None else f"bit_count_lt(_, {max(self.size - keys + 1, 0)})"
