"""Constrained sequences in the engine: among free ones, with drafts, set aside, and a step ahead of the host."""

import random
import re
from dataclasses import replace

import pytest
import torch
from support import checks, constrained, pocket, recorded_graphs, second_device
from support.constrained import PERSON, TREE, lark
from support.pocket import POCKET, STORY

from bench.synthetic import Shape, write_model
from cogmill import LLM, EngineError
from cogmill.engine.drafts import StepCosts
from cogmill.engine.sampler import Sampler
from cogmill.grammar.markers import Thoughts, Trigger
from cogmill.kernels import backend
from cogmill.model import speculation
from cogmill.runtimes import native
from cogmill.text.tokenizers.folder import load_tokenizer

PIECES = load_tokenizer(POCKET / "fp16").pieces
THE, COMMA = PIECES.index(b" the"), len(PIECES) - 1 - PIECES[::-1].index(b",")
KINDS = {  # the request, and what stands before the JSON in an answer
    "free": ({}, None),
    "bound": ({"lark": lark(PERSON)}, ""),
    "recursive": ({"lark": lark(TREE)}, ""),
    "woken by a token": ({"lark": lark(PERSON, f"<[{THE}]>"), "triggers": (Trigger(THE),)}, ".*? the"),
    "woken by a text": ({"lark": lark(PERSON, '"he"'), "triggers": (Trigger("he"),)}, ".*?he"),
    "after thoughts": ({"lark": lark(PERSON), "thoughts": Thoughts(1, THE, True)}, ".*? the\n{0,2}"),
}
MODES = {
    "off": {"speculation": "off"},
    "auto": {},
    "fixed": {"speculation": 5},
    "draft model": {"speculation": 4, "draft_model": POCKET / "exl2-2.8bpw"},
}


@pytest.fixture(autouse=True)
def _cheap_rows(monkeypatch):
    monkeypatch.setattr(
        speculation, "measure_costs", lambda *_: StepCosts(tuple(1 + 0.04 * rows for rows in range(257)), 0, 0.25)
    )


@pytest.fixture(scope="module")
def alone(device):
    """Requests of every kind, and their answers from an idle engine with no drafts."""
    rng, requests = random.Random(0), []
    for seed, kind in enumerate([*KINDS] * 2):
        settings = {
            "seed": seed,
            "temperature": rng.choice([0.7, 1.2]),
            "top_k": rng.choice([0, 5]),
            "top_p": rng.choice([1, 0.9]),
            "repetition_penalty": 1.15,
            "frequency_penalty": rng.choice([0, 0.6]),
            "logit_bias": constrained.closers(PIECES, 5),
            "logprobs": rng.choice([None, 2]),
            "lora": rng.choice([None, None, "lora-pirate"]),
            "max_new_tokens": 110,
        }
        requests.append(KINDS[kind][0] | settings)
    with pocket.load("gptq-4bit", device=device, speculation="off") as llm:
        llm._runtime.runs_ahead = False
        return requests, [constrained.stream(llm, STORY, **request).result() for request in requests]


def test_each_kind_of_answer_matches_from_where_its_grammar_begins(alone):
    matched = set()
    for kind, answer in zip([*KINDS] * 2, alone[1], strict=True):
        before = KINDS[kind][1]
        if before is not None and answer.finish_reason == "stop" and "{" in answer.text:
            constrained.check(
                re.fullmatch(before + r"(\{.*)", answer.text, re.DOTALL)[1], TREE if kind == "recursive" else PERSON
            )
            matched.add(kind)
    assert matched == KINDS.keys() - {"free"}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_any_load_gives_the_same_answers(alone, device, mode):
    requests, answers = alone
    with pocket.load("gptq-4bit", device=device, cache_tokens=192, max_batch=8, **MODES[mode]) as llm:
        for at_once, ahead in ((3, False), (12, True)):
            llm._runtime.runs_ahead, got = ahead, []
            for first in range(0, len(requests), at_once):
                with pocket.paused(llm):
                    older = llm.stream([5] * 60, min_new_tokens=8, max_new_tokens=8)  # which soon takes a second page
                    streams = [constrained.stream(llm, STORY, **one) for one in requests[first : first + at_once]]
                with constrained.stream(llm, STORY, lark=lark(PERSON)) as cancelled:
                    cancelled.read(0.01)
                got += [stream.result() for stream in streams]
                older.result()
            assert got == answers
            pocket.assert_idle(llm)
        assert llm.stats.preemptions > 0 and (mode == "off" or llm.stats.accepted_tokens > 0)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_forced_text_is_a_draft_that_is_always_right(device, runs_ahead):
    text = "Quick zebras jump, 🦙 and 世界!"
    with pocket.load("fp16", device=device) as llm:
        llm._runtime.runs_ahead = runs_ahead
        done = constrained.stream(llm, STORY, lark=f'start: "{text}"').result()
        assert done.text == text and done.completion_tokens > 20 and done.steps <= 4
        assert llm.stats.accepted_tokens == llm.stats.drafted_tokens


