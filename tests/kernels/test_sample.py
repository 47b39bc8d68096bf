import random

import pytest
import torch

from cogmill.kernels.backend import triton_backend, twin_backend
from cogmill.kernels.sample import FAILED
from cogmill.request import Params
from cogmill.sampling import Sampler, Sampling


def samplers(gpu, slots, vocabulary):
    return [Sampler(b, slots, vocabulary) for b in (triton_backend(gpu, torch.half), twin_backend(gpu, torch.half, ""))]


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
def test_the_kernels_draw_what_their_twin_draws(gpu, seed):
    rng, rows, vocabulary = random.Random(seed), 6, 2500 if gpu.type == "cpu" else 151936
    torch.manual_seed(seed)
    both, logits = samplers(gpu, rows, vocabulary), torch.randn(rows + 1, vocabulary + 60, device=gpu) * 4
    for slot in range(rows):
        sampling = random_sampling(rng, vocabulary)
        for sampler in both:
            sampler.assign(slot, sampling, logits[slot, :vocabulary].topk(5).indices.tolist(), 4)
    slots = torch.tensor([*range(rows), -1], device=gpu).int()
    for position in range(5, 8):
        got, want = (sampler(logits, slots, torch.full_like(slots, position)) for sampler in both)
        assert got.tolist() == want.tolist()
    for name, tensor in vars(both[0].state).items():
        assert torch.equal(tensor, getattr(both[1].state, name)), name


def test_ties_go_to_the_lowest_id_and_a_bad_row_fails_alone(gpu):
    logits = torch.zeros(4, 2500, device=gpu)
    logits[:, [2400, 700, 900]] = 30
    logits[1, 5], logits[2, 2499], logits[3] = torch.nan, torch.inf, -torch.inf
    slots = torch.arange(4, device=gpu).int()
    for sampler in samplers(gpu, 4, 2500):
        for slot in range(4):
            sampler.assign(slot, Sampling(Params(temperature=0), 0, (), 2500), [1], 1)
        assert sampler(logits, slots, torch.ones_like(slots)).tolist() == [700, FAILED, FAILED, FAILED]
        assert sampler.state.newest.tolist() == [700, 0, 0, 0]
