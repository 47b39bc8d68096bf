"""Adapters at start: their chat templates, and what a damaged one does to the rest."""

import subprocess
import sys

import pytest
import torch
from support import pocket
from support.pocket import ANSWERS, GREEDY, HELLO, POCKET

from cogmill import LLM, InputError, ModelError
from cogmill.inputs.translate import translate
from cogmill.options import options_from_environment

DAMAGE = {
    "cut short": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"\xff" * 8 + b"{"),
    "another rank": lambda folder: pocket.edit_json(folder / "adapter_config.json", r=3),
    "not finite": lambda folder: pocket.edit_tensors(folder, lambda all: {k: t * torch.nan for k, t in all.items()}),
    "a bad template": lambda folder: (folder / "tokenizer_config.json").write_text('{"chat_template": 5}'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_adapter_in_the_folder_fails_only_its_own_requests(tmp_path, caplog, damage):
    DAMAGE[damage](broken := pocket.copy("lora-pirate", tmp_path))
    pocket.copy("lora-robot", tmp_path)
    with LLM(**options_from_environment({"model": POCKET / "fp16", "loras": str(tmp_path)})) as llm:
        assert list(llm.loras) == ["lora-robot"] and "'lora-pirate' is left out" in caplog.text
        assert llm.generate(HELLO, **GREEDY, lora="lora-robot").text == ANSWERS[HELLO]["lora-robot"]
        with pytest.raises(InputError, match=f"could not be loaded: {broken}"):
            llm.generate(HELLO, lora="lora-pirate")
        with pytest.raises(InputError, match="exactly one adapter"):  # it might have meant the damaged one
            translate(llm, {"prompt": HELLO, "use_lora": True})
    with pytest.raises(ModelError, match=str(broken)):
        pocket.load("fp16", loras={"pirate": broken})


def test_an_adapter_with_fewer_rows_than_the_tokenizer_is_refused(tmp_path):
    head = {"base_model.model.lm_head.weight": torch.zeros(600, 256)}
    pocket.edit_tensors(folder := pocket.copy("lora-pirate", tmp_path), lambda tensors: tensors | head)
    with pytest.raises(ModelError, match="rows for 600 tokens, and the tokenizer has 640"):
        pocket.load("fp16", loras={"other": folder})


@pytest.mark.parametrize("runtime", ["native", "llamacpp"])
def test_a_gguf_model_goes_on_without_one_too(tmp_path, runtime):
    whole = (POCKET / "gguf/lora-pirate.gguf").read_bytes()
    (tmp_path / "a.gguf").write_bytes(whole[:999])
    (tmp_path / "b.gguf").write_bytes(whole)
    with LLM(**options_from_environment({"model": POCKET / "gguf", "loras": str(tmp_path), "runtime": runtime})) as llm:
        assert list(llm.lora_errors) == ["a"]
        assert llm.generate(HELLO, **GREEDY, lora="b").text == ANSWERS[HELLO]["lora-pirate"]


def test_a_plain_adapter_brings_its_own_chat_template(tmp_path):
    (pocket.copy("lora-pirate", tmp_path) / "chat_template.jinja").write_text("Ahoy {{ messages[0].content }}")
    with pocket.load("fp16", loras={"own": tmp_path / "lora-pirate"}) as llm:
        chat = [{"role": "user", "content": "there"}]
        assert llm.tokenize(chat, "own") == llm.tokenize("Ahoy there") != llm.tokenize(chat)


def test_a_cache_past_a_cap_on_memory_is_refused_by_name():
    script = """
import resource, sys, psutil, cogmill.llm, cogmill.runtimes.native
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
for fits_by_the_plan in (False, True):
    if fits_by_the_plan:
        cogmill.hardware.free_memory = lambda device: 2**40
    try:
        cogmill.LLM(sys.argv[1], device="cpu", cache_tokens=4_000_000, threads=1)
    except cogmill.CogmillError as error:
        print(type(error).__name__, "cache_tokens=4000000" in str(error))
"""
    done = subprocess.run([sys.executable, "-c", script, POCKET / "fp16"], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["InputError", "True", "ModelError", "True"]
