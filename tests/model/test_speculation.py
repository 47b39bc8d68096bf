"""Drafts change how many steps an answer takes, and nothing else."""

import random
from dataclasses import replace

import pytest
import torch
from support import checks, pocket, recorded_graphs
from support.pocket import GREEDY, POCKET, STORY
from tokenizers import Tokenizer
from torch.nn import functional

from bench.synthetic import Shape, write_model
from cogmill import LLM, InputError, ModelError
from cogmill.engine.drafts import Drafter, StepCosts
from cogmill.kernels import backend
from cogmill.model import speculation
from cogmill.runtimes import native

DRAFT = POCKET / "exl2-2.8bpw"
MODES = {
    "auto": {},
    "fixed": {"speculation": 5},
    "draft model": {"speculation": 3, "draft_model": DRAFT},
    "auto with a draft model": {"draft_model": DRAFT},
}


@pytest.fixture(autouse=True)
def _cheap_rows(monkeypatch, request):
    """On the pocket model, `auto` would otherwise follow the noise of a timer."""
    if "measured" not in request.node.name:
        monkeypatch.setattr(
            speculation, "measure_costs", lambda *_: StepCosts(tuple(1 + 0.04 * rows for rows in range(257)), 0, 0.25)
        )


def random_request(rng, stem):
    length = rng.choice([1, 2, 30, 70, 70])
    return stem[: rng.choice([5, 60, 64, 100])] + stem[1:14], {
        "seed": rng.getrandbits(64),
        "temperature": rng.choice([0, 0.7, 1.5]),
        "top_k": rng.choice([0, 20]),
        "top_p": rng.choice([1, 0.9]),
        "repetition_penalty": rng.choice([1, 1.15, 1.6]),
        "repetition_range": rng.choice([0, 2, 256]),
        "presence_penalty": rng.choice([0, 0, 1]),
        "frequency_penalty": rng.choice([0, 0, 0.6]),
        "min_new_tokens": rng.choice([0, length // 2, length]),
        "max_new_tokens": length,
        "stop": rng.choice([None, None, " and"]),
        "logprobs": rng.choice([None, 0, 3]),
        "lora": rng.choice([None, None, *pocket.LORAS]),
    }


@pytest.fixture(scope="module", params=["plain", "window", "dynamic RoPE"])
def without_drafts(request, device, tmp_path_factory):
    """A model with a context that some answers reach, requests, and their answers with speculation off."""
    folder = pocket.copy("gptq-4bit", tmp_path_factory.mktemp("model"))
    changes = {
        "window": {"architectures": ["MistralForCausalLM"], "sliding_window": 40},
        "dynamic RoPE": {"max_position_embeddings": 80, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    }
    pocket.edit_json(folder / "config.json", **changes.get(request.param, {}))
    options, rng = {"loras": pocket.LORAS, "device": device, "max_seq_len": 150}, random.Random(request.param)
    with LLM(folder, **options, speculation="off") as llm:
        stem = llm.tokenize((STORY + " The red fox went to the hill and found a hat.\n") * 5)
        requests = [random_request(rng, stem) for _ in range(14)]
        answers = [llm.generate(prompt, **params) for prompt, params in requests]
    assert all(answer.steps == answer.completion_tokens for answer in answers)
    return folder, options, requests, answers, request.param


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_any_load_gives_the_answers_that_no_drafts_give(without_drafts, mode):
    folder, options, requests, answers, kind = without_drafts
    rng = random.Random(mode + kind)
    limits = {"max_batch": rng.choice([3, 8, 32]), "cache_tokens": rng.choice([192, 320, None])}
    with LLM(folder, **options, **limits, **MODES[mode]) as llm:
        for at_once, runs_ahead in ((1, True), (4, False), (14, True)):
            llm._runtime.runs_ahead, got = runs_ahead, []
            for first in range(0, len(requests), at_once):
                streams = [llm.stream(prompt, **params) for prompt, params in requests[first : first + at_once]]
                with llm.stream(STORY, min_new_tokens=99, max_new_tokens=99) as cancelled:
                    cancelled.read(0.01)
                got += [stream.result() for stream in streams]
            assert got == answers
            pocket.assert_idle(llm)
        assert 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens


@pytest.mark.parametrize("mode", ["fixed", "draft model"])
def test_after_being_set_aside(device, mode):
    settings = {"temperature": 1, "frequency_penalty": 0.1, "min_new_tokens": 130, "max_new_tokens": 130, "seed": 0}
    with pocket.load("gptq-4bit", device=device, speculation="off") as llm:
        want = llm.batch([STORY], n=3, **settings)
    with pocket.load("gptq-4bit", device=device, cache_tokens=320, **MODES[mode]) as llm:
        assert llm.batch([STORY], n=3, **settings) == want
        assert llm.stats.preemptions > 0 and llm.stats.accepted_tokens > 0


def test_a_model_that_drafts_for_itself_is_never_wrong(device, monkeypatch):
    """So the draft model has the right pages, history and noise, also after the prefix cache and steps without it."""
    settings = {"temperature": 1.5, "frequency_penalty": 1, "seed": 1, "min_new_tokens": 81, "max_new_tokens": 81}
    with pocket.load("fp16", device=device, speculation=7, draft_model=POCKET / "fp16") as llm:
        assert [llm.generate(STORY * 9, **settings).steps for _ in range(2)] == [1 + 80 // 8] * 2
        draft, calls = Drafter.__call__, iter(range(99))
        monkeypatch.setattr(
            Drafter, "__call__", lambda *given, full: draft(*given, full=full) if next(calls) % 3 else [[]]
        )
        llm.generate(STORY, **settings)
        assert llm.stats.reused_tokens > 0 and llm.stats.accepted_tokens == llm.stats.drafted_tokens > 140


@pytest.mark.parametrize("padded", ["model", "draft_model"])
def test_the_vocabularies_may_be_padded_differently(device, tmp_path, padded):
    def pad(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = functional.pad(tensors[name], (0, 0, 0, 192), value=0.5)

    pocket.edit_tensors(folder := pocket.copy("fp16", tmp_path), pad)
    pocket.edit_json(folder / "config.json", vocab_size=832)
    models = {"model": POCKET / "fp16", "draft_model": POCKET / "fp16", padded: folder}
    with LLM(**models, device=device, speculation=4) as llm:
        done = llm.generate(pocket.HELLO, **GREEDY)
        assert done.text == pocket.ANSWERS[pocket.HELLO]["base"] and done.steps < done.completion_tokens / 3
        if padded == "model":
            assert llm.generate([1, 831], min_new_tokens=4, max_new_tokens=4).completion_tokens == 4


@pytest.mark.parametrize("longer", ["model", "draft_model"])
def test_either_tokenizer_may_have_more_tokens_at_its_end(device, tmp_path, longer):
    """Qwen3's has four more than Qwen2.5's."""

    def pad(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = functional.pad(tensors[name], (0, 0, 0, 64))

    pocket.edit_tensors(folder := pocket.copy("fp16", tmp_path), pad)
    pocket.edit_json(folder / "config.json", vocab_size=704)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"<added {n}>" for n in range(644 - tokenizer.get_vocab_size())])
    tokenizer.save(str(folder / "tokenizer.json"))
    models = {"model": POCKET / "fp16", "draft_model": POCKET / "fp16", longer: folder}
    with LLM(**models, device=device, speculation=4) as llm:
        done = llm.generate(pocket.HELLO, **GREEDY)
        assert done.text == pocket.ANSWERS[pocket.HELLO]["base"] and done.steps < done.completion_tokens / 3
        if longer == "model":
            assert llm.generate([1], max_new_tokens=6, logit_bias={643: 100}).token_ids == [643] * 6


@pytest.mark.slow
@pytest.mark.parametrize("draft_model", [False, True])
def test_through_the_triton_kernels_and_their_graphs(device, monkeypatch, tmp_path, draft_model):
    if device == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton's interpreter is off when there is a card")
        recorded_graphs.install(monkeypatch)
        checks.shorten(monkeypatch)
        monkeypatch.setattr(native, "backend_for", lambda *of: replace(backend.triton_backend(*of), capturable=True))
    model = write_model(tmp_path, Shape(hidden=128, inner=128, layers=1, heads=2, kv_heads=1, vocabulary=128), "gptq")
    settings = {"seed": 2, "max_new_tokens": 7, "logprobs": 1, "frequency_penalty": 0.5, "logit_bias": {5: 30, 6: 30}}

    def answer(**options):
        with LLM(model, device=device, max_batch=1, max_seq_len=64, **options) as llm:
            llm._runtime.runs_ahead = True
            return llm.generate([5, 6, 5, 6], **settings)

    drafted = answer(speculation=3, draft_model=model if draft_model else None)
    assert drafted == answer(speculation="off") and drafted.steps < drafted.completion_tokens


def test_auto_drafts_by_measured_costs_and_off_prepares_nothing(device):
    with pocket.load("fp16", device=device, draft_model=DRAFT) as llm:
        costs = llm._runtime.drafter.costs
        assert 0 < costs.by_rows[1] <= costs.by_rows[32] and costs.draft_step > 0
    with pocket.load("fp16", device=device, speculation="off") as llm:
        assert llm._runtime.drafter is None and llm._runtime.runner.verify is None


def test_what_cannot_draft_is_refused_by_name(tmp_path):
    other = write_model(tmp_path, Shape(128, 128, 1, 2, 1, 640), "float16")
    for model, options, error, message in [
        ("fp16", {"draft_model": other}, ModelError, "has another tokenizer: its token 3 is"),
        ("fp16", {"draft_model": DRAFT, "speculation": "off"}, InputError, "draft_model has no effect"),
        ("fp16", {"speculation": 16}, InputError, "speculation=16: should be auto, off or a number up to 15"),
        ("gguf", {"runtime": "llamacpp", "speculation": 3}, InputError, "llamacpp runtime does not take speculation=3"),
        (
            "gguf",
            {"runtime": "llamacpp", "draft_model": DRAFT},
            InputError,
            "llamacpp runtime does not take draft_model",
        ),
    ]:
        with pytest.raises(error, match=message):
            pocket.load(model, loras={}, **options)
