"""The router inside Ray's own routing loop, with stand-ins for the replicas."""

import asyncio
import gc
import uuid
from collections import Counter
from types import SimpleNamespace

import pytest

pytest.importorskip("ray")

from ray.serve._private.common import DeploymentHandleSource, DeploymentID, RequestMetadata
from ray.serve.request_router import PendingRequest, ReplicaID

from cogmill.serving.ray.router import LeastBusy

DEPLOYMENT, ROOM = DeploymentID("cogmill"), 100


class Proxy:
    """Calls the router as Ray's proxy does."""

    def __init__(self, reported):
        self.router = LeastBusy(DEPLOYMENT, DeploymentHandleSource.UNKNOWN, use_replica_queue_len_cache=True)
        self.router.initialize_state()
        self.held = []
        self.router.update_replicas([self._replica(name, length) for name, length in reported.items()])

    @staticmethod
    def _replica(name, length):
        async def get_queue_len(deadline_s):
            return length

        identity = ReplicaID(name, DEPLOYMENT)
        return SimpleNamespace(replica_id=identity, max_ongoing_requests=ROOM, get_queue_len=get_queue_len)

    async def send(self):
        request = PendingRequest([], {}, RequestMetadata("", uuid.uuid4().hex))
        replica = (await self.router._choose_replica_for_request(request)).replica_id
        self.router.on_send_request(replica)
        self.router.on_request_routed(request, replica, None)
        self.held.append((replica, request.metadata.internal_request_id))
        return replica.unique_id

    async def burst(self, count):
        return Counter(await asyncio.gather(*(self.send() for _ in range(count))))


def run(scenario, **reported):
    async def main():
        proxy = Proxy(reported)
        await asyncio.sleep(0.01)  # Ray asks new replicas for their queues
        await scenario(proxy)

    asyncio.run(main())


def test_a_burst_is_spread_evenly_and_freed_room_is_filled_first():
    async def scenario(proxy):
        assert await proxy.burst(12) == {"a": 4, "b": 4, "c": 4}
        for replica, request in proxy.held:
            if replica.unique_id == "b":
                proxy.router.on_request_completed(replica, request)
        assert await proxy.burst(7) == {"a": 1, "b": 5, "c": 1}

    run(scenario, a=0, b=1, c=1)


def test_a_replica_that_other_proxies_have_filled_is_passed_over():
    async def scenario(proxy):
        assert await proxy.burst(6) == {"b": 6}

    run(scenario, a=ROOM, b=0)


@pytest.mark.parametrize("turns", range(1, 5))
def test_a_request_cancelled_at_any_moment_leaves_no_count(turns):
    async def scenario(proxy):
        leaving = asyncio.create_task(proxy.send())
        for _ in range(turns):
            await asyncio.sleep(0)
        leaving.cancel()
        await asyncio.wait([leaving])
        del leaving
        await proxy.burst(1)
        gc.collect()
        await proxy.burst(1)
        assert proxy.router.load == Counter(replica for replica, _ in proxy.held)

    run(scenario, a=0, b=0)
