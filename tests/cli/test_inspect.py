"""`cogmill inspect` on the newer families, the 8-bit cache and adapters' memory."""

import re

import pytest
from support import families, pocket, sparse_models

from cogmill import LLM
from cogmill.kernels.lora_layout import UNIT


def mebibytes(report, what):
    return float(re.search(rf"([\d.]+) MiB of {what}", report)[1])


@pytest.mark.parametrize(
    ("case", "lines"),
    [
        ("multimodal", "unquantized, gemma3, 2 layers.*linear RoPE"),
        ("phi4-mini", "unquantized, phi3, 2 layers.*longrope RoPE"),
        ("qwen2moe", "qwen2moe, 2 layers.*Experts +2 of 5 for each token, and a shared one"),
    ],
)
def test_the_newer_families(cogmill, tmp_path, case, lines):
    folder = tmp_path / "model"
    families.write_multimodal(folder) if case == "multimodal" else families.write(folder, case)
    families.adapted(folder, tmp_path / "loras/it")
    status, out, _ = cogmill("inspect", folder, "--device", "cpu")
    assert status == 0 and re.search(f"Runtime +native.*{lines}.*Adapter it +fits", out, re.DOTALL)


def test_the_cache_and_the_adapters_take_what_it_says(cogmill, tmp_path):
    model, flags = pocket.POCKET / "gptq-4bit", ["--device", "cpu", "--max-seq-len", 8192]
    families.adapted(pocket.POCKET / "fp16", tmp_path / "loras/wide", r=200)
    out = cogmill("inspect", model, *flags, "--cache-bits", 8)[1]
    with LLM(model, loras={"wide": tmp_path / "loras/wide"}, device="cpu", max_seq_len=8192, cache_bits=8) as llm:
        cache, pool = llm._runtime.runner.forward.bytes_per_token * 8192, llm._runtime.pool
        (adapter,) = pool.occupied
        assert mebibytes(out, "cache") == round(cache / 2**20, 1)
        assert mebibytes(out, "adapters") == pytest.approx(pool.size * UNIT / 2**20, abs=0.06)
        assert float(re.search(r"fits, ([\d.]+) MiB", out)[1]) == pytest.approx(adapter.size * UNIT / 2**20, abs=0.06)
    assert mebibytes(out, "cache") < 0.55 * mebibytes(cogmill("inspect", model, *flags)[1], "cache")

    status, out, _ = cogmill("inspect", model, *flags, "--lora-memory", 1)
    assert status == 1 and mebibytes(out, "adapters") == 1
    assert re.search("wide +does not fit.*MiB, which is more than lora_memory=1", out, re.DOTALL)


def test_inspect_shows_the_placement_with_no_card(cogmill, tmp_path):
    large = sparse_models.llama_70b(tmp_path)
    status, out, _ = cogmill("inspect", large, "--gpu-split", "23,23")
    first = re.search(r"cuda:0 +layers 0 to (\d+), the embedding and the head: 1\d.\d GiB", out)
    assert status == 0 and first and re.search(rf"cuda:1 +layers {int(first[1]) + 1} to 79", out)
    assert 8192 < int(re.search(r"Context that fits +([\d,]+)", out)[1].replace(",", "")) < 32768
    status, out, _ = cogmill("inspect", large, "--gpu-split", "23,11")
    assert status == 1 and re.search("Fault +the model does not fit.*gpu_layers=", out)
    status, out, _ = cogmill("inspect", large, "--gpu-split", "23,23", "--max-seq-len", 65536)
    assert status == 1 and "max_seq_len=65536 does not fit" in out
    status, out, _ = cogmill("inspect", large, "--gpu-split", "23", "--gpu-layers", 40, "--max-seq-len", 512)
    assert re.search(r"cuda:0 +layers 0 to 39.*\ncpu +layers 40 to 79", out)


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (["--draft-model", "./nowhere"], "nowhere"),
        (["--cache-tokens", 64, "--max-seq-len", 128], "cache_tokens=64 is less than max_seq_len=128"),
    ],
)
def test_options_that_would_fail_the_load_are_faults(cogmill, flags, fault):
    status, out, _ = cogmill("inspect", pocket.POCKET / "fp16", "--device", "cpu", *flags)
    assert status == 1 and re.search(f"Fault .*{fault}", out)


def test_a_small_cache_limits_the_context_and_a_draft_model_takes_memory(cogmill):
    command = "inspect", pocket.POCKET / "fp16", "--device", "cpu"
    assert re.search("Context that fits +64 tokens", cogmill(*command, "--cache-tokens", 64)[1])
    alone, both = cogmill(*command)[1], cogmill(*command, "--draft-model", pocket.POCKET / "fp16")[1]
    assert "Context that fits" not in alone
    for what in ("weights", "cache"):
        assert mebibytes(both, what) == pytest.approx(2 * mebibytes(alone, what), abs=0.11)
