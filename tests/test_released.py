"""What users have from commit 332048c still holds: their caches, their seeds and their programs."""

import json
import shutil
import subprocess
import sys

import pytest
from support import changed_choices, pocket

from cogmill import LLM, CacheMissError, Params
from cogmill.batch import keys
from cogmill.options import LoadOptions

RELEASED = pocket.FIXTURES / "released"
OLD_DEFAULTS = {"repetition_penalty": 1.15}
REQUESTS = [OLD_DEFAULTS | request for request in json.loads((RELEASED / "requests.json").read_text())]
TOKEN_IDS = json.loads((RELEASED / "token_ids.json").read_text())
CHOICES = json.loads((RELEASED / "choices.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return {"cache": shutil.copy(RELEASED / "python.sqlite", tmp_path), "cache_only": True, **OLD_DEFAULTS}


@pytest.mark.parametrize("model", pocket.MODELS)
def test_seeds_give_the_same_tokens(model):
    with pocket.load(model) as llm:
        assert [llm.generate(**request, max_new_tokens=24).token_ids for request in REQUESTS] == TOKEN_IDS[model]


def test_every_answer_that_python_stored_is_found(llm, stored):
    for request, want in zip(map(dict, REQUESTS), TOKEN_IDS["gptq-4bit"], strict=True):
        (done,) = llm.batch([request.pop("prompt")], **stored | request, max_new_tokens=24)
        assert done.token_ids == want
    assert len({done.seed for done in llm.batch(["One,", "One,"], n=2, max_new_tokens=4, **stored)}) == 4
    with pocket.load("fp16", loras={}, rope_scale=2, rope_alpha=1.5, max_seq_len=700) as scaled:
        assert scaled.batch(["One,"], max_new_tokens=4, **stored)[0].completion_tokens == 4


def test_every_answer_that_the_command_stored_is_found(tmp_path):
    for name in pocket.LORAS:
        pocket.copy(name, tmp_path / "loras")
    shutil.copy(RELEASED / "command.sqlite", tmp_path / "out.jsonl.cache")
    command = ["batch", RELEASED / "rows.jsonl", "-o", "out.jsonl", "-n", "2", "-i", "max_tokens=12", "--cache-only"]
    options = ["--model", pocket.POCKET / "gptq-4bit", "--device", "cpu", "-i", "repetition_penalty=1.15"]
    subprocess.run([sys.executable, "-m", "cogmill", *command, *options], cwd=tmp_path, check=True)
    assert (tmp_path / "out.jsonl").read_text() == (RELEASED / "answers.jsonl").read_text()


@pytest.mark.parametrize("name", CHOICES)
def test_answers_are_found_where_an_automatic_choice_has_changed(tmp_path, name):
    def answers(llm, **settings):
        batches = (
            llm.batch(changed_choices.PROMPTS, **OLD_DEFAULTS, **one, **settings) for one in changed_choices.REQUESTS
        )
        return [[done.seed, done.text] for batch in batches for done in batch]

    options = changed_choices.models(tmp_path)[name] | {"device": "cpu", "max_batch": 2}
    cache = shutil.copy(RELEASED / "choices.sqlite", tmp_path)
    with LLM(**options | {"max_seq_len": 256}) as llm, pytest.raises(CacheMissError):
        answers(llm, cache=cache, cache_only=True)  # a context that the user chose has no earlier one
    with LLM(**options) as llm:
        assert llm.context_length != CHOICES[name]["context"] or "max_seq_len" in options
        assert answers(llm, cache=cache, cache_only=True) == CHOICES[name]["answers"]
        renewed = answers(llm, cache=cache, force=True)
        assert answers(llm, cache=cache, cache_only=True) == renewed != CHOICES[name]["answers"]


def test_a_new_parameter_enters_a_key_only_when_it_is_set(llm, stored, monkeypatch):
    class Later(Params):
        novelty: int = 3

    monkeypatch.setattr("cogmill.llm.Params", Later)
    assert llm.batch(["One,"], max_new_tokens=4, **stored) == llm.batch(["One,"], max_new_tokens=4, novelty=3, **stored)
    with pytest.raises(CacheMissError):
        llm.batch(["One,"], max_new_tokens=4, novelty=4, **stored)


def test_each_load_option_is_in_the_key_or_known_not_to_need_it():
    seen_in_what_loads = {"model", "loras", "revision", "model_file", "runtime", "device", "max_seq_len"}
    change_no_answer = {"max_batch", "cache_tokens", "cache_dir", "local_files_only", "threads", "gpu_split"}
    change_no_answer |= {"speculation", "draft_model", "skip_bad_loras", "lora_memory", "lora_hosts", "share_prefixes"}
    assert LoadOptions.model_fields.keys() == keys.KEYED_OPTIONS | seen_in_what_loads | change_no_answer
