"""Calls in plain JSON that a model wrote in its own way: over several lines, in a list, or in a fence or a tag."""

import json
import re
from collections.abc import Collection
from typing import Any

_WRAPPERS = {"```json": "```", "```": "```", "<tool_call>": "</tool_call>", "functools": "", "": ""}
_HEADS = ('{"name":"', '{"type":"function","name":"', '{"type":"function","function":{"name":"')
_OPENINGS = tuple(wrapper + bracket + head for wrapper in _WRAPPERS for bracket in ("", "[") for head in _HEADS)
_LOOKED_AT = 512  # characters, which hold any opening and a name
_GAP = re.compile(r"\s*")


def may_be_calls(text: str, names: Collection[str]) -> bool:
    """Whether an answer that begins like this could be calls of these tools, and nothing else."""
    start = "".join(text[:_LOOKED_AT].split())
    for opening in _OPENINGS:
        if start.startswith(opening):
            name, quote, _ = start.removeprefix(opening).partition('"')
            return name in names if quote else any(one.startswith(name) for one in names)
    return any(opening.startswith(start) for opening in _OPENINGS)


def calls_in(text: str) -> list[tuple[str, str]]:
    """The name and the arguments of each call. There are none, unless the whole text is calls."""
    text, values, at = text.strip(), list[Any](), 0
    wrapper = next(wrapper for wrapper in _WRAPPERS if text.startswith(wrapper))
    text = text.removeprefix(wrapper).removesuffix(_WRAPPERS[wrapper]).strip()
    try:
        while at < len(text):
            value, at = json.JSONDecoder().raw_decode(text, at)
            values += value if isinstance(value, list) else [value]
            at = gap.end() if (gap := _GAP.match(text, at)) else at
        return [_call(value) for value in values]
    except (ValueError, RecursionError):
        return []


def _call(value: Any) -> tuple[str, str]:
    match value:
        case {"type": "function", "function": dict(inner)} if len(value) == 2:
            return _call(inner)
        case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)}:
            if len(value.keys() - {"type"}) == 2:
                return name, json.dumps(given, ensure_ascii=False).encode().decode()  # which refuses a lone surrogate
    raise ValueError("it is no call")
