"""Closing a schema's objects: one that lists its keys, and says nothing of others, gets no others.

JSON Schema would allow them, and a small model then invents keys until it is cut off. Closing only narrows a schema, so
an answer still matches the one that was given.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from cogmill.grammar.schemas.walk import Node, target_of

_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_ON_OTHER_KEYS = {"additionalProperties", "patternProperties", "const", "enum"}
_ON_SHAPE = {*_ON_OTHER_KEYS, "properties", "required", "minProperties", "items", "prefixItems"}
_ITEMS = ("items", "prefixItems", "additionalItems")
_MOST_PARTS = 200_000  # of all values together. llguidance refuses a schema that it would expand to a quarter of that


class _NotUnderstoodError(Exception):
    """The schema has a reference that is no JSON pointer, or is too large."""


def close_objects(root: Node) -> None:
    """Changes the schema in place."""
    try:
        closings = _Closer(root).closings()
    except _NotUnderstoodError:
        return
    for node, keys in closings:
        node["properties"] = _listed(node) | {key: True for key in keys if key not in _listed(node)}
        node["additionalProperties"] = False


class _Closer:
    """Several schemas may describe one value, as with `allOf`. Each of those parts has to admit the others' keys.

    So they stay open, and the schema that combines them is closed over all their keys. The branches of a `oneOf` count
    as parts too: closed, they could seem not to overlap where they do.
    """

    def __init__(self, root: Node) -> None:
        self._root, self._parts_seen = root, 0
        self._open: set[int] = set()  # the nodes that must stay as they are
        self._all_open: set[int] = set()  # and those of them within which all must

    def closings(self) -> list[tuple[Node, list[str]]]:
        found, waiting, seen = [], [self._root], set[int]()
        while waiting:
            if id(node := waiting.pop()) in seen:
                continue
            seen.add(id(node))
            if _only_refers(node):
                waiting += self._combined(node)
                continue
            parts = self._parts(node)
            self._open.update(map(id, parts[1:]))
            if keys := _keys_to_close_over(parts):
                found.append((node, keys))
            waiting += self._members(parts)
        return [(node, keys) for node, keys in found if id(node) not in self._open]

    def _members(self, parts: list[Node]) -> list[Node]:
        """The schemas of the value's members. Where two parts may describe one member, that stays open throughout."""
        describers, members = defaultdict[str | None, int](int), list[tuple[str | None, Node]]()
        for part in parts:
            own = list(_members_of(part))
            members += own
            for key in {key for key, _ in own}:
                describers[key] += 1
        any_key = len(parts) > 1 and None in describers
        self._leave_open([node for key, node in members if any_key or describers[key] > 1])
        return [node for _, node in members]

    def _leave_open(self, nodes: list[Node]) -> None:
        while nodes:
            if id(node := nodes.pop()) not in self._all_open:
                self._all_open.add(id(node))
                self._open.add(id(node))
                nodes += [*self._combined(node), *(member for _, member in _members_of(node))]

    def _parts(self, node: Node) -> list[Node]:
        """The node, and then all the others that may describe the same value."""
        parts, waiting = dict[int, Node](), [node]
        while waiting:
            if id(part := waiting.pop()) not in parts:
                parts[id(part)] = part
                waiting += reversed(self._combined(part))
                self._parts_seen += 1 + len(_listed(part))
        if self._parts_seen > _MOST_PARTS:
            raise _NotUnderstoodError
        return list(parts.values())

    def _combined(self, node: Node) -> list[Node]:
        others = [self._target(node["$ref"])] if "$ref" in node else []
        return _nodes([*others, *(one for keyword in _COMBINING[1:] for one in _nodes(node.get(keyword)))])

    def _target(self, reference: Any) -> Any:
        if (target := target_of(reference, self._root)) is None:
            raise _NotUnderstoodError
        return target


def _only_refers(node: Node) -> bool:
    """Whether the node leaves its value to one other schema, or to any one of several."""
    match [keyword for keyword in node if keyword in _COMBINING or keyword in _ON_SHAPE]:
        case ["$ref"] | ["anyOf"]:
            return True
        case ["allOf"]:
            return len(_nodes(node["allOf"])) == 1
    return False


def _keys_to_close_over(parts: list[Node]) -> list[str]:
    """Empty if the object is to stay open. So it does if it lists no keys, which is how generators spell any object."""
    if not any(map(_listed, parts)) or any(_ON_OTHER_KEYS & part.keys() for part in parts):
        return []
    keys = {key: None for part in parts for key in (*_listed(part), *_required(part))}
    needs_more = any(type(least := part.get("minProperties")) is int and least > len(keys) for part in parts)
    return [] if needs_more or not isinstance(parts[0].get("properties", {}), dict) else list(keys)


def _members_of(node: Node) -> Iterator[tuple[str | None, Node]]:
    """The schemas of the value's members, each with its key. An item's is "[]", and None stands for any."""
    for key, member in _listed(node).items():
        yield from ((key, one) for one in _nodes([member]))
    for keyword in _ITEMS:
        yield from (("[]", one) for one in _nodes(node.get(keyword)))
    patterned = node["patternProperties"].values() if isinstance(node.get("patternProperties"), dict) else ()
    yield from ((None, one) for one in _nodes([node.get("additionalProperties"), *patterned]))


def _listed(node: Node) -> Node:
    return node["properties"] if isinstance(node.get("properties"), dict) else {}


def _required(node: Node) -> list[str]:
    required = node.get("required")
    return [key for key in required if isinstance(key, str)] if isinstance(required, list) else []


def _nodes(value: Any) -> list[Node]:
    """The schemas in a keyword's value, apart from `true` and `false`. llguidance names what is malformed."""
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, dict)]
