"""Splitting a model by layers changes no bit."""

from dataclasses import replace

import pytest
import torch
from support import checks, families, pocket, recorded_graphs, stages

from cogmill import LLM
from cogmill.formats.config.model import read_config
from cogmill.runtimes import native

SAMPLED = {"seed": 3, "temperature": 1, "min_new_tokens": 12, "max_new_tokens": 12, "logprobs": 2}
LAYERS = read_config(pocket.POCKET / "fp16").layers


def answers(llm, loras, length=70):
    """Thrice, so that a later round finds its prefixes cached. The prompts repeat, which gives drafts."""
    prompts = [([5, 9, 7, 11 + n] * 40)[: length // (n + 1)] for n in range(len(loras))]
    found = []
    for settings in (SAMPLED | {"echo": True}, SAMPLED, SAMPLED | {"temperature": 0}):
        streams = [llm.stream(prompt, lora=lora, **settings) for prompt, lora in zip(prompts, loras, strict=True)]
        found += [(done.token_ids, done.logprobs) for done in (stream.result() for stream in streams)]
    pocket.assert_idle(llm)
    return found


@pytest.mark.parametrize("model", ["gptq-4bit", "exl2-2.8bpw"])
@pytest.mark.parametrize("cuts", [(1, LAYERS), (1, LAYERS - 1, LAYERS)])
def test_two_and_three_stages_give_the_bits_of_one(monkeypatch, model, cuts):
    def run():
        with pocket.load(model, loras={"pirate": pocket.LORAS["lora-pirate"]}, speculation=3) as llm:
            llm.add_lora("robot", pocket.LORAS["lora-robot"])
            found = answers(llm, [None, "pirate", "robot"])
            assert llm.stats.reused_tokens and llm.stats.accepted_tokens
            return found, llm.generate(pocket.HELLO, regex="[a-z]{9}", seed=1, lora="robot").text

    whole = run()
    stages.cut(monkeypatch, *dict.fromkeys(cuts))
    assert run() == whole


@pytest.mark.parametrize("case", ["gemma2", "gemma4", "gptoss", "qwen35", "qwen3moe"])
def test_every_kind_of_layer_crosses(monkeypatch, tmp_path, case):
    torch.manual_seed(0)
    families.write(tmp_path / "model", case, **stages.LONGER_GEMMA4 if case == "gemma4" else {})
    families.adapted(tmp_path / "model", tmp_path / "lora")
    config = read_config(tmp_path / "model")

    def run():
        with LLM(tmp_path / "model", loras={"it": tmp_path / "lora"}, device="cpu", speculation=2) as llm:
            return answers(llm, [None, "it"])

    whole = run()
    stages.cut(monkeypatch, 1, config.layers)
    assert run() == whole


def test_a_draft_model_drafts_for_several_stages(monkeypatch):
    with pocket.load("fp16", speculation="off") as llm:
        want = answers(llm, [None, "lora-pirate"])
    stages.cut(monkeypatch, 1, LAYERS)
    with pocket.load("fp16", speculation=3, draft_model=pocket.POCKET / "exl2-6.5bpw") as llm:
        assert answers(llm, [None, "lora-pirate"]) == want and llm.stats.accepted_tokens


def test_adapters_take_turns_in_a_pool_that_the_stages_share(monkeypatch):
    stages.cut(monkeypatch, 1, LAYERS)
    with pocket.load("fp16", loras={}, lora_memory=1) as llm:
        for name, path in pocket.LORAS.items():
            llm.add_lora(name, path)
        for name in [*pocket.LORAS] * 2:
            text = llm.generate(pocket.HELLO, lora=name, temperature=0, max_new_tokens=64).text
            assert text == pocket.ANSWERS[pocket.HELLO][name]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the graphs are pretend ones")
def test_each_stage_is_checked_and_replays_its_own_graphs(monkeypatch, tmp_path):
    recorded_graphs.install(monkeypatch)
    checks.shorten(monkeypatch, (16,))
    checks.forget_verdicts(monkeypatch, tmp_path)

    def right(*given):
        return replace(recorded_graphs.capturable_references(*given), needs_check=True)

    def with_a_wrong_gate(*given):
        own = right(*given)
        return replace(own, prefill=replace(own.prefill, gate=lambda *of: 2 * own.prefill.gate(*of)))

    def run():
        with pocket.load("fp16", max_batch=2, speculation=1, loras={"it": pocket.LORAS["lora-pirate"]}) as llm:
            return answers(llm, [None, "it"], 12), dict(llm.kernel_faults)

    monkeypatch.setattr(native, "backend_for", right)
    whole, faults = run()
    assert not faults
    stages.cut(monkeypatch, 1, LAYERS, backends=[right, with_a_wrong_gate])
    split, faults = run()
    assert split == whole and sorted(faults) == ["prefill.gate", "prompt_graphs"]
