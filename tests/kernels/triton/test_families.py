"""Gemma, Phi, the mixtures and the 8-bit cache on the CUDA path: its layouts, types, kernels and graphs."""

from dataclasses import replace

import pytest
import torch
from support import families, oracle

from cogmill import LLM
from cogmill.kernels import backend
from cogmill.kernels.triton import flash
from cogmill.runtimes import native

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"max_batch": 1, "speculation": "off"}


def kernels(case, **changes):
    """A prompt with a soft cap needs no library, so the interpreter can run its kernel too."""
    capped = {"prefill_attention": flash.PrefillAttention} if case == "gemma2" else {}
    return lambda *of: replace(backend.triton_backend(*of), **capped, **changes)


@pytest.mark.parametrize("case", families.CASES)
def test_prompts_and_steps_match_transformers_and_peft(gpu, monkeypatch, tmp_path, case):
    monkeypatch.setattr(native, "backend_for", kernels(case))
    base, ids = families.write(tmp_path / "base", case), oracle.random_ids(17 if case == "phi4-mini" else 12)
    adapted = families.adapted(tmp_path / "base", tmp_path / "lora")
    with LLM(tmp_path / "base", loras={"it": tmp_path / "lora"}, device=gpu.type, **SMALL) as llm:
        assert (llm._runtime._runner.forward.backend.dtype == torch.bfloat16) == case.startswith("gemma")
        errors = families.errors(llm, base, ids, steps=1) + families.errors(llm, adapted, ids, "it", steps=1)
    print(case, errors)
    assert max(errors) < 0.01
