"""Which adapters are in the device's pool, and where. Plain Python over integers, like the page pool."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False, kw_only=True)
class AdapterSlot:
    """The room that one adapter takes in the pool."""

    size: int
    place: int = 0  # 0 while it is not in the pool
    users: int = 0  # running sequences


class AdapterSlots:
    """An adapter takes one run of places, from 1 to `size`. The least recently used idle ones make room."""

    def __init__(self, size: int) -> None:
        self.size, self.uploads = size, 0
        self.occupied: OrderedDict[AdapterSlot, None] = OrderedDict()  # least recently used first

    def fits(self, slot: AdapterSlot) -> bool:
        """Whether `acquire` would find room now."""
        return slot.place > 0 or self._gap(slot.size, (other for other in self.occupied if other.users)) > 0

    def acquire(self, slot: AdapterSlot) -> None:
        if not slot.place:
            staying, idle = set(self.occupied), (other for other in self.occupied if not other.users)
            while not (place := self._gap(slot.size, staying)):
                staying.remove(next(idle))
            end = place + slot.size
            for other in [one for one in self.occupied if one.place < end and place < one.place + one.size]:
                self.move_out(other)
                other.place = 0
                del self.occupied[other]
            slot.place, self.occupied[slot] = place, None
            self.move_in(slot)
            self.uploads += 1
        slot.users += 1

    def release(self, slot: AdapterSlot) -> None:
        slot.users -= 1
        self.occupied.move_to_end(slot)

    def move_in(self, slot: Any) -> None:
        """A subclass copies the adapter in. A copy waits for the launched steps, so those read what they expect."""

    def move_out(self, slot: Any) -> None:
        """A subclass saves the adapter, which is still in its place."""

    def _gap(self, size: int, slots: Iterable[AdapterSlot]) -> int:
        """The first place with that much room between these slots, or 0."""
        place = 1
        for start, taken in sorted((slot.place, slot.size) for slot in slots):
            if start - place >= size:
                break
            place = start + taken
        return place if place + size - 1 <= self.size else 0
