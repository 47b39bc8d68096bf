"""Python finds what earlier releases stored. See tests/fixtures/README.md for the files."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
import torch
from support import changed_choices, families, pocket
from support.pocket import FIXTURES, GREEDY, HELLO, POCKET

from cogmill import LLM, CacheMissError

FIRST = FIXTURES / "released"
SECOND = FIRST / "2d84c82"
OLD_DEFAULTS = {"repetition_penalty": 1.15}
CHOICES = json.loads((FIRST / "choices.json").read_text())
FROM_PYTHON = json.loads((SECOND / "python.json").read_text())


def stored_in(file, folder):
    return {"cache": shutil.copy(file, folder), "cache_only": True, **OLD_DEFAULTS}


def test_every_answer_that_the_first_release_stored_is_found(llm, tmp_path, caplog):
    stored, requests = stored_in(FIRST / "python.sqlite", tmp_path), json.loads((FIRST / "requests.json").read_text())
    answers = llm.batch([request.pop("prompt") for request in requests], requests, **stored, max_new_tokens=24)
    assert [done.token_ids for done in answers] == json.loads((FIRST / "token_ids.json").read_text())
    assert len({done.seed for done in llm.batch(["One,", "One,"], n=2, max_new_tokens=4, **stored)}) == 4
    with pocket.load("fp16", loras={}, rope_scale=2, rope_alpha=1.5, max_seq_len=700) as scaled:
        assert scaled.batch(["One,"], max_new_tokens=4, **stored)[0].completion_tokens == 4
    stored = stored_in(FIXTURES / "answers-format-1.sqlite", tmp_path) | {"repetition_penalty": 1}
    (done,) = llm.batch([HELLO], **GREEDY, lora="lora-pirate", logprobs=1, **stored)
    assert done.text == pocket.ANSWERS[HELLO]["lora-pirate"] and len(done.logprobs) == done.completion_tokens
    assert "earlier release" not in caplog.text


def test_answers_under_the_old_default_penalty_are_pointed_out(llm, tmp_path, caplog):
    cache = shutil.copy(FIRST / "python.sqlite", tmp_path)
    with pytest.raises(CacheMissError):
        llm.batch(["One,"] * 2, max_new_tokens=4, cache=cache, cache_only=True)
    assert caplog.text.count("when repetition_penalty was 1.15") == 1


@pytest.mark.parametrize("name", CHOICES)
def test_answers_are_found_where_an_automatic_choice_has_changed(tmp_path, name):
    def answers(llm, **settings):
        batches = (llm.batch(changed_choices.PROMPTS, **one, **stored | settings) for one in changed_choices.REQUESTS)
        return [[done.seed, done.text] for batch in batches for done in batch]

    stored = stored_in(FIRST / "choices.sqlite", tmp_path)
    with LLM(**changed_choices.models(tmp_path)[name], device="cpu", max_batch=2) as llm:
        assert answers(llm) == CHOICES[name]["answers"]
        renewed = answers(llm, cache_only=False, force=True)
        assert answers(llm) == renewed != CHOICES[name]["answers"]


def test_what_llamacpp_stored_is_found_whichever_runtime_auto_takes(tmp_path):
    stored = stored_in(SECOND / "answers.sqlite", tmp_path)
    with LLM(POCKET / "gguf/pocket-Q4_K_M.gguf", loras={"a": POCKET / "gguf/lora-pirate.gguf"}, device="cpu") as llm:
        llm.runtime, llm.context_length = "native", 256
        answers = llm.batch(["One,"] * 2, [{}, {"lora": "a"}], max_new_tokens=6, **stored)
    assert [done.token_ids for done in answers] == FROM_PYTHON["gguf"]


def test_an_answer_that_the_context_cut_is_adopted_only_at_that_context(tmp_path, caplog):
    settings = stored_in(SECOND / "answers.sqlite", tmp_path) | {"ignore_eos": True, "max_new_tokens": 70, "seed": 0}
    with pocket.load("gptq-4bit", loras={}, max_seq_len=64) as llm:
        assert [done.token_ids for done in llm.batch(["One,"], **settings)] == FROM_PYTHON["cut at 64"]
    assert "earlier release" not in caplog.text
    with pocket.load("gptq-4bit", loras={}) as llm:
        assert llm.batch(["One,"], **settings | {"cache_only": False})[0].completion_tokens == 70


def test_a_row_is_not_adopted_again_once_a_file_that_its_key_missed_has_changed(tmp_path):
    model, settings = pocket.copy("gptq-4bit", tmp_path), {"max_new_tokens": 4, **OLD_DEFAULTS}
    cache = shutil.copy(FIRST / "python.sqlite", tmp_path)
    for was_adopted in (True, False):
        with LLM(model, device="cpu") as llm:
            assert (llm.batch(["One,"], cache=cache, **settings)[0].steps == 0) == was_adopted
        (model / "quantization_config.json").write_text("{}")


@pytest.mark.parametrize(
    ("case", "length", "options", "context_then"),
    [
        ("gemma2", 8192, {}, 3),
        ("phi4-mini", 131072, {"cache_tokens": 64}, 32768),
        ("mixtral", 512, {"rope_scale": 2}, 1024),
    ],
)
def test_answers_stored_under_exllamav2_are_found(tmp_path, case, length, options, context_then):
    """No CPU runs that library, so the row is written here, by the first release's recipe."""

    def digest_of(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode())

    families.write(folder := tmp_path / "model", case, max_position_embeddings=length)
    files = sorted(folder.iterdir(), key=lambda file: (file.suffix != ".safetensors", file.name))
    digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    scaling = {"rope_scale": 2.0} if "rope_scale" in options else {}
    model = digest_of([digests, "exllamav2", "cuda", context_then, scaling]).hexdigest()
    fields = {"max_new_tokens": 1, "min_new_tokens": 0, "temperature": 0.5, "top_k": 20, "top_p": 1.0, "min_p": 0.0}
    fields |= {"repetition_penalty": 1.15, "repetition_range": 256, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    fields |= {"logit_bias": {}, "seed": 1, "stop": [], "lora_scale": 1.0, "logprobs": None, "echo": False}
    fields["token_healing"] = False
    done = {"text": "", "token_ids": [9], "finish_reason": "length", "seed": 1, "logprobs": None}
    row = (
        digest_of([model, None, [5], fields]).digest(),
        json.dumps(done | {"prompt_tokens": 1, "completion_tokens": 1}),
    )
    with closing(sqlite3.connect(cache := shutil.copy(FIRST / "python.sqlite", tmp_path))) as db, db:
        db.execute("INSERT INTO answers VALUES (?, ?)", row)
    with LLM(folder, device="cpu", max_batch=1, **options) as llm:
        llm.device = torch.device("cuda")
        assert llm.batch([[5]], cache=cache, cache_only=True, **fields)[0].token_ids == [9]
