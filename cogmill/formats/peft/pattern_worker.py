"""The worker that matches PEFT's patterns. It keeps its own time, so that it can name the pattern that is slow."""

import os
import re
import signal
from collections.abc import Sequence

MEBIBYTES = 256
_PROMPT_CPU_SECONDS = 0.25  # after which the worker takes only the CPU time that nothing else wants


def match(patterns: Sequence[str], modules: Sequence[str], cpu: float, wall: float) -> dict[str, str] | list[str]:
    """The first pattern that matches each module, or else a pattern and what is wrong with it."""
    found: dict[str, str] = {}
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
        return [pattern, f"takes more than the limit of {MEBIBYTES} MiB to match"]
    except (re.error, OverflowError, RecursionError) as error:
        return [pattern, f"is not valid: {error}"]
    finally:
        for timer in timers:
            signal.setitimer(timer, 0)
    return found
