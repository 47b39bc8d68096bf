"""PEFT's `rank_pattern` and `alpha_pattern`, matched in a process of their own.

They are regular expressions from a file that is not trusted, and one such as `(.*)*x` never ends. Only a signal stops
Python's matcher, and only a main thread gets signals. The child runs this file, so it imports nothing of ours.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence

CPU_SECONDS = 5.0  # one pattern for each matrix of a 70B model takes about 0.1
WALL_SECONDS = 30.0  # on a busy machine, a slow match may never be given its CPU time
MEMORY_BYTES = 256 * 2**20
_PROMPT_CPU_SECONDS = 0.25  # after which the child takes only the CPU time that nothing else wants


class PatternError(Exception):
    """Its arguments are the pattern and what is wrong with it."""


def first_matches(patterns: Sequence[str], modules: Sequence[str]) -> dict[str, str]:
    """By module, the first pattern that matches its whole name or the part after a dot. That is PEFT's rule."""
    if not patterns:
        return {}
    request = json.dumps([patterns, modules, CPU_SECONDS, WALL_SECONDS]).encode()
    child = subprocess.run([sys.executable, "-I", "-S", __file__], input=request, capture_output=True, check=False)
    if child.returncode:
        raise PatternError(patterns[0], f"could not be matched: the process ended with status {child.returncode}")
    reply: dict[str, str] | list[str] = json.loads(child.stdout)
    if isinstance(reply, list):
        raise PatternError(*reply)
    return reply


def _match(patterns: list[str], modules: list[str], cpu: float, wall: float) -> dict[str, str] | list[str]:
    found: dict[str, str] = {}
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, lambda *_: os.nice(19))
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    timers = {signal.ITIMER_PROF: _PROMPT_CPU_SECONDS, signal.ITIMER_VIRTUAL: cpu, signal.ITIMER_REAL: wall}
    for timer, seconds in timers.items():
        signal.setitimer(timer, seconds)
    try:
        for pattern in patterns:
            matches = re.compile(rf"(.*\.)?({pattern})").fullmatch
            found |= {module: pattern for module in modules if module not in found and matches(module)}
    except KeyboardInterrupt:
        return [pattern, f"takes more than the limit of {cpu:g} seconds of CPU time, or {wall:g} in all, to match"]
    except MemoryError:
        return [pattern, f"takes more than the limit of {MEMORY_BYTES // 2**20} MiB to match"]
    except (re.error, OverflowError, RecursionError) as error:
        return [pattern, f"is not valid: {error}"]
    finally:
        for timer in timers:
            signal.setitimer(timer, 0)
    return found


if __name__ == "__main__":
    print(json.dumps(_match(*json.load(sys.stdin))))
