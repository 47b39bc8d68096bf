"""Kernels that are wrong, or do not compile, give way to their references."""

import contextlib
from dataclasses import replace

import pytest
import torch
from support import checks, families, pocket, second_device

from bench.synthetic import Shape, write_adapter, write_model
from cogmill import LLM
from cogmill.kernels import backend, card, variants
from cogmill.runtimes import native

pytestmark = pytest.mark.slow
REFERENCE = backend.reference_backend(torch.device("cpu"), torch.half, "")
OPERATIONS = variants.operations_of(REFERENCE)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    checks.forget_verdicts(monkeypatch, tmp_path)


@pytest.fixture
def few_rows(monkeypatch):
    checks.shorten(monkeypatch)


def load_with(monkeypatch, **operations):
    subject = replace(variants.with_operations(REFERENCE, operations), needs_check=True)
    monkeypatch.setattr(native, "backend_for", lambda *_: subject)
    return pocket.load("fp16", max_batch=2, speculation=1)


def spoilt(name):
    """The operation, wrong in the last row of any batch that has several."""
    operation = OPERATIONS[name]

    def spoil(call, *arguments):
        result = call(*arguments)
        rows = result[0] if name.endswith(("multiply", "lora", "mix")) else result
        if len(rows) > 1:
            rows[-1] += 1 if name.startswith("sampler") else 0.05 * rows[-1].roll(1)
        return result

    if name.endswith("attention"):
        return lambda *step: lambda *arguments: spoil(operation(*step), *arguments)
    return lambda *arguments: spoil(operation, *arguments)


OF_OTHER_FAMILIES = ("mix", "add_expert_lora", "weigh", "delta_net")
USED = [
    name
    for name in OPERATIONS
    if not name.startswith(("head", "sampler")) and not name.endswith(("embed", *OF_OTHER_FAMILIES))
]


@pytest.mark.parametrize("operation", OF_OTHER_FAMILIES)
def test_a_wrong_operation_of_a_hybrid_mixture_is_found(monkeypatch, few_rows, tmp_path, operation):
    families.write(tmp_path / "model", "qwen35moe")
    subject = variants.with_operations(REFERENCE, {(name := f"decode.{operation}"): spoilt(name)})
    monkeypatch.setattr(native, "backend_for", lambda *_: replace(subject, needs_check=True))
    with LLM(tmp_path / "model", device="cpu", max_batch=2, speculation=1) as llm:
        assert list(llm.kernel_faults) == [name]


@pytest.mark.parametrize("name", [*USED, "head.multiply", "sampler.draw", "sampler.draw_and_commit"])
def test_a_wrong_operation_is_found_and_replaced(monkeypatch, caplog, few_rows, name):
    ids, want = pocket.expected("fp16", "lora-pirate")
    with load_with(monkeypatch, **{name: spoilt(name)}) as llm:
        assert list(llm.kernel_faults) == [name] and f"kernel for {name} fails" in caplog.text
        assert variants.operations_of(llm._runtime.runner.forward.backend) == OPERATIONS
        assert pocket.error(llm.logits(ids, "lora-pirate"), want) < 0.01


def test_a_verdict_is_remembered_for_its_card_and_kernels(monkeypatch, few_rows):
    def faults(**operations):
        with load_with(monkeypatch, **operations) as llm:
            return list(llm.kernel_faults)

    assert faults(**{"decode.gate": spoilt("decode.gate")}) == faults() == ["decode.gate"]
    monkeypatch.setattr(card, "HOST", replace(card.HOST, driver=99))
    assert faults() == []


def test_a_compile_error_is_logged_and_tried_again_at_the_next_start(monkeypatch, caplog, few_rows):
    def fail(*_):
        raise RuntimeError("at 3:4\nno such instruction")

    with load_with(monkeypatch, **{"decode.multiply": fail}) as llm:
        assert llm.generate(pocket.HELLO, **pocket.GREEDY, max_new_tokens=3).text == " I am a"
        assert "RuntimeError: no such instruction" in caplog.text
    with load_with(monkeypatch) as llm:
        assert not llm.kernel_faults


def test_a_product_that_rounds_by_the_batch_is_kept_with_a_warning(monkeypatch, caplog, few_rows):
    def unsteady(x, *rest):
        return OPERATIONS["decode.multiply"](x, *rest) * (1 + 1e-6 * len(x))

    with load_with(monkeypatch, **{"decode.multiply": unsteady}) as llm:
        assert "decode.multiply is not steady" in caplog.text
        assert list(llm.kernel_faults) == ["drafts"]  # which would change tokens


def test_kernels_that_are_right_alone_and_wrong_together_give_way(monkeypatch, caplog, few_rows):
    """This one is right when a call of its kind is first compared, and wrong in the second layer."""
    weights = []

    def forgetful(x, weight, bias):
        if not any(weight is other for other in weights):
            weights.append(weight)
        return OPERATIONS["decode.multiply"](x, weight, bias) * (1 if any(weight is w for w in weights[:4]) else 1.2)

    ids, want = pocket.expected("fp16")
    with load_with(monkeypatch, **{"decode.multiply": forgetful}) as llm:
        assert list(llm.kernel_faults) == ["layers"] and "fail together" in caplog.text
        assert variants.operations_of(llm._runtime.runner.forward.backend) == OPERATIONS
        assert pocket.error(llm.logits(ids), want) < 0.01


@pytest.mark.parametrize("layout", ["gptq", "exl2"])
def test_the_real_kernels_pass(device, monkeypatch, request, tmp_path, caplog, layout):
    """On a card, or in the interpreter on a pretend one."""
    model = write_model(tmp_path / "model", Shape(128, 256, 1, 2, 1, 512), layout)
    loras = {"lora": write_adapter(tmp_path / "lora", model, 8)} if layout == "gptq" else {}
    card = contextlib.nullcontext()
    if device == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton's interpreter is off when there is a card")
        request.getfixturevalue("few_rows")
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
        monkeypatch.setattr(native, "backend_for", lambda *of: replace(backend.triton_backend(*of), capturable=False))
        card = second_device.installed(monkeypatch)
    with (
        card,
        LLM(
            model,
            loras=loras,
            device="cuda",
            **{"max_batch": 1, "speculation": 1} if device == "cpu" else {},
            max_seq_len=64,
        ) as llm,
    ):
        assert not llm.kernel_faults and "replay" not in caplog.text
    assert len(list(tmp_path.glob("cache/checks/*.json"))) == 2
