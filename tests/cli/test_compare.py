import re
from pathlib import Path

import pytest
import torch
from support import oracle, pocket, tool_models
from support.pocket import ANSWERS, POCKET

from cogmill.compare import Side, compare

TEXT = "".join(prompt + answers["base"] for prompt, answers in ANSWERS.items())
FP16 = POCKET / "fp16"


@pytest.fixture
def compared(cogmill):
    Path("text").write_text(TEXT, "utf-16")
    return lambda *arguments: cogmill("compare", *arguments, "--text", "text", "--tokens", 90, "--device", "cpu")


def test_the_figures_are_those_of_transformers_and_peft(llm):
    import peft

    ids = llm.tokenize(TEXT)[1:151]
    windows = [torch.tensor([[1, *ids[start : start + 99]]]) for start in (0, 99)]
    models = oracle.load(FP16), peft.PeftModel.from_pretrained(oracle.load(FP16), pocket.LORAS["lora-pirate"])
    with torch.no_grad():
        a, b = (torch.cat([model(one).logits[0, :-1] for one in windows]).log_softmax(1) for model in models)
    options = {"model": FP16, "device": "cpu"}
    found = compare(Side(options), Side(options | {"loras": pocket.LORAS}, "lora-pirate"), [TEXT], 150, 100)
    assert found.tokens == 150
    assert found.perplexities == pytest.approx(
        [(-one[range(150), ids].mean()).exp().item() for one in (a, b)], rel=2e-3
    )
    assert found.divergence == pytest.approx((a.exp() * (a - b)).sum(1).mean().item(), rel=2e-3)
    assert found.agreement == pytest.approx((a.argmax(1) == b.argmax(1)).float().mean().item()) and found.agreement < 1


def test_each_side_has_load_options_of_its_own(compared):
    status, out, _ = compared(FP16, FP16)
    assert status == 0 and re.search(r"Tokens +90\n.*\(\+0.00%\)\nMean KL divergence +0 nats\n.*100.0%", out)
    out = compared(FP16, FP16, "-b", "cache_bits=8")[1]
    assert "fp16 cache_bits=8\n" in out and 0 < float(re.search(r"(\S+) nats", out)[1]) < 0.01


def test_an_adapter_goes_on_the_model_that_is_named_or_else_on_its_own_base(compared, tmp_path):
    pocket.copy("fp16", tmp_path / "pocket")
    status, out, _ = compared(
        pocket.LORAS["lora-pirate"], pocket.LORAS["lora-pirate"], "-b", f"model={POCKET}/gptq-4bit"
    )
    assert status == 0 and re.match("A .*lora-pirate on pocket/fp16\nB .*lora-pirate on .*gptq-4bit\n", out)


def test_what_cannot_be_compared_is_refused(compared, cogmill, tmp_path):
    other = tool_models.folder("hermes", tmp_path)
    Path("text").write_text("a <think> b")
    for arguments, message in [
        ([FP16, other], "different tokens"),
        ([FP16, FP16, "--model", FP16], "base of an adapter"),
        ([FP16, FP16, "-a", "cache_bit=8"], "did you mean 'cache_bits'"),
    ]:
        status, out, err = compared(*arguments)
        assert (status, out) == (2, "") and message in err
    Path("text").write_text("")
    assert "too short" in compared(FP16, FP16)[2]
