"""The families beyond Llama's and the 8-bit cache on the CUDA path: its layouts, types, kernels and graphs."""

import contextlib
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import checks, families, oracle, recorded_graphs, second_device

from cogmill import LLM
from cogmill.kernels import backend
from cogmill.kernels.card import card_of
from cogmill.kernels.triton import flash
from cogmill.kernels.triton.launch import Launcher
from cogmill.kernels.tuning import UNTUNED
from cogmill.model.checks import kernels as kernel_check
from cogmill.runtimes import native

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
SMALL = {"max_batch": 1, "speculation": "off", "max_seq_len": 64}
# Between them, these take every path of the others.
INTERPRETED = (
    "gemma2",
    "gemma3",
    "phi4-mini",
    "qwen35moe",
    "gemma4",
    "gemma4, experts, head size 512",
    "gptoss",
    "ministral3",
)


def use_kernels(monkeypatch, case, **changes):
    """A prompt with a soft cap or sinks needs no library, so the interpreter can run its kernel too."""
    launch = Launcher(card_of(torch.device("cuda" if torch.cuda.is_available() else "cpu")), UNTUNED)
    capped = {"prefill_attention": partial(flash.PrefillAttention, launch)} if case in ("gemma2", "gptoss") else {}
    monkeypatch.setattr(native, "backend_for", lambda *of: replace(backend.triton_backend(*of), **capped, **changes))


@pytest.mark.parametrize("case", families.CASES)
def test_prompts_and_steps_match_transformers_and_peft(gpu, monkeypatch, tmp_path, case):
    if gpu.type == "cpu" and case not in INTERPRETED:
        pytest.skip("the interpreter is slow")
    use_kernels(monkeypatch, case)
    base, ids = families.write(tmp_path / "base", case), oracle.random_ids(5)
    adapted = families.adapted(tmp_path / "base", tmp_path / "lora")
    with LLM(tmp_path / "base", loras={"it": tmp_path / "lora"}, device=gpu.type, **SMALL) as llm:
        assert (llm._runtime.runner.forward.backend.dtype == torch.bfloat16) == case.startswith(("gemma", "gptoss"))
        errors = families.errors(llm, base, ids, steps=1) + families.errors(llm, adapted, ids, "it", steps=1)
    assert max(errors) < 0.01 and not llm.kernel_faults


FEW_LAYERS = pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gemma3", {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "final_logit_softcapping": 3.0}),
        ("qwen2moe", {"num_hidden_layers": 1}),
        ("qwen35", {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}),
    ],
)


@FEW_LAYERS
def test_graphs_change_no_bit(gpu, monkeypatch, tmp_path, case, changes):
    families.write(tmp_path, case, **changes)
    if gpu.type == "cpu":
        recorded_graphs.install(monkeypatch)
        checks.shorten(monkeypatch, (3,))
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))

    def answer(capturable):
        use_kernels(monkeypatch, case, capturable=capturable)
        with LLM(tmp_path, device=gpu.type, cache_bits=8, lora_memory=0, **SMALL) as llm:
            return llm.generate([7, 300], seed=1, min_new_tokens=2, max_new_tokens=2, logprobs=5)

    assert answer(False) == answer(True) and len(replays) >= 3


@FEW_LAYERS
def test_the_check_at_start_passes_the_kernels_and_finds_a_wrong_mixture(
    gpu, monkeypatch, tmp_path, caplog, case, changes
):
    """In the interpreter it runs on a pretend card, which also finds tensors on the wrong device."""
    families.write(tmp_path, case, **changes)
    checks.forget_verdicts(monkeypatch, tmp_path)
    right = backend.triton_backend(gpu, torch.half).prefill
    wrong = replace(right, mix=lambda x, logits, *rest: right.mix(x, -logits, *rest))
    use_kernels(monkeypatch, case, capturable=False, prefill=wrong, rebuild=None)
    if gpu.type == "cpu":
        checks.shorten(monkeypatch, (2,))
        monkeypatch.setattr(kernel_check, "_exercise_sampler", lambda *_, drafts: None)
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    with (
        second_device.installed(monkeypatch) if gpu.type == "cpu" else contextlib.nullcontext(),
        LLM(tmp_path, device="cuda", cache_bits=8, lora_memory=0, **SMALL) as llm,
    ):
        assert list(llm.kernel_faults) == ["prefill.mix"] * (case == "qwen2moe") and "replay" not in caplog.text
        assert llm.logits([7]).isfinite().all()
