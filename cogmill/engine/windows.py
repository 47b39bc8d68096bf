"""The books of the layers that have a sliding window.

They have a pool of pages of their own. A sequence takes those as it goes and gives back the ones that it can no longer
see, so it holds little more than a window's worth, however long it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cogmill.engine.pages import PagePool, pages_for
from cogmill.kernels.kv_cache import PAGE


def pages_while_decoding(window: int) -> int:
    """The most that a sequence holds: its window may straddle pages, and its drafts reach into another."""
    return pages_for(window) + 2


@dataclass
class WindowPages:
    """One sequence's. Attention masks the pages that were given back, but may still read them, so their places in
    the list name the oldest page that is kept, which holds finite numbers."""

    pages: list[int] = field(default_factory=list)
    given_back: int = 0


class Windows:
    def __init__(self, window: int, size: int, chunk: int) -> None:
        self.pool, self._window = PagePool(size), window
        self._most = pages_while_decoding(window) + pages_for(chunk)  # that a prompt holds at once

    def can_resume(self, keys: Sequence[bytes], count: int) -> bool:
        """Whether all is cached that a token can see of the first `count` pages, if it comes right after them."""
        visible = keys[self._oldest_page(count * PAGE) : count]
        return self.pool.cached(visible) == len(visible)

    def has_room(self, keys: Sequence[bytes], length: int, spare: int) -> bool:
        """For a sequence of `length` tokens that resumes after `keys`."""
        oldest = self._oldest_page(len(keys) * PAGE)
        return self.pool.has_room(keys[oldest:], min(pages_for(length) - oldest, self._most), spare)

    def resume(self, keys: Sequence[bytes]) -> WindowPages:
        oldest = self._oldest_page(len(keys) * PAGE)
        visible = self.pool.claim(keys[oldest:], len(keys) - oldest)
        return WindowPages(visible[:1] * oldest + visible, oldest)

    def slide(self, own: WindowPages, position: int) -> None:
        """Give back what no token from `position` on can see."""
        if (oldest := self._oldest_page(position)) > own.given_back:
            self.pool.release(own.pages[own.given_back : oldest])
            own.pages[:oldest], own.given_back = [own.pages[oldest]] * oldest, oldest

    def release(self, own: WindowPages) -> None:
        self.pool.release(own.pages[own.given_back :])

    def _oldest_page(self, position: int) -> int:
        return max(0, position - self._window) // PAGE
