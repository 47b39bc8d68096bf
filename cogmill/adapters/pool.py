"""The pool of packed adapters, at a fixed address on the device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cogmill.engine.adapter_slots import AdapterSlot, AdapterSlots
from cogmill.kernels.backend import Backend
from cogmill.kernels.lora_layout import UNIT
from cogmill.kernels.ops import LoraRows, SiteKinds


@dataclass(eq=False, kw_only=True)
class Lora(AdapterSlot):
    """One adapter's content. It lasts for as long as the pool, the registry or a request has it."""

    digest: bytes
    packed: Tensor | None  # None while it is in a CPU's pool, where a second copy would be waste
    kinds: SiteKinds  # of the sites that it changes
    wanted: bool = True  # whether to keep it when no request has it


class LoraPool(AdapterSlots):
    """After the load, only the engine's thread uses the pool."""

    def __init__(self, size: int, rank: int, backend: Backend, keep: Callable[[Lora], None]) -> None:
        """`size` is in bytes, and `rank` the highest that an adapter may have. `keep` takes those that leave."""
        super().__init__(size // UNIT)
        self.rank, self._keep = rank, keep
        self._data = torch.empty((1 + self.size) * UNIT, dtype=torch.uint8, device=backend.device)

    def rows(self, adapters: Tensor, places: Tensor, scales: Tensor, kinds: SiteKinds) -> LoraRows:
        return LoraRows(adapters, places, scales, self._data, self.rank, kinds)

    def move_in(self, slot: Lora) -> None:
        assert slot.packed is not None
        self._room_of(slot).copy_(slot.packed)
        if self._data.is_cpu:
            slot.packed = None

    def move_out(self, slot: Lora) -> None:
        if slot.packed is None:
            slot.packed = self._room_of(slot).clone()
        self._keep(slot)

    def close(self) -> None:
        self.occupied.clear()
        del self._data

    def _room_of(self, slot: AdapterSlot) -> Tensor:
        return self._data[slot.place * UNIT : (slot.place + slot.size) * UNIT]
