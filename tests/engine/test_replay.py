"""A seed gives the same tokens, and the same log-probabilities to the last bit, whatever else is running."""

import random

import pytest
from support import pocket

from bench.synthetic import Shape, write_adapter, write_model
from cogmill import LLM


def requests(llm, count):
    rng, stem = random.Random(0), llm.tokenize((pocket.STORY + " The red fox went to the hill.\n") * 14)
    return [
        (
            stem[: rng.choice([5, 64, 65, 130, 300])] + llm.tokenize(pocket.STORY)[1:],
            {
                "seed": n,
                "temperature": rng.choice([0, 0.7, 1.5]),
                "top_k": rng.choice([0, 20]),
                "top_p": rng.choice([1, 0.9]),
                "repetition_penalty": 1.15 if n % 2 else 1,
                "frequency_penalty": rng.choice([0, 0.5]),
                "min_new_tokens": (tokens := rng.choice([1, 20, 90])),
                "max_new_tokens": tokens + 5,
                "logprobs": 2,
                **rng.choice(
                    [{}, {"lora": "lora-pirate"}, {"lora": "lora-pirate", "lora_scale": 0.5}, {"lora": "lora-robot"}]
                ),
            },
        )
        for n in range(count)
    ]


@pytest.fixture(scope="module", params=["gptq-4bit", "exl2-6.5bpw"])
def alone(request, device):
    """Each answer from an idle engine, with no prefix to reuse."""
    with pocket.load(request.param, device=device, max_batch=1) as llm:
        llm._runtime.prefix_kind = lambda length: None
        return request.param, [(prompt, params, llm.generate(prompt, **params)) for prompt, params in requests(llm, 24)]


@pytest.mark.slow
@pytest.mark.parametrize("cache_tokens", [None, 640], ids=["roomy", "full cache"])
def test_in_a_mixed_batch_and_with_a_warm_cache(alone, device, cache_tokens):
    with pocket.load(alone[0], device=device, cache_tokens=cache_tokens) as llm:
        for runs_ahead in (True, device == "cuda"):
            llm._runtime.runs_ahead = runs_ahead
            streams = [llm.stream(prompt, **params) for prompt, params, _ in alone[1]]
            assert [stream.result() for stream in streams] == [answer for *_, answer in alone[1]]
            pocket.assert_idle(llm)
        assert llm.stats.reused_tokens > 0


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (2, 2)])
def test_with_other_groups_of_heads_and_an_odd_number_of_threads(device, tmp_path, heads, kv_heads):
    shape = Shape(hidden=128 * heads, inner=384, layers=1, heads=heads, kv_heads=kv_heads, vocabulary=640)
    model = write_model(tmp_path / "model", shape, "gptq")
    loras = {"lora": write_adapter(tmp_path / "lora", model, 8)}
    settings = [{"seed": n, "max_new_tokens": 3 + n, "logprobs": 1, "lora": [None, "lora"][n % 2]} for n in range(12)]
    with LLM(model, loras=loras, device=device, threads=3, max_seq_len=256) as llm:
        prompts = [list(range(10 + n, 11 + 14 * n)) for n in range(12)]
        want = [llm.generate(prompt, **own) for prompt, own in zip(prompts, settings, strict=True)]
        streams = [llm.stream(prompt, **own) for prompt, own in zip(prompts, settings, strict=True)]
        assert [stream.result() for stream in streams] == want


def test_after_being_set_aside_and_recomputed(device):
    settings = {
        "temperature": 1.2,
        "presence_penalty": 0.5,
        "min_new_tokens": 200,
        "max_new_tokens": 200,
        "logprobs": 0,
    }
    with pocket.load("gptq-4bit", device=device, cache_tokens=512) as llm:
        want = [llm.generate(pocket.STORY, seed=seed, **settings) for seed in range(4)]
        llm._runtime.runs_ahead = True
        assert llm.batch([pocket.STORY], n=4, seed=0, **settings) == want
        assert llm.stats.preemptions > 0


def test_the_prefix_cache_tells_adapters_and_scales_apart():
    prompt, reused = [1, *range(300, 500)], []
    with pocket.load("fp16") as llm:
        for params in [{}, {"lora": "lora-pirate"}, {"lora": "lora-pirate", "lora_scale": 2}, {"lora": "lora-pirate"}]:
            llm.generate(prompt, max_new_tokens=1, **params)
            reused.append(llm.stats.reused_tokens)
    assert reused == [0, 0, 0, 192]


def test_the_prefix_cache_knows_an_adapter_by_its_content(tmp_path):
    copy, weaker = (pocket.copy("lora-pirate", tmp_path / name) for name in "ab")
    pocket.edit_json(weaker / "adapter_config.json", lora_alpha=1)
    prompt, reused = [1, *range(300, 500)], []
    with pocket.load("fp16", loras={"first": pocket.LORAS["lora-pirate"], "weaker": weaker, "copy": copy}) as llm:
        for lora in llm.loras:
            llm.generate(prompt, max_new_tokens=1, lora=lora)
            reused.append(llm.stats.reused_tokens)
    assert reused == [0, 0, 192]
