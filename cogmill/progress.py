"""What people see on stderr: the log, and progress, as a live bar on a terminal or a line now and then elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import DownloadColumn, MofNCompleteColumn, Progress

from cogmill.errors import printable

log = logging.getLogger(__name__)
_LOG_EVERY = 5.0  # seconds


@contextmanager
def progress(
    title: str, total: int | None, *, show: bool = True, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the amount done since it was last called."""
    if show and sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), DownloadColumn() if in_bytes else MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(printable(title)), total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done, logged = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, logged
        done += amount
        if show and time.monotonic() - logged > _LOG_EVERY:
            logged = time.monotonic()
            log.info("%s: %s%s", title, f"{done:,}", f" of {total:,}" if total else "")

    yield advance


class _Stderr(logging.Handler):
    """Looks the stream up each time, because Cog and the progress bar both replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        lines = [prefix + record.getMessage()]  # one line, so that a name in it cannot forge another
        if record.exc_info:
            lines += logging.Formatter().formatException(record.exc_info).split("\n")
        print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    """For the commands and the container. As a library, cogmill leaves logging to its caller."""
    logger = logging.getLogger("cogmill")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.INFO)
