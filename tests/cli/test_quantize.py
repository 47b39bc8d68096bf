"""`cogmill quantize`. The real quantizer has pins of its own, so its test installs it, and runs on request."""

import json
import re
import sys

import pytest
from support import pocket

from cogmill import LLM
from cogmill.quantize import calibration, run

MODEL = pocket.POCKET / "fp16"
FEW = ["--samples", 8, "--sample-tokens", 48, "--device", "cpu"]


@pytest.mark.installs
@pytest.mark.parametrize("lora", [None, "lora-pirate"])
def test_the_folder_answers_as_the_original_does(cogmill, tmp_path, lora):
    merged = ["--lora", pocket.LORAS[lora]] if lora else []
    status, out, _ = cogmill("quantize", MODEL, "-o", "out", "--bits", 8, *merged, "--samples", 32, "--device", "cpu")
    assert status == 0 and float(re.search(r"Mean KL divergence +(\S+)", out)[1]) < 0.01
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    with LLM(tmp_path / "out", device="cpu") as llm:
        assert llm.generate(pocket.HELLO, **pocket.GREEDY).text == pocket.ANSWERS[pocket.HELLO][lora or "base"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([pocket.POCKET / "gptq-4bit"], "is quantized already"),
        ([pocket.POCKET / "gguf"], "is a GGUF file"),
        ([MODEL, "--bits", 5], "bits"),
        ([MODEL, "--group-size", 48], "group_size"),
        ([MODEL, "--lora", MODEL], "is a model, and not an adapter"),
        ([MODEL, "--calibration", "bad.jsonl"], "bad.jsonl, line 3 should be an object"),
        ([MODEL, "--calibration", "short.txt"], "gives 0 samples of up to 48 tokens"),
    ],
)
def test_a_mistake_is_named_before_anything_is_installed_or_written(cogmill, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr(run, "quantizer_python", None)
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n\n{"prompt": "b"}')
    (tmp_path / "short.txt").write_text("Too short.")
    status, _, errors = cogmill("quantize", *arguments, "-o", "out", *FEW)
    assert status == 2 and message in errors and not (tmp_path / "out").exists()


def test_a_folder_that_exists_is_left_alone(cogmill, tmp_path):
    (tmp_path / "out").mkdir()
    status, _, errors = cogmill("quantize", MODEL, "-o", "out")
    assert status == 2 and "exists already" in errors


def test_a_quantizer_that_fails_leaves_its_log_and_no_folder(cogmill, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "quantizer_python", lambda options: sys.executable)
    monkeypatch.setattr(run.gptqmodel_script, "__file__", "missing.py")
    status, _, errors = cogmill("quantize", MODEL, "-o", "out", *FEW)
    assert status == 1 and "nothing was written" in errors
    assert [path.name for path in tmp_path.iterdir()] == [".out.log"]


def test_a_training_set_is_read_through_the_chat_template(llm, tmp_path):
    rows = [{"messages": [{"role": "user", "content": f"Tell me story {n}. " * 3}]} for n in range(3)]
    (file := tmp_path / "train.JSONL").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    samples = calibration.samples_from(llm, None, calibration.read_documents(file), 8, 128)
    assert sorted(samples) == sorted(llm.tokenize(row["messages"]) for row in rows)
