"""Which replica gets a request. Ray sends this module to its proxies by value, so it imports nothing of ours."""

import random
import weakref
from collections import Counter

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica


class LeastBusy(RequestRouter):  # type: ignore[misc]
    """The replica that holds the fewest of this proxy's requests. If that one is full, the next.

    Ray's default counts a request only once it has been sent, and places all that are waiting before it sends one.
    So it gives a whole burst to one replica. Here a request counts from the moment of the choice.
    """

    def initialize_state(self) -> None:
        self._placed: dict[str, ReplicaID] = {}  # by request
        # Ray says nothing of a request that is cancelled before it is sent. It only lets go of it.
        self._unsent: dict[str, weakref.ref[PendingRequest]] = {}

    @property
    def load(self) -> Counter[ReplicaID]:
        return Counter(self._placed.values())

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        for request in [request for request, pending in self._unsent.items() if pending() is None]:
            self._forget(request)
        load = self.load
        ranked = sorted(candidate_replicas, key=lambda replica: (load[replica.replica_id], random.random()))
        if pending_request is not None and ranked:
            pending_request.routing_context.should_backoff = True  # or Ray would spin while all are full
            request = pending_request.metadata.internal_request_id
            self._placed[request], self._unsent[request] = ranked[0].replica_id, weakref.ref(pending_request)
        return [[replica] for replica in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        if self._unsent.pop(request := pending_request.metadata.internal_request_id, None):  # it may have ended already
            self._placed[request] = replica_id

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._forget(internal_request_id)

    def _forget(self, request: str) -> None:
        self._placed.pop(request, None)
        self._unsent.pop(request, None)
