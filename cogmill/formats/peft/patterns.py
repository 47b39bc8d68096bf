"""PEFT's `rank_pattern` and `alpha_pattern`, matched in a process of their own.

They are regular expressions from a file that is not trusted, and one such as `(.*)*x` never ends. Only a signal stops
Python's matcher, and only a main thread gets signals.
"""

from collections.abc import Sequence

from cogmill.formats.peft import pattern_worker
from cogmill.workers.pool import WorkerError, call_once

CPU_SECONDS = 5.0  # one pattern for each matrix of a 70B model takes about 0.1
WALL_SECONDS = 30.0  # on a busy machine, a slow match may never be given its CPU time


class PatternError(Exception):
    """Its arguments are the pattern and what is wrong with it."""


def first_matches(patterns: Sequence[str], modules: Sequence[str]) -> dict[str, str]:
    """By module, the first pattern that matches its whole name or the part after a dot. That is PEFT's rule."""
    if not patterns:
        return {}
    arguments = (list(patterns), list(modules), CPU_SECONDS, WALL_SECONDS)
    try:
        reply = call_once(pattern_worker.match, *arguments, mebibytes=pattern_worker.MEBIBYTES)
    except WorkerError as error:
        raise PatternError(patterns[0], f"could not be matched: the process {error}") from None
    if isinstance(reply, list):
        raise PatternError(*reply)
    return reply
