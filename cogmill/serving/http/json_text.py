"""Large JSON, written without holding up other threads."""

import json
from collections.abc import Iterator

_ENTRIES = 128  # of a list that are encoded in one call: a few milliseconds' worth, with 20 alternatives each


def json_pieces(value: object) -> Iterator[str]:
    """The text of `json.dumps(value)`, from many short calls. Each holds the GIL to its end, in any thread."""
    if isinstance(value, dict) and value:
        for n, (key, item) in enumerate(value.items()):
            yield f"{', ' if n else '{'}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list) and len(value) == 1:  # a chunk's `choices`
        yield "["
        yield from json_pieces(value[0])
        yield "]"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _ENTRIES):
            yield (", " if start else "[") + json.dumps(value[start : start + _ENTRIES])[1:-1]
        yield "]"
    else:
        yield json.dumps(value)
