"""The worker in which a new grammar is compiled first.

llguidance's own limits miss some costs. A long chain of `$ref`s overflows its stack, and 15,000 optional properties
keep it busy for a long time, where no signal can stop it. This file imports nothing of cogmill.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 2**20  # half of the least that a thread of the caller's has


def _try(grammar: str, tokenizer: LLTokenizer) -> None:
    """The matcher goes further, but stops at the first special token that this tokenizer lacks."""
    if not LLMatcher.validate_grammar(grammar):
        LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def compile_grammar(grammar: str) -> None:
    """All that matters is whether the process survives this."""
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_try, grammar, _bytes_as_tokens()).result()
