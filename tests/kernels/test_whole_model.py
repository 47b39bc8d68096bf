"""The CUDA path end to end: the GPU's layouts, float16 and the Triton kernels, under the real engine."""

from dataclasses import replace

import pytest
import torch
from support import pocket
from support.pocket import ANSWERS, GREEDY, HELLO
from torch.utils._python_dispatch import TorchDispatchMode

from cogmill import LLM
from cogmill.engine import graphs
from cogmill.kernels import backend
from cogmill.runtimes import native


def use(monkeypatch, make):
    monkeypatch.setattr(native, "backend_for", make)


@pytest.mark.parametrize(
    ("model", "lora"), [("fp16", None), ("gptq-4bit", "lora-robot"), ("exl2-2.8bpw", "lora-pirate")]
)
def test_prompts_and_steps_through_the_kernels(gpu, monkeypatch, model, lora):
    use(monkeypatch, backend.triton_backend)
    ids, want = pocket.expected(model, lora)
    with pocket.load(model, device=gpu.type, max_batch=2) as llm:
        assert pocket.error(llm.logits(ids[:16], lora), want[:16]) < 0.01
        text = llm.generate(HELLO, **GREEDY, lora=lora, max_new_tokens=4).text
    assert len(text) > 4 and ANSWERS[HELLO][lora or "base"].startswith(text)


@pytest.mark.parametrize("model", pocket.MODELS)
def test_a_card_too_old_for_the_kernels_falls_back_to_the_twins(gpu, monkeypatch, caplog, model):
    use(monkeypatch, lambda device, dtype: backend.twin_backend(device, dtype, "the card is older than Ampere"))
    with caplog.at_level("INFO"), pocket.load(model, device=gpu.type) as llm:
        for lora in (None, *pocket.LORAS):
            ids, want = pocket.expected(model, lora)
            assert pocket.error(llm.logits(ids, lora), want) < 0.01
    assert "no flash attention, because the card is older" in caplog.text


def test_activations_as_large_as_real_models_have(gpu, monkeypatch, tmp_path):
    """One channel of the residual passes float16's range, and the input of down_proj comes near it."""

    def enlarge(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][3] *= 3000
        tensors["model.layers.0.mlp.down_proj.weight"][7, 3] = 300

    pocket.edit_tensors(folder := pocket.copy("fp16", tmp_path), enlarge)
    ids = pocket.expected("fp16")[0][:16]
    transformers = pytest.importorskip("transformers")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        want = oracle(torch.tensor([ids]), output_hidden_states=True)
    assert want.hidden_states[1].abs().max() > 65504
    use(monkeypatch, backend.triton_backend)
    with LLM(folder, device=gpu.type, max_batch=1) as llm:
        assert pocket.error(llm.logits(ids), want.logits[0]) < 0.01


class NoHostReads(TorchDispatchMode):
    """What a CUDA graph cannot hold: an operation whose result or shape the host must wait for."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags), operation
        return operation(*args, **(kwargs or {}))


def test_steps_in_the_form_of_graphs(gpu, monkeypatch):
    """With no card, a stand-in for capture: padded batches, fixed buffers, shared outputs and a step in flight."""
    if gpu.type == "cuda":
        pytest.skip("every other test on a card goes through real graphs")
    calls = []

    def capture(decode, sizes, *, adapters):
        def replay(rows, adapted):
            calls.append(rows)
            with NoHostReads():
                return decode(rows, adapted)

        return replay

    use(monkeypatch, lambda *args: replace(backend.triton_backend(*args), capturable=True))
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr("cogmill.engine.runner._WARM_UP_LENGTHS", (3,))
    with pocket.load("gptq-4bit", max_batch=4) as llm:
        llm._runtime.runs_ahead = True
        streams = {lora: llm.stream(HELLO, **GREEDY, lora=lora, max_new_tokens=4) for lora in (None, "lora-pirate")}
        for lora, stream in streams.items():
            assert ANSWERS[HELLO][lora or "base"].startswith(stream.result().text) and stream.completion_tokens == 4
    assert 4 in calls and set(calls) <= {1, 4}
