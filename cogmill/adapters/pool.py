"""The pool of packed adapters, at a fixed address on each stage's device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from cogmill.adapters.pack import Share
from cogmill.engine.adapter_slots import AdapterSlot, AdapterSlots
from cogmill.kernels.lora_layout import UNIT
from cogmill.kernels.ops import LoraRows, SiteKinds

Place = TypeVar("Place", int, Tensor)


@dataclass(eq=False, kw_only=True)
class Lora(AdapterSlot):
    """One adapter's content. It lasts for as long as the pool, the registry or a request has it."""

    digest: bytes
    packed: Tensor | None  # None while it is in a CPU's pool, where a second copy would be waste
    kinds: SiteKinds  # of the sites that it changes
    wanted: bool = True  # whether to keep it when no request has it


class PoolShare:
    """The part of the pool that lies on one stage's device: `stride` units for every `period` of the whole."""

    def __init__(self, size: int, rank: int, device: torch.device, stride: int, period: int) -> None:
        self._rank, self._stride, self._period = rank, stride, period
        self.data = torch.empty(self._own(1 + size) * UNIT, dtype=torch.uint8, device=device)

    def rows(self, adapters: Tensor, places: Tensor, scales: Tensor, kinds: SiteKinds) -> LoraRows:
        return LoraRows(adapters, self._own(places), scales, self.data, self._rank, kinds)

    def room_of(self, slot: AdapterSlot) -> Tensor:
        return self.data[self._own(slot.place) * UNIT : self._own(slot.place + slot.size) * UNIT]

    def _own(self, place: Place) -> Place:
        """It rounds up, so that only place 0 means no adapter. A model of one stage launches nothing for it."""
        if self._period == 1:
            return place
        return (place + (self._period - 1)) // self._period * self._stride


class LoraPool(AdapterSlots):
    """After the load, only the engine's thread uses the pool."""

    def __init__(self, size: int, rank: int, shares: Sequence[Share], keep: Callable[[Lora], None]) -> None:
        """`size` is in bytes, and `rank` the highest that an adapter may have. `keep` takes those that leave."""
        super().__init__(size // UNIT)
        self.rank, self._keep, period = rank, keep, sum(share.stride for share in shares)
        self.shares = [PoolShare(self.size, rank, share.backend.device, share.stride, period) for share in shares]

    def move_in(self, slot: Lora) -> None:
        assert slot.packed is not None
        rooms = [share.room_of(slot) for share in self.shares]
        for room, part in zip(rooms, slot.packed.split(list(map(len, rooms))), strict=True):
            room.copy_(part)
        if all(room.is_cpu for room in rooms):
            slot.packed = None

    def move_out(self, slot: Lora) -> None:
        if slot.packed is None:
            slot.packed = torch.cat([share.room_of(slot) for share in self.shares])
        self._keep(slot)

    def close(self) -> None:
        self.occupied.clear()
        for share in self.shares:
            del share.data
