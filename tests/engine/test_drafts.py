"""Finding drafts, and deciding how many pay."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cogmill.engine.drafts import ON_DEVICE, Drafter, OwnText, SmallerModel, StepCosts
from cogmill.engine.lookup import Lookup
from cogmill.engine.scheduler import Capacity, Scheduler, Sequence
from cogmill.model.graphs import padded_size


def in_a_line(row, context=0.0, draft_step=0.0):
    return StepCosts(tuple(1 + (rows - 1) * row for rows in range(33)), context, draft_step)


GPU, CPU = in_a_line(0.035, 0.0001), in_a_line(0.25)
TEXT = random.Random(0).sample(range(9999), 200)


def drafts(costs, *texts, full=False, source=None, limit=9999):
    sequences = [Sequence(tokens=list(text), limit=limit) for text in texts]
    return Drafter(source or OwnText(), 15, 32, costs, 0.13 if costs is GPU else 0)(
        sequences, len(sequences), full=full
    )


@given(st.lists(st.integers(0, 5), min_size=1, max_size=90), st.integers(1, 90))
def test_a_guess_follows_an_earlier_match_that_is_as_long_as_any(tokens, known):
    lookup = Lookup()
    lookup.guess(tokens[:known], 1)
    guess, _ = lookup.guess(tokens, 1)
    followers = (
        {tokens[at] for at in range(n, len(tokens)) if tokens[at - n : at] == tokens[-n:]} for n in (4, 3, 2, 1)
    )
    best = next(filter(None, followers), set())
    assert set(guess) <= best and bool(guess) == bool(best)


def test_a_guess_stays_with_its_passage_and_goes_round_a_loop():
    start = [1, 2, 3, 4, 5]
    assert Lookup().guess([0, *start, 6, 7, 9, *start, 8, 0, *start], 2)[0] == [6, 7]
    assert Lookup().guess([9, 1, 2, 1, 2], 5)[0] == [1, 2, 1, 2, 1]


def test_a_token_costs_the_same_reads_at_any_length():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

    def reads(length):
        lookup, tokens = Lookup(), Counted(TEXT * length)
        lookup.guess(tokens, 7)
        tokens.reads = 0
        tokens.append(TEXT[0])
        assert lookup.guess(tokens, 7)[0] == TEXT[1:8]
        return tokens.reads

    assert reads(2) == reads(200) < 30


def test_auto_drafts_far_on_a_copy_and_less_where_rows_are_dear():
    (on_gpu,), (on_cpu,) = drafts(GPU, TEXT + TEXT[:14]), drafts(CPU, TEXT + TEXT[:14])
    assert on_gpu == TEXT[14 : 14 + len(on_gpu)] and len(on_gpu) > len(on_cpu) >= 3
    assert drafts(in_a_line(1), TEXT + TEXT[:14]) == [[]]


def test_auto_drafts_nothing_in_a_full_batch_or_where_matches_mislead():
    misleading = [token for n in range(40) for token in (1, 2, 100 + n)] + [1, 2]
    assert drafts(GPU, TEXT) == drafts(GPU, misleading) == drafts(GPU, TEXT * 2, full=True) == [[]]
    assert drafts(GPU, *[TEXT * 2] * 32) == [[]] * 32
    assert len(drafts(None, misleading, full=True)[0]) == 15


def test_drafts_keep_within_the_rows_and_the_limit():
    assert sum(map(len, drafts(None, *[TEXT * 2] * 5))) == 32 - 5
    assert drafts(None, TEXT * 2, limit=403) == [TEXT[:2]]


def test_drafts_follow_on_from_a_token_in_flight():
    sequence = Sequence(tokens=TEXT * 2, limit=999, in_flight=1)
    assert OwnText().guess(sequence, 3)[0] == TEXT[1:4]


def test_a_draft_model_that_keeps_missing_is_rested_and_then_tried_again():
    sequence, lengths = Sequence(tokens=[1], limit=999), []
    drafter = Drafter(SmallerModel(), 15, 32, in_a_line(0.035, draft_step=0.3), 0.13)
    for _ in range(200):
        (tokens,) = drafter([sequence], 1, full=False)
        assert set(tokens) <= {ON_DEVICE}
        sequence.drafted += len(tokens)
        lengths.append(len(tokens))
    assert lengths[0] >= 2 and 0 < sum(lengths[100:]) < 10


def seconds_on_a_card(streams, repeats, idle, drafts):
    """A simulated H100 with a 7B: steps are padded, and the host is one step ahead unless a step has drafts."""
    by_size = {1: 2.2e-3, 4: 2.45e-3, 8: 2.7e-3, 16: 3.3e-3, 32: 4.3e-3}
    costs = StepCosts(tuple(by_size[padded_size(list(by_size), rows)] for rows in range(33)), 0)
    drafter, dice, texts = Drafter(OwnText(), 15, 32, costs, 3e-4), random.Random(streams), {}
    scheduler, seconds = Scheduler(Capacity(1024, 32, 512, 2048, 2048), drafter if drafts else None), 0.0
    for _ in range(streams):
        text = dice.sample(range(9999), 30)
        while len(text) < 600:  # each token repeats the one that lies 30 back, or else is new
            text.append(text[-30] if dice.random() < repeats else dice.randrange(10**4, 10**9))
        scheduler.add(sequence := Sequence(tokens=text[:30], limit=600))
        texts[sequence] = text
    while step := scheduler.next():
        seconds += 0 if step.prefill else costs.by_rows[len(step.pieces) + sum(map(len, step.drafts.values()))]
        if step.drafts:
            seconds += idle
            drafter.note_idle(idle)
        for sequence, *_ in step.pieces:
            scheduler.record(sequence, texts[sequence][len(sequence.tokens)])
            for draft in step.drafts.get(sequence, ()):
                if draft != sequence.tokens[-1] or sequence.ended:
                    break
                scheduler.record(sequence, texts[sequence][len(sequence.tokens)], after_draft=True)
    return seconds


@pytest.mark.parametrize("streams", [1, 4, 7, 16])
@pytest.mark.parametrize("idle", [3e-4, 1.5e-3])
def test_auto_never_loses_on_a_simulated_card_whatever_its_host_takes(streams, idle):
    def gain(repeats):
        return seconds_on_a_card(streams, repeats, idle, False) / seconds_on_a_card(streams, repeats, idle, True)

    assert min(gain(0.3), gain(0.5), gain(0.7)) > 0.985 and gain(0.98) > 1.1
