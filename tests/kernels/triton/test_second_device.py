"""The CUDA path keeps its tensors on the card, as far as a CPU can show it."""

from dataclasses import replace

import pytest
import torch
from support import pocket, second_device
from support.second_device import CARD, WrongDeviceError
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from cogmill.kernels import backend
from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.ops import Scoring, Span
from cogmill.kernels.reference import attention
from cogmill.runtimes import native

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real card")


@pytest.fixture(autouse=True)
def _pretend(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    with second_device.installed(monkeypatch):
        yield


def test_the_pretend_card_refuses_what_a_real_one_would():
    there, here = torch.ones(1, 1, 2, device=CARD), torch.ones(1, 1, 2)
    for mistake in (
        lambda: there * 2 + here,
        there.numpy,
        lambda: here[there.long() - 1],
        lambda: backend.triton_backend(CARD, torch.half).decode.gate(here, 1, torch.half),
    ):
        with pytest.raises(WrongDeviceError):
            mistake()
    assert (there + here.to(CARD)).cpu().numpy().sum() == 4


@pytest.mark.parametrize(
    ("model", "make"),
    [
        ("gptq-4bit", lambda *given: replace(backend.triton_backend(*given), capturable=False, needs_check=False)),
        *((model, lambda *given: backend.reference_backend(*given, "")) for model in ("fp16", "exl2-2.8bpw")),
    ],
)
def test_a_model_loads_and_answers(monkeypatch, model, make):
    monkeypatch.setattr(native, "backend_for", make)
    ids, want = pocket.expected(model, "lora-pirate")
    draft = None if model == "gptq-4bit" else pocket.POCKET / "fp16"
    with pocket.load(model, device="cuda", max_batch=2, speculation=1, draft_model=draft) as llm:
        assert pocket.error(llm.logits(ids[:4], "lora-pirate"), want[:4]) < 0.01
        done = llm.generate(ids[:3], max_new_tokens=3, logprobs=2, echo=True, logit_bias={5: 1}, lora="lora-robot")
    assert len(done.logprobs) == 6


class TF32(TorchDispatchMode):
    """As where a process allows it: a product's float32 operands keep ten bits of their mantissas."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.bmm.default:
            args = [(x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32) for x in args]
        return operation(*args, **kwargs or {})


def test_a_prompts_reference_attention_stays_right_under_tf32():
    """Or the check at start would blame flash attention. Qwen2's first layer has biases of this size."""
    queries, data = torch.randn(PAGE, 4, 128), torch.randn(PAGE, 2, 2, 128)
    queries[..., 63] += 50
    data[:, 0, :, 63] += 300

    def attend(device):
        made = attention.PrefillAttention([Span(0, PAGE, [0])], device)
        return made(queries.half().to(device), KVCache(data.half().to(device)), Scoring(128**-0.5), None).cpu()

    want = attend(second_device.HOST)
    with sdpa_kernel(SDPBackend.MATH), TF32():  # which a card picks for float32 with grouped heads
        assert pocket.error(attend(CARD), want) < 1e-3


@pytest.mark.slow
def test_a_stage_of_triton_and_one_of_c_are_right_and_replay(monkeypatch):
    def make(device, dtype):
        if device.type == "cpu":
            return backend.cpu_backend()
        return replace(backend.triton_backend(device, dtype), capturable=False, needs_check=False)

    monkeypatch.setattr(native, "backend_for", make)
    (ids, want), settings = pocket.expected("gptq-4bit", "lora-pirate"), {"seed": 1, "max_new_tokens": 3, "logprobs": 2}
    with pocket.load("gptq-4bit", device="cuda", gpu_layers=1, max_batch=2, speculation=1) as llm:
        assert pocket.error(llm.logits(ids[:4], "lora-pirate"), want[:4]) < 0.01
        alone = llm.generate(ids[:3], lora="lora-pirate", **settings)
        with pocket.paused(llm):
            streams = [llm.stream(ids[:3], lora=lora, **settings) for lora in ("lora-robot", "lora-pirate")]
        assert streams[1].result().logprobs == alone.logprobs
