"""Finding drafts, and deciding how many pay."""

import random

from hypothesis import given
from hypothesis import strategies as st

from cogmill.engine.drafts import ON_DEVICE, Drafter, OwnText, SmallerModel, StepCosts
from cogmill.engine.lookup import Lookup
from cogmill.engine.scheduler import Sequence

GPU, CPU = StepCosts(row=0.035, context=0.0001, verifying=0.13), StepCosts(row=0.25, context=0, verifying=0)
TEXT = random.Random(0).sample(range(9999), 200)


def drafts(costs, *texts, full=False, source=None, limit=9999):
    sequences = [Sequence(tokens=list(text), limit=limit) for text in texts]
    return Drafter(source or OwnText(), 15, 32, costs)(sequences, len(sequences), full=full)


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
    assert drafts(StepCosts(1, 0, 0), TEXT + TEXT[:14]) == [[]]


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
    drafter = Drafter(SmallerModel(), 15, 32, StepCosts(0.035, 0, 0.13, draft_step=0.3))
    for _ in range(200):
        (tokens,) = drafter([sequence], 1, full=False)
        assert set(tokens) <= {ON_DEVICE}
        sequence.drafted += len(tokens)
        lengths.append(len(tokens))
    assert lengths[0] >= 2 and 0 < sum(lengths[100:]) < 10
