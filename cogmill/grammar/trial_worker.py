"""The process in which a new grammar is compiled first: one JSON request a line in, and a line out if it survives.

llguidance's own limits miss some costs. A long chain of `$ref`s overflows its stack, and 15,000 optional properties
keep it busy for a long time, where no signal can stop it. This is run as a script and imports nothing of cogmill.
"""

import contextlib
import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # half of the least that a thread of the caller's has


def _try(grammar: str, tokenizer: LLTokenizer) -> None:
    """The matcher goes further, but stops at the first special token that this tokenizer lacks."""
    if not LLMatcher.validate_grammar(grammar):
        LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent; this process ends when its input does
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit, and a lower one may be in force
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    tokenizer = LLTokenizer("byte")
    with ThreadPoolExecutor(1) as pool:
        for line in sys.stdin.buffer:
            grammar, seconds = json.loads(line)
            signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even inside Rust
            pool.submit(_try, grammar, tokenizer).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(flush=True)


if __name__ == "__main__":
    main()
