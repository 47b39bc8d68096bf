"""The sampler's kernels, in C and in Triton, against their reference."""

import random

import numpy as np
import pytest
import torch

from cogmill.engine.sampler import MaskedRow, Sampler
from cogmill.engine.sampling import Sampling
from cogmill.kernels.backend import cpu_backend, reference_backend, triton_backend
from cogmill.kernels.sampler_state import FAILED
from cogmill.params import Params


@pytest.fixture(params=["c", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def fast(request):
    if request.param == "c":
        return cpu_backend()
    pytest.importorskip("triton")
    if request.param == "interpreter" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off when there is a card")
    return triton_backend(torch.device("cuda:0" if request.param == "cuda" else "cpu"), torch.half)


def samplers(fast, seq_ids, vocabulary):
    return [Sampler(each, seq_ids, vocabulary) for each in (fast, reference_backend(fast.device, torch.half, ""))]


def random_sampling(rng, vocabulary):
    params = Params(
        temperature=rng.choice([0, 1e-4, 0.5, 1, 1, 3]),
        top_k=rng.choice([0, 0, 1, 5, 20, 1500]),
        top_p=rng.choice([1, 1, 0.9, 0.3, 0]),
        min_p=rng.choice([0, 0, 0.1]),
        repetition_penalty=rng.choice([1, 1.15, 3]),
        repetition_range=rng.choice([0, 2, 256]),
        presence_penalty=rng.choice([0, 1.5]),
        frequency_penalty=rng.choice([0, -0.7]),
        logit_bias=rng.choice([{}, {3: 6, 4: -100}]),
        min_new_tokens=rng.choice([0, 2]),
    )
    return Sampling(params, rng.getrandbits(64), {3}, vocabulary - 9, rng.choice([None, None, [3, 5, 8]]))


@pytest.mark.parametrize("seed", range(5))
def test_the_kernels_draw_what_their_reference_draws(fast, seed):
    rng, rows, vocabulary = random.Random(seed), 6, 2500 if fast.device.type == "cpu" else 151936
    torch.manual_seed(seed)
    both, logits = samplers(fast, rows, vocabulary), torch.randn(rows + 1, vocabulary + 60, device=fast.device) * 4
    for seq_id in range(rows):
        sampling = random_sampling(rng, vocabulary)
        for sampler in both:
            sampler.assign(seq_id, sampling, logits[seq_id, :vocabulary].topk(5).indices.tolist(), 4)
    seq_ids = torch.tensor([*range(rows), -1], device=fast.device).int()
    for position in range(5, 8):
        got, want = (sampler.draw_and_commit(logits, seq_ids, torch.full_like(seq_ids, position)) for sampler in both)
        assert got.tolist() == want.tolist()
    for name, tensor in vars(both[0].state).items():
        assert torch.equal(tensor, getattr(both[1].state, name)), name


def test_ties_go_to_the_lowest_id_and_a_bad_row_fails_alone(fast):
    logits = torch.zeros(4, 2500, device=fast.device)
    logits[:, [2400, 700, 900]] = 30
    logits[1, 5], logits[2, 2499], logits[3] = torch.nan, torch.inf, -torch.inf
    seq_ids = torch.arange(4, device=fast.device).int()
    for sampler in samplers(fast, 4, 2500):
        for seq_id in range(4):
            sampler.assign(seq_id, Sampling(Params(temperature=0), 0, (), 2500), [1], 1)
        assert sampler.draw_and_commit(logits, seq_ids, torch.ones_like(seq_ids)).tolist() == [
            700,
            FAILED,
            FAILED,
            FAILED,
        ]
        assert sampler.state.last_token.tolist() == [700, 0, 0, 0]


def alike(*both):
    return all(map(torch.equal, *(vars(sampler.state).values() for sampler in both)))


def test_drawing_changes_no_state_and_committing_makes_up_the_difference(fast):
    rng, logits = random.Random(0), torch.randn(4, 2500, device=fast.device) * 4
    logits[1] = torch.nan
    seq_ids, positions = torch.tensor([[2, 0, -1, 1], [5, 5, 5, 5]], device=fast.device).int()
    for apart, fused in zip(samplers(fast, 3, 2500), samplers(fast, 3, 2500), strict=True):
        for seq_id in range(3):
            sampling = random_sampling(rng, 2500)
            apart.assign(seq_id, sampling, [1, 2, 3, 4, 5], 4), fused.assign(seq_id, sampling, [1, 2, 3, 4, 5], 4)
        tokens = apart.draw(logits, seq_ids, positions, 0 * seq_ids)
        assert (
            alike(apart, fused)
            and torch.equal(fused.draw_and_commit(logits, seq_ids, positions), tokens)
            and not alike(apart, fused)
        )
        apart.commit(tokens, seq_ids, positions, 0 * seq_ids)
        assert alike(apart, fused)


@pytest.mark.parametrize("seed", range(3))
def test_a_drafted_row_draws_what_its_own_step_would_and_a_rejected_one_leaves_nothing(fast, seed):
    def column(*values):
        return torch.tensor(values, device=fast.device).int()

    rng, logits = random.Random(seed), torch.randn(1, 2500, device=fast.device).expand(4, -1).contiguous() * 4
    logits[:, [7, 8]] = 30  # so that the penalties decide between these two
    for drafting, stepwise in zip(samplers(fast, 2, 2500), samplers(fast, 2, 2500), strict=True):
        reach, frequency = rng.choice([1, 2, 0]), rng.choice([0, 1])
        params = Params(temperature=0.3, repetition_penalty=1.15, repetition_range=reach, frequency_penalty=frequency)
        for sampler in (drafting, stepwise):
            sampler.assign(1, Sampling(params, seed, (), 2500), [1, 7], 2)
        want = [int(stepwise.draw_and_commit(logits[:1], column(1), column(at))) for at in (2, 3, 4)]
        seq_ids, depths = column(1, 1, 1, 1), column(0, 1, 2, 3)
        drafting.set_drafts(seq_ids, depths, column(0, *want[:2], want[2] + 1))
        tokens = drafting.draw(logits, seq_ids, 2 + depths, depths)
        drafting.commit(tokens, seq_ids, 2 + depths, depths)
        drafting.state.drafts.zero_()
        assert tokens[:3].tolist() == want and len(set(want)) > 1 and alike(drafting, stepwise)


@pytest.mark.parametrize("seed", range(3))
def test_a_mask_acts_before_the_cuts_and_an_empty_one_fails(fast, seed):
    rng, vocabulary = random.Random(seed), 2500 if fast.device.type == "cpu" else 151936
    logits = torch.randn(5, vocabulary + 60, device=fast.device) * 4
    allowed = torch.rand(4, vocabulary) < torch.tensor([[0.5], [0.002], [0], [0]])
    allowed[2, [31, vocabulary - 1]] = True  # a word's sign bit, and the last word
    masks = [np.packbits(np.pad(row.numpy(), (0, 96 - vocabulary % 32)), bitorder="little") for row in allowed]
    rows = [MaskedRow(4 - n, n, 5, 0, mask.view(np.int32)) for n, mask in enumerate(masks)]
    *both, unmasked = *samplers(fast, 4, vocabulary), samplers(fast, 4, vocabulary)[1]
    for seq_id in range(4):
        sampling = Sampling(random_sampling(rng, vocabulary).params, seq_id, (), vocabulary)
        for sampler in (*both, unmasked):
            sampler.assign(seq_id, sampling, [1, 2, 3, 4, 5], 4)
    seq_ids = torch.arange(4, device=fast.device).int()
    left = logits.flip(0)[:4, :vocabulary].masked_fill(~allowed.to(fast.device), -torch.inf)
    want = unmasked.draw_and_commit(left, seq_ids, torch.full_like(seq_ids, 5)).tolist()
    assert [sampler.draw_masked(logits, rows)[1].tolist() for sampler in both] == [want, want]
    assert want[2] in (31, vocabulary - 1) and want[3] == FAILED and alike(*both) and alike(both[0], unmasked)


@pytest.mark.parametrize("vocabulary", [70, 20_011])
def test_c_draws_what_the_reference_draws_from_flat_sharp_and_tied_logits(vocabulary):
    rng, rows = random.Random(vocabulary), 120
    both, logits = samplers(cpu_backend(), rows, vocabulary), torch.randn(rows, vocabulary)
    logits *= torch.tensor([rng.choice([0.1, 1, 8]) for _ in range(rows)])[:, None]
    logits[::3] = logits[::3].round()
    logits[::5] = logits[::5].sort().values
    for seq_id in range(rows):
        sampling = random_sampling(rng, vocabulary)
        for sampler in both:
            sampler.assign(seq_id, sampling, logits[seq_id].topk(5).indices.tolist(), 4)
    seq_ids = torch.arange(rows).int()
    for position in (5, 6):
        got, want = (sampler.draw_and_commit(logits, seq_ids, torch.full_like(seq_ids, position)) for sampler in both)
        assert got.tolist() == want.tolist()
