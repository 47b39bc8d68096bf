"""Going through the parts of a JSON schema."""

from collections.abc import Iterator
from typing import Any

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # the keys under these are not keywords
_INSTANCES = ("const", "enum", "default", "examples")  # and what is under these is no schema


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
