"""Which grammars may force text, so that it is spelt as the tokenizer spells it and serves as a draft.

llguidance follows forced text to its end, with no limit, and tokenizes what is left of it at every step. That is done
on the engine's thread. So a grammar that could force a long text forces none: its masks alone hold the answer.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from cogmill.grammar.schemas.walk import scalars_in, subschemas

_LONGEST = 1024  # characters, which take about as long to tokenize as a slow mask takes
_COUNT = re.compile(r"(?<!\\[xuU])\{\s*(\d+)")
_COUNT_OF_GROUP = re.compile(r"[)}?*+\s]\{\s*(\d+)")


def least_counts(pattern: str) -> list[int]:
    """The least number of times that each of the pattern's counted repetitions repeats."""
    return [int(count) for count in _COUNT.findall(pattern)]


def is_short(text: str) -> bool:
    return len(text) <= _LONGEST


def pattern_forces_little(pattern: str) -> bool:
    """The estimate errs on the long side, since it takes each counted group to hold the whole pattern."""
    groups = math.prod(max(int(count), 1) for count in _COUNT_OF_GROUP.findall(pattern))
    return (len(pattern) + sum(least_counts(pattern))) * groups <= _LONGEST


def schema_forces_little(schema: Any) -> bool:
    """Whitespace may stand between JSON's tokens, so no more than one string is forced at a time."""
    for node in subschemas(schema):
        if not all(map(is_short, _literals(node))) or not all(map(pattern_forces_little, patterns_of(node))):
            return False
        if isinstance(node.get("minLength"), int) and node["minLength"] > _LONGEST:
            return False
    return True


def patterns_of(node: dict[str, Any]) -> list[str]:
    keyed = node.get("patternProperties")
    patterns = [node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]
    return [pattern for pattern in patterns if isinstance(pattern, str)]


def _literals(node: dict[str, Any]) -> Iterator[str]:
    keys = list(node["properties"]) if isinstance(node.get("properties"), dict) else []
    for scalar in scalars_in([keys, node.get("required"), node.get("const"), node.get("enum")]):
        if isinstance(scalar, str):
            yield scalar
