"""The scheduler and the page pool, against a stand-in device whose cache holds what each position depends on."""

import random
from dataclasses import replace
from zlib import crc32

import pytest

from cogmill.engine.pages import RESERVED_PAGES, PagePool, pages_for, prefix_keys
from cogmill.engine.scheduler import Capacity, Scheduler, Sequence
from cogmill.engine.windows import pages_while_decoding
from cogmill.kernels.kv_cache import PAGE

END = 0


def digest(previous, token, from_prompt):
    return hash((previous, token, from_prompt))


def answer_alone(sequence):
    tokens, state = list(sequence.tokens), crc32(repr(sequence.salt).encode())
    for token in tokens:
        state = digest(state, token, True)
    while True:
        tokens.append(state % 400)
        if tokens[-1] == END or len(tokens) == sequence.limit:
            return tokens
        state = digest(state, tokens[-1], False)


class Device:
    """It has each kind of layer that the capacity asks for, and checks all that a row would read."""

    def __init__(self, capacity):
        self.capacity, self.cache, self.window_cache, self.slots, self.newest = capacity, {}, {}, {}, {}

    def run(self, step):
        drawn = []
        self.copy(step.restores)
        for sequence, start, stop, draws in step.pieces:
            assert not step.prefill or start % PAGE == 0
            states = [crc32(repr(sequence.salt).encode())]
            for at in range(stop):
                token = sequence.tokens[at] if at < len(sequence.tokens) else self.newest[sequence.seq_id]
                states.append(digest(states[-1], token, at < sequence.prompt_length))
                assert at < start or step.prefill == (at < sequence.prompt_length)
            self.attend(self.cache, sequence.pages, states[1:], start, 0)
            if window := self.capacity.window:
                self.attend(self.window_cache, sequence.window.pages, states[1:], start, max(0, start + 1 - window))
            if self.capacity.snapshots:
                assert start == 0 or self.slots[sequence.seq_id] == states[start]
                self.slots[sequence.seq_id] = states[-1]
            if draws:
                self.newest[sequence.seq_id] = states[-1] % 400
                drawn.append((sequence, states[-1] % 400))
        self.copy(step.saves)
        return drawn

    def attend(self, cache, pages, states, start, oldest):
        """What attention would read must be this sequence's own history."""
        places = [(pages[at // PAGE], at % PAGE) for at in range(len(states))]
        cache.update(zip(places[start:], states[start:], strict=True))
        assert [cache[place] for place in places[oldest:]] == states[oldest:]

    def copy(self, copies):
        for source, target in copies:
            self.slots[target] = self.slots[source]


def audit(scheduler):
    held = {page for sequence in scheduler.running for page in sequence.pages}
    assert len(held) + scheduler.pool.free == scheduler.pool.size and all(page >= RESERVED_PAGES for page in held)
    if windows := scheduler.windows:
        own = [sequence.window.pages[sequence.window.given_back :] for sequence in scheduler.running]
        assert len({page for pages in own for page in pages}) + windows.pool.free == windows.pool.size
        most = pages_while_decoding(scheduler.capacity.window) + pages_for(scheduler.capacity.chunk)
        assert all(len(pages) <= most for pages in own)
    seq_ids = [sequence.seq_id for sequence in scheduler.running]
    assert len(set(seq_ids)) == len(seq_ids) <= scheduler.capacity.max_batch
    assert all(not sequence.pages and not sequence.window.pages for sequence in scheduler.waiting)


def capacity_for(layers, rng):
    if layers == "sliding":
        window = rng.choice([3, 64, 70])
        fewest = pages_while_decoding(window) + 1
        capacity = Capacity(7 * PAGE, rng.choice([1, 3, 8, 8]), rng.choice([7, 7, 9, 40]), PAGE, PAGE)
        return replace(capacity, window=window, window_pages=fewest + rng.choice([0, 2, 9, 30]))
    capacity = Capacity(5 * PAGE, rng.choice([1, 3, 8, 8]), rng.choice([5, 7, 7, 9, 40]), 3 * PAGE, PAGE)
    return replace(capacity, snapshots=rng.choice([1, 2, 8])) if layers == "recurrent" else capacity


def simulate(seed, runs_ahead, layers):
    rng = random.Random(seed)
    capacity = capacity_for(layers, rng)
    scheduler, device = Scheduler(capacity), Device(capacity)
    stems = [[rng.randrange(1, 99) for _ in range(300)] for _ in range(2)]
    arriving = []
    for _ in range(20):
        prompt = rng.choice(stems)[: rng.choice([1, 63, 64, 65, 128, 200, 300])] + [7] * rng.randrange(3)
        limit = min(capacity.context, len(prompt) + rng.choice([1, 2, 70, 200, 300, 300]))
        arriving.append(Sequence(tokens=prompt, limit=limit, end_ids={END}, salt=rng.choice([b"", b"", b"lora", None])))
    want, cancelled, first_admitted, in_flight = {s: answer_alone(s) for s in arriving}, set(), {}, []

    for _ in range(20_000):
        while arriving and rng.random() < 0.3:
            scheduler.add(arriving.pop(0))
        if rng.random() < 0.003 and (live := [*scheduler.running, *scheduler.waiting]):
            cancelled.add(victim := rng.choice(live))
            scheduler.remove(victim)
        step, launched = scheduler.next(), []
        if step:
            assert sum(p.stop - p.start for p in step.pieces) <= (
                capacity.chunk if step.prefill else capacity.max_batch
            )
            first_admitted |= dict.fromkeys(step.admitted)
            launched = device.run(step)
        finished, in_flight = (in_flight, launched) if runs_ahead else (launched, [])
        for sequence, token in finished:
            if not sequence.ended:
                scheduler.record(sequence, token)
        audit(scheduler)
        if all(sequence.ended for sequence in want):
            break

    assert all(sequence.ended for sequence in want), "a request starved"
    assert all(sequence.tokens == tokens for sequence, tokens in want.items() if sequence not in cancelled)
    assert list(first_admitted) == [sequence for sequence in want if sequence in first_admitted]
    assert scheduler.pool.free == capacity.pages
    return scheduler


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["full", "sliding", "recurrent"])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_any_load_gives_the_lone_answers_and_returns_every_page(runs_ahead, layers):
    schedulers = [simulate(seed, runs_ahead, layers) for seed in range(24)]
    assert sum(s.preemptions for s in schedulers) > 20 and sum(s.reused_tokens for s in schedulers) > 1000


def test_a_long_prompt_takes_turns_with_running_streams():
    scheduler = Scheduler(Capacity(2048, 4, 64, 1024, 128))
    scheduler.add(talking := Sequence(tokens=[1], limit=99))
    scheduler.next()
    scheduler.add(Sequence(tokens=[2] * 500, limit=999))
    steps = [scheduler.next() for _ in range(8)]
    assert [step.pieces[0].sequence is talking for step in steps] == [True, False] * 4
    assert [step.pieces[0].stop for step in steps[1::2]] == [128, 256, 384, 500]


def test_the_pool_evicts_the_end_of_the_oldest_prefix_first():
    pool, old, new = PagePool(4), prefix_keys([1] * 128, b""), prefix_keys([1] * 128, b"other adapter")
    for keys in (old, new):
        pages = pool.claim([], 2)
        for page, key in zip(pages, keys, strict=True):
            pool.publish(page, key)
        pool.release(pages)
    pool.release(pool.claim([], 1))
    assert (pool.cached(new), pool.cached(old)) == (2, 1)
    pool.claim(new, 2)
    assert pool.has_room(new, 4, spare=0) and not pool.has_room(old[:1], 3, spare=0)