def test_a_long_pattern_gives_the_same_answers_alone_and_together(llm):
    settings = {"regex": "[ab]c{40000}", "max_new_tokens": 6, "temperature": 5}
    together = llm.batch([STORY], n=8, seed=0, **settings)
    assert together == [llm.generate(STORY, seed=seed, **settings) for seed in range(8)]
    assert all(re.fullmatch("[ab]c{5,}", done.text) for done in together)


def test_a_draft_model_goes_on_from_forced_text(device):
    """It drafts for itself and the grammar soon allows what it likes, so only a wrong cache could make it miss."""
    settings = {"temperature": 0, "seed": 0, "max_new_tokens": 16}
    with pocket.load("fp16", device=device, speculation=15, draft_model=POCKET / "fp16") as llm:
        free = llm.generate(STORY, **settings)
        start = llm.detokenize(free.token_ids[:5])
        done = constrained.stream(llm, STORY, lark=f"start: /(?s) {start}.*/", **settings).result()
    assert done == free and done.steps == 2


def test_a_dormant_grammar_changes_nothing_and_takes_no_mask(llm, monkeypatch):
    monkeypatch.setattr(Sampler, "draw_masked", None)
    asleep = {"lark": "start: <[0]>", "triggers": (Trigger(0), Trigger("<call>"))}
    assert constrained.stream(llm, STORY, seed=1, **asleep).result() == llm.generate(STORY, seed=1)


def test_an_answer_cannot_end_inside_its_thoughts(llm):
    settings = {"lark": 'start: "a"', "thoughts": Thoughts(1, 0, True), "logit_bias": {2: 100}, "max_new_tokens": 5}
    assert constrained.stream(llm, STORY, **settings).result().finish_reason == "length"


@pytest.mark.parametrize("grammar", [None, "start: /.*/"])
def test_a_banned_token_is_never_drawn(llm, grammar):
    settings = {"lark": grammar, "logit_bias": {THE: 100, COMMA: 50}, "max_new_tokens": 2}
    assert constrained.stream(llm, STORY, banned=[THE], **settings).result().token_ids == [COMMA] * 2


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_matchers_error_fails_that_request_alone(device, runs_ahead):
    with pocket.load("fp16", device=device) as llm:
        llm._runtime.runs_ahead, want = runs_ahead, llm.generate(STORY, seed=0)
        free, doomed = llm.stream(STORY, seed=0), constrained.stream(llm, STORY, lark="start: /[ab]{4}/ no\nno: no")
        with pytest.raises(EngineError, match="grammar could not be followed to its end"):
            doomed.result()
        assert free.result() == want and llm.healthy
        pocket.assert_idle(llm)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real card")
def test_masks_and_drafts_reach_a_second_device(monkeypatch):
    monkeypatch.setattr(native, "backend_for", lambda *given: backend.reference_backend(*given, ""))
    options = {"device": "cuda", "loras": {}, "max_batch": 2, "speculation": 2, "draft_model": POCKET / "fp16"}
    with second_device.installed(monkeypatch), pocket.load("fp16", **options) as llm:
        done = constrained.stream(llm, [1, 5], lark='start: "🦙" /[0-9]{2}/', logprobs=1).result()
    assert re.fullmatch("🦙[0-9]{2}", done.text) and done.steps < done.completion_tokens


@pytest.mark.slow
def test_through_the_triton_kernels_and_their_graphs(device, monkeypatch, tmp_path):
    model = write_model(tmp_path, Shape(hidden=128, inner=128, layers=1, heads=2, kv_heads=1, vocabulary=128), "gptq")
    if device == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton's interpreter is off when there is a card")
        recorded_graphs.install(monkeypatch)
        checks.shorten(monkeypatch)
        monkeypatch.setattr(native, "backend_for", lambda *of: replace(backend.triton_backend(*of), capturable=True))
    settings = {"seed": 2, "max_new_tokens": 6, "logprobs": 1, "logit_bias": {5: 40, 7: 20, 2: -100}}
    woken = {"lark": "start: <[5]> (<[6]> <[7-8]>)+", "triggers": (Trigger(5),), **settings}
    with LLM(model, device=device, max_batch=2, max_seq_len=64, speculation=1, lora_memory=0) as llm:
        llm._runtime.runs_ahead = True
        monkeypatch.setattr(torch.cuda, "CUDAGraph", None)  # no more are made
        streams = [constrained.stream(llm, [5, 6, 7, 6], **woken), llm.stream([9], **settings)]
        held, free = (stream.result() for stream in streams)
    assert held.token_ids == [5, 6, 7, 6, 7, 6] and held.steps < 6
    assert free.token_ids == [5] * 6
