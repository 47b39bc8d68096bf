"""The books of a recurrent model's snapshots.

Such a model has a state for each sequence beside its pages, and a prompt can resume a cached prefix only where a copy
of that state was kept. A copy is exact, so it changes no bit.
"""

from collections import OrderedDict


class Snapshots:
    def __init__(self, slots: range) -> None:
        self._unused = list(slots)
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # by the prefix's key; the least recently used first

    def __contains__(self, key: bytes) -> bool:
        return key in self._slot_of

    def use(self, key: bytes) -> int:
        self._slot_of.move_to_end(key)
        return self._slot_of[key]

    def add(self, key: bytes) -> int:
        """The slot to copy the state into."""
        self._slot_of[key] = self._unused.pop() if self._unused else self._slot_of.popitem(last=False)[1]
        return self._slot_of[key]
