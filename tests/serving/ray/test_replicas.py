"""Updates that go wrong, among real engines and their shared state. Only Ray's calls between them are stand-ins."""

import asyncio
from types import SimpleNamespace

import pytest
from support import pocket
from support.pocket import ANSWERS, GREEDY, HELLO, LORAS

from cogmill import InputError, ModelError
from cogmill.serving.http.errors import UnavailableError

pytest.importorskip("ray")

import ray
from ray import serve

from cogmill.serving.ray.replicas import RayReplicas
from cogmill.serving.ray.shared_state import SharedState

PIRATE, ROBOT = (str(path) for path in LORAS.values())


@pytest.fixture
def replicas(monkeypatch):
    def broadcast(method):
        return SimpleNamespace(results=lambda **_: [getattr(replica, method)() for replica in replicas])

    state = SharedState()
    actor = SimpleNamespace(
        **{name: SimpleNamespace(remote=getattr(state, name)) for name in ("changes", "change", "undo")}
    )
    monkeypatch.setattr(ray, "put", lambda value: value)
    monkeypatch.setattr(ray, "get", lambda value, timeout: value)
    monkeypatch.setattr(serve, "get_deployment_actor", lambda name: actor)
    monkeypatch.setattr(serve, "get_replica_context", lambda: SimpleNamespace(deployment="cogmill", app_name="app"))
    monkeypatch.setattr(serve, "get_deployment_handle", lambda *names: SimpleNamespace(broadcast=broadcast))
    with pocket.load("gptq-4bit") as first, pocket.load("gptq-4bit") as second:
        replicas = [RayReplicas(llm, updates=True) for llm in (first, second)]
        yield replicas


def answers(replicas, lora):
    return {replica.llm.generate(HELLO, lora=lora, **GREEDY).text for replica in replicas}


def test_an_update_that_one_replica_cannot_take_is_undone_on_all(replicas, monkeypatch):
    first, second = replicas
    asyncio.run(first.add_lora("new", PIRATE))

    def full(name, source):
        raise ModelError("there is no room")

    monkeypatch.setattr(second.llm, "add_lora", full)
    for name in ("new", "lora-pirate", "other"):
        with pytest.raises(InputError, match=r"nothing was changed.*no room"):
            asyncio.run(first.add_lora(name, ROBOT))
    assert answers(replicas, "new") == answers(replicas, "lora-pirate") == {ANSWERS[HELLO]["lora-pirate"]}
    assert [(set(replica.llm.loras), replica.faults) for replica in replicas] == [({*LORAS, "new"}, {})] * 2

    monkeypatch.setattr(second, "follow", TimeoutError)
    with pytest.raises(UnavailableError, match="did not answer"):
        asyncio.run(first.remove_lora("new"))
    assert answers(replicas, "new") == {ANSWERS[HELLO]["lora-pirate"]}


def test_a_replica_that_was_not_told_catches_up_before_it_serves(replicas):
    late = replicas.pop()
    asyncio.run(replicas[0].add_lora("lora-pirate", ROBOT))
    asyncio.run(late.catch_up())
    assert answers([late], "lora-pirate") == {ANSWERS[HELLO]["lora-robot"]}
    asyncio.run(replicas[0].remove_lora("lora-pirate"))
    late.follow_in_background()
    pocket.eventually(lambda: list(late.llm.loras) == ["lora-robot"])


def test_totals_never_fall():
    state = SharedState()
    assert state.totals({"a": {"tokens": 5}, "b": {"tokens": 7}}) == {"tokens": 12}
    assert state.totals({"b": {"tokens": 6}, "c": {"tokens": 1}}) == {"tokens": 13}
