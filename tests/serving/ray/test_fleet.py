"""Updates that go wrong, among real engines and a real ledger. Only Ray's calls between them are stand-ins."""

import asyncio

import pytest
from support import pocket
from support.pocket import ANSWERS, GREEDY, HELLO, LORAS

from cogmill import InputError, ModelError
from cogmill.serving.http.failures import UnavailableError

pytest.importorskip("ray")

from cogmill.serving.ray import fleet as ray_fleet
from cogmill.serving.ray.ledger import Ledger

PIRATE, ROBOT = (str(path) for path in LORAS.values())


@pytest.fixture
def fleets(monkeypatch):
    with pocket.load("gptq-4bit") as first, pocket.load("gptq-4bit") as second:
        ledger, fleets = Ledger(), [ray_fleet.RayFleet(llm, updates=True) for llm in (first, second)]
        monkeypatch.setattr(ray_fleet.ray, "put", lambda files: files)
        monkeypatch.setattr(ray_fleet.ray, "get", lambda files, timeout: files)
        monkeypatch.setattr(ray_fleet, "_ask_ledger", lambda name, *given, **_: getattr(ledger, name)(*given))
        monkeypatch.setattr(ray_fleet, "_broadcast", lambda name, _: [getattr(fleet, name)() for fleet in fleets])
        yield fleets


def answers(fleets, lora):
    return {fleet.llm.generate(HELLO, lora=lora, **GREEDY).text for fleet in fleets}


def test_an_update_that_one_replica_cannot_take_is_undone_on_all(fleets, monkeypatch):
    first, second = fleets
    asyncio.run(first.add_lora("new", PIRATE))

    def full(name, source):
        raise ModelError("there is no room")

    monkeypatch.setattr(second.llm, "add_lora", full)
    for name in ("new", "lora-pirate", "other"):
        with pytest.raises(InputError, match=r"nothing was changed.*no room"):
            asyncio.run(first.add_lora(name, ROBOT))
    assert answers(fleets, "new") == answers(fleets, "lora-pirate") == {ANSWERS[HELLO]["lora-pirate"]}
    assert [(set(fleet.llm.loras), fleet.faults) for fleet in fleets] == [({*LORAS, "new"}, {})] * 2

    monkeypatch.setattr(second, "follow", TimeoutError)
    with pytest.raises(UnavailableError, match="did not answer"):
        asyncio.run(first.remove_lora("new"))
    assert answers(fleets, "new") == {ANSWERS[HELLO]["lora-pirate"]}


def test_a_replica_that_was_not_told_catches_up_before_it_serves(fleets):
    late = fleets.pop()
    asyncio.run(fleets[0].add_lora("lora-pirate", ROBOT))
    asyncio.run(late.catch_up())
    assert answers([late], "lora-pirate") == {ANSWERS[HELLO]["lora-robot"]}
    asyncio.run(fleets[0].remove_lora("lora-pirate"))
    late.follow_in_background()
    pocket.eventually(lambda: list(late.llm.loras) == ["lora-robot"])


def test_totals_never_fall():
    ledger = Ledger()
    assert ledger.totals({"a": {"tokens": 5}, "b": {"tokens": 7}}) == {"tokens": 12}
    assert ledger.totals({"b": {"tokens": 6}, "c": {"tokens": 1}}) == {"tokens": 13}
