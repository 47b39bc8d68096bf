"""Packed adapters: in a pool at a fixed address on the device, and behind that in host memory."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from cogmill.engine.residency import Residency, Tenant
from cogmill.errors import BusyError
from cogmill.kernels.backend import Backend
from cogmill.kernels.lora_layout import UNIT
from cogmill.kernels.ops import LoraRows, SiteKinds
from cogmill.model.rows import ADAPTER, LORA_PLACE, LORA_SCALE


@dataclass(eq=False, kw_only=True)
class Lora(Tenant):
    """One adapter's content. It lasts for as long as the pool, the host's cache or a request has it."""

    digest: bytes
    packed: Tensor | None  # None while it is in a CPU's pool, where a second copy would be waste
    kinds: SiteKinds  # of the sites that it changes
    wanted: bool = True  # whether to keep it when no request has it


class HostCache:
    """Any thread may call it.

    Its adapters are not pinned: PyTorch rounds pinned memory up to a power of two and keeps it once it is freed, so no
    limit would hold.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._alive: WeakValueDictionary[bytes, Lora] = WeakValueDictionary()
        self._kept: OrderedDict[bytes, Lora] = OrderedDict()  # least recently used first

    @property
    def used(self) -> int:
        with self._lock:
            return self._used()

    def find(self, digest: bytes) -> Lora | None:
        with self._lock:
            if digest in self._kept:
                self._kept.move_to_end(digest)
            return self._alive.get(digest)

    def make_room(self, size: int) -> None:
        with self._lock:
            if not self._trim(self._limit - size):
                raise BusyError(
                    f"waiting requests' adapters fill the {self._limit // 2**20:,} MiB of host memory that adapters "
                    "may take; try again later"
                )

    def keep(self, lora: Lora) -> None:
        with self._lock:
            self._alive[lora.digest] = lora
            if lora.wanted:
                self._kept[lora.digest] = lora
                self._kept.move_to_end(lora.digest)
                self._trim(self._limit)

    def forget(self, digest: bytes) -> None:
        with self._lock:
            if (lora := self._alive.get(digest)) is not None:
                lora.wanted = False
            self._kept.pop(digest, None)

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()

    def _trim(self, limit: int) -> bool:
        while (over := self._used() > limit) and self._kept:
            self._kept.popitem(last=False)
        return not over

    def _used(self) -> int:
        return sum(lora.size * UNIT for lora in self._alive.values() if lora.packed is not None)


class LoraPool(Residency):
    """After the load, only the engine's thread uses it."""

    def __init__(self, size: int, rank: int, host: HostCache, backend: Backend) -> None:
        """`size` is in bytes, and `rank` the highest that an adapter may have."""
        super().__init__(size // UNIT)
        self.rank, self._host = rank, host
        self._data = torch.empty((1 + self.size) * UNIT, dtype=torch.uint8, device=backend.device)

    def rows(self, fields: Tensor, kinds: SiteKinds) -> LoraRows:
        scales = fields[LORA_SCALE].view(torch.float32)
        return LoraRows(fields[ADAPTER], fields[LORA_PLACE], scales, self._data, self.rank, kinds)

    def move_in(self, tenant: Lora) -> None:
        assert tenant.packed is not None
        self._room_of(tenant).copy_(tenant.packed)
        if self._data.is_cpu:
            tenant.packed = None

    def move_out(self, tenant: Lora) -> None:
        if tenant.packed is None:
            tenant.packed = self._room_of(tenant).clone()
        self._host.keep(tenant)

    def close(self) -> None:
        self.tenants.clear()
        self._host.clear()
        del self._data

    def _room_of(self, tenant: Tenant) -> Tensor:
        return self._data[tenant.place * UNIT : (tenant.place + tenant.size) * UNIT]
