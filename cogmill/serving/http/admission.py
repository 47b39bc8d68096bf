"""The bound on the answers that a server holds, whether they run or wait."""

from collections.abc import Iterator
from contextlib import contextmanager

from cogmill.errors import BusyError


class Admission:
    """A count of the answers in the server. Only the event loop uses it."""

    def __init__(self, limit: int) -> None:
        self.limit, self._held = limit, 0

    @contextmanager
    def hold(self, count: int) -> Iterator[None]:
        if self._held + count > self.limit:
            raise BusyError(f"the server holds {self._held:,} requests, and its limit is {self.limit:,}; try again")
        self._held += count
        try:
            yield
        finally:
            self._held -= count
