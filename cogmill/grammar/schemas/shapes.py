"""What a settled schema admits, with its references followed and its combinations multiplied out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from cogmill.grammar.schemas.keywords import KINDS, UnenforceableError
from cogmill.grammar.schemas.walk import Node, target_of

_MOST_STEPS = 200_000  # for one schema. Each `anyOf` under an `allOf` multiplies the shapes
_KIND_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


@dataclass(frozen=True, eq=False)
class Shape:
    """The values that meet the own keywords of all these schemas. With none, that is any value."""

    parts: tuple[Node, ...] = ()

    @cached_property
    def kinds(self) -> tuple[str, ...]:
        kinds: tuple[str, ...] = KINDS
        for named in self.given("type"):
            named = named if isinstance(named, list) else [named]
            kinds = tuple(kind for kind in kinds if kind in named or (kind == "integer" and "number" in named))
        return kinds

    @cached_property
    def constants(self) -> list[Any] | None:
        """The only values that it admits, if it lists them."""
        if not (lists := [*self.given("enum"), *([value] for value in self.given("const"))]):
            return None
        others = [set(map(repr, values)) for values in lists[1:]]
        return [one for one in lists[0] if kind_of(one) in self.kinds and all(repr(one) in rest for rest in others)]

    def given(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def count(self, of: str) -> tuple[int, int | None]:
        """The bounds on its `Length`, `Items` or `Properties`."""
        return int(max(self.given(f"min{of}"), default=0)), min(map(int, self.given(f"max{of}")), default=None)


Options: TypeAlias = list[Shape]  # a value has one of these shapes. If there are none, no value will do


class Members(NamedTuple):
    listed: dict[str, Options]
    required: list[str]
    others: Options


class Shapes:
    """The shapes within one schema."""

    def __init__(self, root: Node) -> None:
        self.root, self._steps = root, 0

    def of(self, *schemas: Any) -> Options:
        """Of the values that meet all the schemas."""
        options, waiting = [], [(dict[int, Node](), list(schemas))]
        while waiting:
            parts, rest = waiting.pop()
            self._count(1 + len(parts) + len(rest))
            while rest and (node := rest.pop(0)) is not False:
                self._count(1)
                if isinstance(node, tuple):  # the branches of an `anyOf`
                    waiting += [(dict(parts), [branch, *rest]) for branch in reversed(node)]
                    break
                if isinstance(node, dict) and id(node) not in parts:
                    parts[id(node)] = node
                    rest += [*node.get("allOf", ()), *([tuple(node["anyOf"])] if "anyOf" in node else ())]
                    rest += [self._target(node["$ref"])] if "$ref" in node else []
                if not rest:
                    options.append(Shape(tuple(parts.values())))
        return [one for one in options if one.kinds and one.constants != []] if schemas else [Shape()]

    def members(self, shape: Shape) -> Members | None:
        """None, if a key is required that no value can stand for."""
        required = list(dict.fromkeys(key for keys in shape.given("required") for key in keys))
        keys = dict.fromkeys([*(key for keys in shape.given("properties") for key in keys), *required])

        def options(key: str | None) -> Options:
            found = (part.get("properties", {}).get(key, _others(part)) for part in shape.parts)
            return self.of(*(one for one in found if one is not True))

        listed = {key: options(key) for key in keys}
        return Members(listed, required, options(None)) if all(listed[key] for key in required) else None

    def items(self, shape: Shape) -> list[Options]:
        """Of an array's first items, one by one, and then of all the rest."""
        lists = []
        for part in shape.parts:
            if isinstance(items := part.get("items", True), list):  # as drafts before 2020 write a tuple
                lists.append([*items, part.get("additionalItems", True)])
            elif items is not True or "prefixItems" in part:
                lists.append([*part.get("prefixItems", ()), items])
        places = range(max(map(len, lists), default=1))
        return [self.of(*(one[min(n, len(one) - 1)] for one in lists)) for n in places]

    def _target(self, reference: Any) -> Any:
        if (target := target_of(reference, self.root)) is None:
            raise UnenforceableError(f"a $ref points to {reference!r:.100}, which is not a part of the schema")
        return target

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise UnenforceableError("its schemas combine in too many ways")


def kind_of(value: Any) -> str:
    return "integer" if type(value) is float and value.is_integer() else _KIND_OF.get(type(value), "object")


def _others(part: Node) -> Any:
    """The schema of the keys that are not listed. Patterns for them are the caller's to enforce or to pass over."""
    return True if part.get("patternProperties") else part.get("additionalProperties", True)
