"""The pool's books, under the scheduler: no two adapters overlap, none in use moves, and nobody starves."""

import random
from itertools import pairwise

import pytest

from cogmill.engine.adapter_slots import AdapterSlot, AdapterSlots
from cogmill.engine.scheduler import Capacity, Scheduler, Sequence


def run_step(scheduler):
    step = scheduler.next()
    for piece in step.pieces if step else ():
        if piece.draws:
            scheduler.record(piece.sequence, 1)
    return step


@pytest.mark.parametrize("seed", range(30))
def test_any_load_ends_with_every_adapter_in_a_place_of_its_own(seed):
    rng, pool = random.Random(seed), AdapterSlots(100)
    scheduler = Scheduler(Capacity(256, rng.randint(1, 8), rng.randint(4, 12), 128, 64), None, pool)
    loras = [None, *(AdapterSlot(size=rng.choice([1, 7, 30, 55, 100])) for _ in range(12))]
    todo = [Sequence(tokens=[0] * rng.randint(1, 130), limit=rng.randint(131, 200)) for _ in range(40)]
    sequences = todo.copy()
    for _ in range(20000):
        if todo and rng.random() < 0.1:
            todo[-1].lora = rng.choice(loras)
            scheduler.add(todo.pop())
        if rng.random() < 0.005 and (known := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(rng.choice(known))
        run_step(scheduler)
        spans = sorted((slot.place, slot.place + slot.size) for slot in pool.occupied)
        assert all(end <= start for (_, end), (start, _) in pairwise([(0, 1), *spans, (101, 0)]))
        for lora in loras[1:]:
            assert lora.users == sum(sequence.lora is lora for sequence in scheduler.running)
            assert (lora.place > 0) == (lora in pool.occupied) >= (lora.users > 0)
        if all(sequence.ended for sequence in sequences):
            return
    pytest.fail("some sequence never ran")


def test_the_least_recently_used_idle_adapter_makes_room():
    pool, (a, b, c, d) = AdapterSlots(30), (AdapterSlot(size=10) for _ in range(4))
    for slot in (a, b, c):
        pool.acquire(slot)
    assert not pool.fits(d)
    for slot in (c, b):
        pool.release(slot)
    pool.acquire(d)
    assert [slot.place for slot in (a, b, c, d)] == [1, 11, 0, 21]


def test_a_request_that_waits_for_room_is_passed_only_by_those_with_no_adapter():
    small, large = AdapterSlot(size=1), AdapterSlot(size=10)
    scheduler, started = Scheduler(Capacity(64, 8, 64, 64, 64), None, AdapterSlots(10)), []
    first, waits, later, plain = (Sequence(tokens=[0], limit=9, lora=lora) for lora in (small, large, small, None))
    for sequence in (first, waits, later, plain):
        scheduler.add(sequence)
    while step := run_step(scheduler):
        started += step.admitted
    assert started == [first, plain, waits, later]
