"""The 8-bit KV cache: what it costs in accuracy, and what it gains in room."""

import pytest
import torch
from support import families, oracle, pocket

from cogmill import LLM
from cogmill.compare import Side, compare
from cogmill.formats.config.model import read_config
from cogmill.model.layers.loading import LayerReader
from cogmill.model.memory import MemoryPlan, Part, Room
from cogmill.options import LoadOptions


@pytest.mark.parametrize("lora", [None, "lora-pirate"])
def test_logits_stay_within_a_percent(llm, device, lora):
    ids, want = pocket.expected("gptq-4bit", lora)
    with pocket.load("gptq-4bit", device=device, cache_bits=8) as narrow:
        got = narrow.logits(ids, lora)
        answer = narrow.generate(pocket.HELLO, **pocket.GREEDY, lora=lora)
    assert pocket.error(got, want) < 0.01 and not torch.equal(got, llm.logits(ids, lora))
    assert answer.text == pocket.ANSWERS[pocket.HELLO][lora or "base"]


def test_perplexity_rises_by_under_a_percent():
    text = "".join(prompt + answers["base"] for prompt, answers in pocket.ANSWERS.items())
    a, b = (Side({"model": pocket.POCKET / "fp16", "device": "cpu", "cache_bits": bits}) for bits in (16, 8))
    wide, narrow = compare(a, b, [text], 200, 512).perplexities
    assert wide != narrow < 1.01 * wide


def test_keys_with_a_large_bias_in_their_slowest_channels(tmp_path, monkeypatch, device):
    def enlarge(tensors):
        for layer in range(2):
            tensors[f"model.layers.{layer}.self_attn.k_proj.bias"][[11, 22, 47]] = 200

    oracle.random_model(tmp_path, "Qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    ids = oracle.random_ids(40)

    def error():
        with LLM(tmp_path, device=device, cache_bits=8, speculation="off") as llm:
            return max(families.errors(llm, oracle.load(tmp_path), ids))

    usual = error()
    pocket.edit_tensors(tmp_path, enlarge)
    assert error() < 1.5 * usual
    monkeypatch.setattr(LayerReader, "_key_offset", lambda *_: None)
    assert error() > 10 * usual, "this bias should be one that matters"


def test_nearly_twice_the_context_fits(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    config = read_config(tmp_path)
    rooms = [Room(torch.device("cuda"), 2**33, [Part(config, torch.half, range(config.layers))])]
    wide, narrow = (MemoryPlan(rooms, 2**20, LoadOptions(cache_bits=bits)).capacity().context for bits in (16, 8))
    assert 1.8 < narrow / wide < 2
