"""Recent responses, in memory, so that a later request can refer to one or to its items."""

import sys
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cachetools import TTLCache

from cogmill import limits
from cogmill.errors import brief
from cogmill.serving.dialects.items import Item
from cogmill.serving.http.errors import NotFoundError

_OVERHEAD = 512  # bytes, of an entry in the cache's tables


class Stored(NamedTuple):
    """A response with its whole conversation, or else one item of its output."""

    items: tuple[Item, ...]
    body: str = ""  # of a response, as JSON
    item_ids: tuple[str, ...] = ()  # of a response's output

    def size(self) -> int:
        """Texts that several entries share count in each, so this errs on the high side."""
        texts = sum(sys.getsizeof(part) for item in self.items for part in (item, *item))
        return _OVERHEAD + sys.getsizeof(self.body) + texts


class ResponseStore:
    """An id is random, and whoever knows it may read what it names. The least recently used entry goes first."""

    def __init__(self) -> None:
        self._entries: TTLCache[str, Stored] = TTLCache(limits.KEPT_BYTES, limits.KEPT_SECONDS, getsizeof=Stored.size)
        self._lock = threading.Lock()

    def keep(self, identity: str, body: str, given: Sequence[Item], output: Mapping[str, Item]) -> None:
        with self._lock:
            self._entries.update({item_id: Stored((item,)) for item_id, item in output.items()})
            self._entries[identity] = Stored((*given, *output.values()), body, tuple(output))

    def response(self, identity: str, param: str | None = None) -> Stored:
        return self._get(identity, param, is_response=True)

    def item(self, identity: str) -> Item:
        return self._get(identity, "input", is_response=False).items[0]

    def delete(self, identity: str) -> None:
        item_ids = self.response(identity).item_ids
        with self._lock:
            for key in (identity, *item_ids):
                self._entries.pop(key, None)

    def _get(self, identity: str, param: str | None, *, is_response: bool) -> Stored:
        with self._lock:
            if (stored := self._entries.get(identity)) is not None and bool(stored.body) == is_response:
                self._entries[identity] = stored  # its time starts again, since its conversation goes on
                return stored
        raise NotFoundError(
            f"the {'response' if is_response else 'item'} {brief(identity)} is not stored here: it had store=false, "
            f"or was deleted, or has lain unused for {limits.KEPT_SECONDS:,} s, or has made room for newer ones. "
            "Send the whole conversation in input",
            param,
        )
