"""Layers that keep less than every token: sliding windows, and the delta net with its snapshots."""

import random

import pytest
from support import families, oracle, pocket

from cogmill import LLM

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LONG = {"max_position_embeddings": 2048}
CASES = {"qwen35": LONG, "gemma4": LONG | {"sliding_window": 70}, "gptoss": LONG | {"sliding_window": 128}}


@pytest.fixture(scope="module", params=CASES)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    families.write(folder / "base", request.param, **CASES[request.param])
    families.adapted(folder / "base", folder / "lora")
    return folder


def load(folder, device, **options):
    return LLM(folder / "base", loras={"it": folder / "lora"}, device=device, **options)


def requests():
    """Prompts that share prefixes, and repeat themselves so that there are drafts."""
    rng = random.Random(0)
    stem = [rng.randrange(3, 12) for _ in range(300)]
    for seed in range(10):
        tokens = rng.choice([1, 70, 140])
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        settings = {"seed": seed, "temperature": rng.choice([0, 1]), "logprobs": 1, "lora": rng.choice([None, "it"])}
        settings["logit_bias"] = dict.fromkeys(range(3, 6), 9 * (seed % 2))  # a few tokens, which drafts can guess
        yield [*stem[: rng.choice([5, 64, 129, 250, 300])], 20 + seed], settings | lengths


@pytest.fixture(scope="module")
def alone(folder, device):
    """Each answer from an idle engine, with no prefix to reuse."""
    with load(folder, device, speculation="off") as llm:
        return [llm.generate(prompt, **own, cache_salt=str(own["seed"])) for prompt, own in requests()]


def test_a_prompt_of_several_chunks_and_windows_matches_transformers(folder, device):
    ids = oracle.random_ids(700 if device == "cpu" else 2040)
    with load(folder, device, speculation="off") as llm:
        errors = families.row_errors(llm, families.load(folder / "base"), ids)
    assert errors.median() < (1e-3 if device == "cpu" else 0.01)
    assert (errors > 0.01).sum() <= (len(ids) // 50 if "router" in str(families.load(folder / "base")) else 0)


@pytest.mark.parametrize("drafts", ["from the text", "from a model"])
@pytest.mark.parametrize("cache_tokens", [None, 512], ids=["roomy", "full cache"])
def test_a_seed_replays_with_drafts_a_warm_cache_and_preemption(folder, device, alone, drafts, cache_tokens):
    draft_model = folder / "base" if drafts == "from a model" else None
    with load(folder, device, speculation=3, draft_model=draft_model, cache_tokens=cache_tokens, max_batch=4) as llm:
        for runs_ahead in (True, device == "cuda"):
            llm._runtime.runs_ahead = runs_ahead
            cancelled = llm.stream([5] * 100, min_new_tokens=300, max_new_tokens=300)
            next(iter(cancelled))
            with pocket.paused(llm):
                streams = [llm.stream(prompt, **own) for prompt, own in requests()]
            cancelled.close()
            assert [stream.result() for stream in streams] == alone
            pocket.assert_idle(llm)
        stats = llm.stats
    assert stats.reused_tokens > 0 and 0 < stats.accepted_tokens < stats.drafted_tokens
    assert (stats.preemptions > 0) == (cache_tokens is not None)
