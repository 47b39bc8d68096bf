"""The CUDA path end to end: the GPU's layouts, float16 and the Triton kernels, under the real engine."""

from dataclasses import replace

import pytest
import torch
from support import checks, pocket, recorded_graphs
from support.pocket import ANSWERS, GREEDY, HELLO

from bench.synthetic import Shape, write_adapter, write_model
from cogmill import LLM
from cogmill.kernels import backend
from cogmill.model import graphs
from cogmill.runtimes import native


def use(monkeypatch, make):
    monkeypatch.setattr(native, "backend_for", make)


@pytest.mark.parametrize(
    ("model", "lora"), [("fp16", None), ("gptq-4bit", "lora-robot"), ("exl2-2.8bpw", "lora-pirate")]
)
def test_prompts_and_steps_through_the_kernels(gpu, monkeypatch, model, lora):
    use(monkeypatch, backend.triton_backend)
    ids, want = pocket.expected(model, lora)
    with pocket.load(model, device=gpu.type, max_batch=2, speculation="off") as llm:
        assert pocket.error(llm.logits(ids[:16], lora), want[:16]) < 0.01
        text = llm.generate(HELLO, **GREEDY, lora=lora, max_new_tokens=4).text
    assert len(text) > 4 and ANSWERS[HELLO][lora or "base"].startswith(text)


@pytest.mark.parametrize("model", pocket.MODELS)
def test_a_card_too_old_for_the_kernels_falls_back_to_the_references(gpu, monkeypatch, caplog, model):
    use(monkeypatch, lambda device, dtype: backend.reference_backend(device, dtype, "the card is older than Ampere"))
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
    with LLM(folder, device=gpu.type, max_batch=1, speculation="off") as llm:
        assert pocket.error(llm.logits(ids), want.logits[0]) < 0.01


@pytest.fixture
def graphed(gpu, monkeypatch):
    """The graphs that have been replayed: real ones on a card, else recordings."""
    replays = []
    if gpu.type == "cpu":
        recorded_graphs.install(monkeypatch)
        checks.shorten(monkeypatch, (4, 16))
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    return replays


def test_graphs_change_no_bit(gpu, graphed, monkeypatch, tmp_path):
    """Padded rows, shared buffers, a step in flight and a late adapter, against kernels launched one by one."""
    shape = Shape(hidden=128, inner=128, layers=2, heads=2, kv_heads=1, vocabulary=512)
    model, ids = write_model(tmp_path / "model", shape, "gptq"), list(range(300, 309))
    loras = {"lora": write_adapter(tmp_path / "lora", model, 8)}
    requests = [(ids[:3], None), (ids[2:], "lora"), (ids[5:7], None)]

    def answers(capturable):
        use(monkeypatch, lambda *args: replace(backend.triton_backend(*args), capturable=capturable))
        at_start = {} if capturable else loras
        with LLM(model, loras=at_start, device=gpu.type, max_batch=4, max_seq_len=64, speculation="off") as llm:
            llm.add_lora("lora", loras["lora"])
            llm._runtime.runs_ahead = True
            settings = {"seed": 1, "max_new_tokens": 3, "min_new_tokens": 3, "logprobs": 1, "echo": True}
            streams = [llm.stream(prompt, lora=lora, **settings) for prompt, lora in requests]
            return [stream.result() for stream in streams], llm.logits(ids[:3]).tolist()

    want = answers(False)
    assert graphed == []
    replay, sizes = graphs.DecodeGraphs.__call__, []
    monkeypatch.setattr(
        graphs.DecodeGraphs,
        "__call__",
        lambda own, rows, kinds: sizes.append((len(rows), bool(kinds))) or replay(own, rows, kinds),
    )
    assert answers(True) == want
    assert 0 < len(sizes) < len(graphed), "both decode steps and prompts should be replayed"
    if gpu.type == "cpu":  # a card may finish one request before the next arrives
        assert {(2, True), (3, True)} & set(sizes), "no padded batch was replayed"
