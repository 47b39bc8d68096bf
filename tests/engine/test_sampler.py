import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process as hf

from cogmill.engine.sampler import Sampler
from cogmill.engine.sampling import Sampling
from cogmill.kernels.backend import cpu_backend
from cogmill.kernels.reference.sample import survivors
from cogmill.params import Params


def draws(logits, history=(0,), prompt_length=1, positions=(1,), seed=0, **params):
    sampler, seq_id = Sampler(cpu_backend(), 1, len(logits)), torch.zeros(1, dtype=torch.int32)
    sampler.assign(0, Sampling(Params(**params), seed, (), len(logits)), history, prompt_length)
    return [int(sampler.draw_and_commit(logits[None], seq_id, seq_id + position)) for position in positions]


@given(
    seed=st.integers(0, 999),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 7, 150]),
    top_p=st.sampled_from([1e-4, 0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0, 0.02, 0.5]),
)
def test_cuts_match_transformers(seed, temperature, top_k, top_p, min_p):
    logits = torch.randn(1, 200, generator=torch.Generator().manual_seed(seed)) * 3
    steps = [hf.TemperatureLogitsWarper(temperature), hf.TopKLogitsWarper(top_k or 200), hf.TopPLogitsWarper(top_p)]
    want = hf.LogitsProcessorList([*steps[: 2 if top_p == 1 else 3], hf.MinPLogitsWarper(min_p)])(None, logits.clone())
    got = survivors(logits[0].numpy(), temperature, top_k, top_p, math.log(min_p) if min_p else -math.inf)
    assert got.tolist() == want[0].isfinite().nonzero()[:, 0].tolist()


@given(seed=st.integers(0, 999), reach=st.sampled_from([0, 1, 5]), shift=st.sampled_from([-9, 0]))
def test_the_repetition_penalty_matches_transformers(seed, reach, shift):
    torch.manual_seed(seed)
    logits, history = torch.randn(12) + shift, torch.randint(12, (9,)).tolist()
    want = hf.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([history[-reach:]]), logits[None].clone()).argmax()
    assert draws(logits, history, 6, [9], temperature=0, repetition_penalty=1.7, repetition_range=reach) == [want]


def test_by_default_a_token_of_the_prompt_is_as_likely_as_the_model_says():
    logits = torch.tensor([10.0, 9.9])
    assert draws(logits, [0], temperature=0) == [0] != draws(logits, [0], temperature=0, repetition_penalty=1.15)


def test_presence_and_frequency_count_drawn_tokens_only():
    logits, plain = torch.tensor([2.5, 0, -9]), {"temperature": 0, "positions": range(3, 9)}
    assert draws(logits, [0, 0, 0], 3, frequency_penalty=1, **plain) == [0, 0, 0, 1, 0, 1]
    assert draws(logits, [0, 0, 0], 3, presence_penalty=2, logit_bias={1: 1}, **plain) == [0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("vary", ["position", "seed"])
def test_draws_follow_the_distribution(vary):
    logits, count, plain = torch.tensor([2.0, 1, 0.5, 0, -1, -2]), 4000, {"temperature": 1.3}
    if vary == "position":
        tokens = draws(logits, positions=range(1, count + 1), **plain)
    else:
        tokens = [draws(logits, seed=seed, **plain)[0] for seed in range(count)]
    expected = (logits / 1.3).softmax(0).numpy() * count
    assert ((np.bincount(tokens, minlength=6) - expected) ** 2 / expected).sum() < 20.5  # chi-squared, 5 degrees, 0.1%


@pytest.mark.parametrize(
    "params", [{"temperature": 0}, {"temperature": 1e-4}, {"temperature": 1e-300}, {"top_p": 1e-4}, {"top_p": 0}]
)
def test_extreme_settings_pick_the_likeliest_token(params):
    logits = torch.tensor([29.9, 30.0, -30.0, 29.95]).half().float()
    assert set(draws(logits, [2], positions=range(1, 30), **params)) == {1}
