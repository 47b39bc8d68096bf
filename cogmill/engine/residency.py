"""Which adapters are in the device's pool, and where. Plain Python over integers, like the page pool."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False, kw_only=True)
class Tenant:
    size: int
    place: int = 0  # 0 while it is not in the pool
    users: int = 0  # running sequences


class Residency:
    """An adapter takes one run of places, from 1 to `size`. The least recently used idle ones make room."""

    def __init__(self, size: int) -> None:
        self.size, self.uploads = size, 0
        self.tenants: OrderedDict[Tenant, None] = OrderedDict()  # least recently used first

    def fits(self, tenant: Tenant) -> bool:
        """Whether `acquire` would find room now."""
        return tenant.place > 0 or self._gap(tenant.size, (other for other in self.tenants if other.users)) > 0

    def acquire(self, tenant: Tenant) -> None:
        if not tenant.place:
            staying, idle = set(self.tenants), (other for other in self.tenants if not other.users)
            while not (place := self._gap(tenant.size, staying)):
                staying.remove(next(idle))
            for other in [t for t in self.tenants if t.place < place + tenant.size and place < t.place + t.size]:
                self.move_out(other)
                other.place = 0
                del self.tenants[other]
            tenant.place, self.tenants[tenant] = place, None
            self.move_in(tenant)
            self.uploads += 1
        tenant.users += 1

    def release(self, tenant: Tenant) -> None:
        tenant.users -= 1
        self.tenants.move_to_end(tenant)

    def move_in(self, tenant: Any) -> None:
        """For a subclass to copy. A copy waits for the launched steps, so those still read what they expect."""

    def move_out(self, tenant: Any) -> None:
        """Called while the tenant is still in its place."""

    def _gap(self, size: int, tenants: Iterable[Tenant]) -> int:
        """The first place with that much room between these tenants, or 0."""
        place = 1
        for start, taken in sorted((tenant.place, tenant.size) for tenant in tenants):
            if start - place >= size:
                break
            place = start + taken
        return place if place + size - 1 <= self.size else 0
