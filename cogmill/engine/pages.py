"""The books of the KV cache: which pages are free, which are shared, and which still hold a prefix worth keeping."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from cogmill.kernels.kv_cache import PAGE

# No request gets the first two pages of a pool. Padding rows write to one, and the check of the steps has the other.
RESERVED_PAGES = 2
SPARE_PAGE, PROBE_PAGE = range(RESERVED_PAGES)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def prefix_keys(tokens: Sequence[int], salt: bytes) -> list[bytes]:
    """A key for each whole page, which covers everything before it too. Prompts cannot be made to collide."""
    keys, key = [], hashlib.blake2b(salt, digest_size=16).digest()
    for start in range(0, len(tokens) - PAGE + 1, PAGE):
        key = hashlib.blake2b(key + array("i", tokens[start : start + PAGE]).tobytes(), digest_size=16).digest()
        keys.append(key)
    return keys


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * (RESERVED_PAGES + size)
        self._empty = list(reversed(range(RESERVED_PAGES, RESERVED_PAGES + size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # no user, but a prefix; the least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def cached(self, keys: Sequence[bytes]) -> int:
        """How many of these, from the first on, are held."""
        return next((n for n, key in enumerate(keys) if key not in self._page_of), len(keys))

    def has_room(self, keys: Sequence[bytes], count: int, spare: int) -> bool:
        """Whether `spare` pages would stay free after `claim`."""
        return count - sum(self._users[self._page_of[key]] > 0 for key in keys) + spare <= self.free

    def claim(self, keys: Sequence[bytes], count: int) -> list[int]:
        """`count` pages, which begin with those that hold `keys`."""
        found = [self._page_of[key] for key in keys]
        for page in found:
            self._users[page] += 1
            self._idle.pop(page, None)
        return found + [self._take() for _ in range(count - len(found))]

    def extend(self, pages: list[int], tokens: int) -> bool:
        """Add free pages until there is room for so many tokens, and say whether there is."""
        while len(pages) < pages_for(tokens) and self.free:
            pages.append(self._take())
        return len(pages) >= pages_for(tokens)

    def _take(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._users[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a page to later sequences. It must be full, or be filled by a step that runs before theirs."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix is evicted from its end
            self._users[page] -= 1
            if self._users[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._empty.append(page)
