"""Going through the parts of a JSON schema."""

from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

Node: TypeAlias = dict[str, Any]

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # the keys under these are not keywords
_INSTANCES = ("const", "enum", "default", "examples")  # and what is under these is no schema
_STEPS = {  # the keywords that hold schemas, each with what it adds to a path
    **dict.fromkeys(("allOf", "anyOf", "oneOf"), ""),
    **dict.fromkeys(("items", "prefixItems", "additionalItems"), "[]"),
    "additionalProperties": ".*",
}
_PATH_LENGTH = 200


def subschemas(value: Any) -> Iterator[dict[str, Any]]:
    """The schema and all within it. Those under unknown keywords are among them, since a `$ref` may point there."""
    if isinstance(value, list):
        for item in value:
            yield from subschemas(item)
    elif isinstance(value, dict):
        yield value
        for keyword, inner in value.items():
            if keyword in _BY_NAME and isinstance(inner, dict):
                yield from subschemas(list(inner.values()))
            elif keyword not in _INSTANCES:
                yield from subschemas(inner)


def scalars_in(value: Any) -> Iterator[Any]:
    """The strings, numbers, booleans and nulls of a JSON value, its keys included."""
    values = [value]
    while values:
        if isinstance(value := values.pop(), list):
            values += value
        elif isinstance(value, dict):
            values += [*value, *value.values()]
        else:
            yield value


def target_of(reference: Any, root: Node) -> Any:
    """What a `$ref` points to. None, unless it is a JSON pointer to a part of `root`."""
    start, *steps = unquote(str(reference)).split("/")
    target: Any = root
    try:
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target if start == "#" and isinstance(target, dict | bool) else None


def reachable(root: Node) -> Iterator[tuple[Node, str]]:
    """Each schema that describes a part of an instance, with the path of that part, such as `rows[].id`.

    The caller may change a schema before the walk goes into it.
    """
    waiting: list[tuple[Any, str]] = [(root, "")]
    seen: dict[int, Node] = {}
    while waiting:
        node, path = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen[id(node)] = node
        yield node, path
        inner = [(target_of(node["$ref"], root), path)] if "$ref" in node else []
        for keyword, step in _STEPS.items():
            value = node.get(keyword)
            inner += [(one, path + step) for one in (value if isinstance(value, list) else [value])]
        for keyword in ("properties", "patternProperties"):
            if isinstance(members := node.get(keyword), dict):
                inner += [(one, f"{path}.{key}"[-_PATH_LENGTH:].removeprefix(".")) for key, one in members.items()]
        waiting += reversed(inner)
