import random

import numpy as np
import pytest
import torch

from cogmill.engine.sampler import MaskedRow, Sampler
from cogmill.engine.sampling import Sampling
from cogmill.kernels.backend import reference_backend, triton_backend
from cogmill.kernels.sampler_state import FAILED
from cogmill.params import Params


def samplers(gpu, seq_ids, vocabulary):
    return [
        Sampler(b, seq_ids, vocabulary)
        for b in (triton_backend(gpu, torch.half), reference_backend(gpu, torch.half, ""))
    ]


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
def test_the_kernels_draw_what_their_reference_draws(gpu, seed):
    rng, rows, vocabulary = random.Random(seed), 6, 2500 if gpu.type == "cpu" else 151936
    torch.manual_seed(seed)
    both, logits = samplers(gpu, rows, vocabulary), torch.randn(rows + 1, vocabulary + 60, device=gpu) * 4
    for seq_id in range(rows):
        sampling = random_sampling(rng, vocabulary)
        for sampler in both:
            sampler.assign(seq_id, sampling, logits[seq_id, :vocabulary].topk(5).indices.tolist(), 4)
    seq_ids = torch.tensor([*range(rows), -1], device=gpu).int()
    for position in range(5, 8):
        got, want = (sampler.draw_and_commit(logits, seq_ids, torch.full_like(seq_ids, position)) for sampler in both)
        assert got.tolist() == want.tolist()
    for name, tensor in vars(both[0].state).items():
        assert torch.equal(tensor, getattr(both[1].state, name)), name


def test_ties_go_to_the_lowest_id_and_a_bad_row_fails_alone(gpu):
    logits = torch.zeros(4, 2500, device=gpu)
    logits[:, [2400, 700, 900]] = 30
    logits[1, 5], logits[2, 2499], logits[3] = torch.nan, torch.inf, -torch.inf
    seq_ids = torch.arange(4, device=gpu).int()
    for sampler in samplers(gpu, 4, 2500):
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


def test_drawing_changes_no_state_and_committing_makes_up_the_difference(gpu):
    rng, logits = random.Random(0), torch.randn(4, 2500, device=gpu) * 4
    logits[1] = torch.nan
    seq_ids, positions = torch.tensor([[2, 0, -1, 1], [5, 5, 5, 5]], device=gpu).int()
    for apart, fused in zip(samplers(gpu, 3, 2500), samplers(gpu, 3, 2500), strict=True):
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
def test_a_drafted_row_draws_what_its_own_step_would_and_a_rejected_one_leaves_nothing(gpu, seed):
    def column(*values):
        return torch.tensor(values, device=gpu).int()

    rng, logits = random.Random(seed), torch.randn(1, 2500, device=gpu).expand(4, -1).contiguous() * 4
    logits[:, [7, 8]] = 30  # so that the penalties decide between these two
    for drafting, stepwise in zip(samplers(gpu, 2, 2500), samplers(gpu, 2, 2500), strict=True):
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
def test_a_mask_acts_before_the_cuts_and_an_empty_one_fails(gpu, seed):
    rng, vocabulary = random.Random(seed), 2500 if gpu.type == "cpu" else 151936
    logits = torch.randn(5, vocabulary + 60, device=gpu) * 4
    allowed = torch.rand(4, vocabulary) < torch.tensor([[0.5], [0.002], [0], [0]])
    allowed[2, [31, vocabulary - 1]] = True  # a word's sign bit, and the last word
    masks = [np.packbits(np.pad(row.numpy(), (0, 96 - vocabulary % 32)), bitorder="little") for row in allowed]
    rows = [MaskedRow(4 - n, n, 5, 0, mask.view(np.int32)) for n, mask in enumerate(masks)]
    *both, unmasked = *samplers(gpu, 4, vocabulary), samplers(gpu, 4, vocabulary)[1]
    for seq_id in range(4):
        sampling = Sampling(random_sampling(rng, vocabulary).params, seq_id, (), vocabulary)
        for sampler in (*both, unmasked):
            sampler.assign(seq_id, sampling, [1, 2, 3, 4, 5], 4)
    seq_ids = torch.arange(4, device=gpu).int()
    left = logits.flip(0)[:4, :vocabulary].masked_fill(~allowed.to(gpu), -torch.inf)
    want = unmasked.draw_and_commit(left, seq_ids, torch.full_like(seq_ids, 5)).tolist()
    assert [sampler.draw_masked(logits, rows)[1].tolist() for sampler in both] == [want, want]
    assert want[2] in (31, vocabulary - 1) and want[3] == FAILED and alike(*both) and alike(both[0], unmasked)
