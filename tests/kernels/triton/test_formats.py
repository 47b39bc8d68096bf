"""Whole models in each format, through the GPU's kernels and the CPU's."""

import pytest
import torch
from safetensors.torch import load_file
from support import pocket, small_models
from support.small_models import LIBRARY, LIBRARY_IDS

from bench.engines import in_transformers
from bench.synthetic import QUANTIZATION_CONFIGS, Shape, write_model
from cogmill import LLM
from cogmill.kernels import backend
from cogmill.runtimes import native

MIXTURE = Shape(hidden=128, inner=96, layers=1, heads=1, kv_heads=1, vocabulary=128, experts=3, top_k=2)


@pytest.mark.parametrize(
    ("model", "lora"), [("awq-4bit", None), ("ct-w4a16", "lora-pirate"), ("fp8-dynamic", "lora-pirate")]
)
def test_real_checkpoints(gpu, monkeypatch, model, lora):
    monkeypatch.setattr(native, "backend_for", backend.triton_backend)
    ids, want = pocket.expected(model, lora)
    with pocket.load(model, device=gpu.type, max_batch=1, speculation="off") as llm:
        assert pocket.error(llm.logits(ids[:4], lora), want[:4]) < 0.01


@pytest.mark.parametrize(
    "name", ["bnb-nf4-nested", "bnb-fp4", "ct-mxfp4", "ct-w8a8-fp8-cache", "modelopt-nvfp4-fp8-cache"]
)
def test_small_models_that_their_libraries_wrote(gpu, monkeypatch, tmp_path, name):
    monkeypatch.setattr(native, "backend_for", backend.triton_backend)
    folder, want = small_models.from_library(name, tmp_path), load_file(LIBRARY / f"{name}.safetensors")
    with LLM(folder, loras={"lora": LIBRARY / "lora"}, device=gpu.type, max_batch=1, speculation="off") as llm:
        for lora in (None, "lora"):
            assert pocket.error(llm.logits(LIBRARY_IDS[:4], lora), want[lora or "base"][:4]) < 0.005


@pytest.mark.parametrize(
    ("kernels", "layout"),
    [("triton", "compressed-tensors"), ("triton", "fp8"), *(("cpu", each) for each in (*QUANTIZATION_CONFIGS, "exl2"))],
)
def test_a_mixture_in_prefill_and_in_decode(gpu, monkeypatch, tmp_path, layout, kernels):
    folder, ids = write_model(tmp_path, MIXTURE, layout), [5, 70, 99]

    def louder(tensors):  # so that the experts make up much of the logits
        tensors["model.layers.0.post_attention_layernorm.weight"] *= 4

    pocket.edit_tensors(folder, louder)
    if kernels == "triton":
        monkeypatch.setattr(native, "backend_for", backend.triton_backend)
    with LLM(folder, device=gpu.type if kernels == "triton" else "cpu", max_batch=1, speculation="off") as llm:
        logits, done = llm.logits(ids), llm.generate(ids[:1], seed=0, min_new_tokens=2, max_new_tokens=2, logprobs=5)
    with torch.no_grad():
        oracle = in_transformers(folder, [folder / "model.safetensors"], torch.float32)
        want, decoded = oracle(torch.tensor([ids, [ids[0], *done.token_ids]])).logits
    assert pocket.error(logits, want) < 0.01
    top = done.logprobs[1].top
    assert pocket.error(torch.tensor([t.logprob for t in top]), decoded[1].log_softmax(0)[[t.id for t in top]]) < 0.01
