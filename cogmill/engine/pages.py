"""The books of the KV cache: which pages are free, which are shared, and which still hold a prefix worth keeping."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from cogmill.kernels.kv_cache import PAGE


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
        self._users = [0] * size
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # no user, but a prefix; the least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def claim(self, keys: Sequence[bytes], count: int, spare: int = 0) -> tuple[list[int], int] | None:
        """`count` pages, and how many at their start already hold `keys`. None if `spare` would not stay free."""
        found: list[int] = []
        while len(found) < len(keys) and (page := self._page_of.get(keys[len(found)])) is not None:
            found.append(page)
        if count - sum(self._users[page] > 0 for page in found) + spare > self.free:
            return None
        for page in found:
            self._users[page] += 1
            self._idle.pop(page, None)
        return found + [self.take() for _ in range(count - len(found))], len(found)

    def take(self) -> int:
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
