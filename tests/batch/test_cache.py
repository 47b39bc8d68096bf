"""The cache gives back the answers that the model would give, and no others."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import datetime

import pytest
from support import pocket
from support.pocket import GREEDY, HELLO, POCKET, STORY, ask

from cogmill import LLM, CacheMissError, InputError, ModelError, Params
from cogmill.batch import keys
from cogmill.batch.cache import AnswerCache
from cogmill.options import LoadOptions
from cogmill.text.tokenizers.decoder import Decoder

PROMPTS = [STORY, ask("Count to ten."), [{"role": "user", "content": "Count to two."}], [1, 300, 301]]
PARAMS = {"seed": 5, "temperature": 1.0, "max_new_tokens": 12}


def is_stored(llm, prompt, cache, **params):
    """Whether the cache had the answer. It has it afterwards."""
    (done,) = llm.batch([prompt], cache=cache, **params)
    return done.steps == 0


@pytest.mark.parametrize(
    "params",
    [
        {"logprobs": 2, "echo": True},
        {"logprobs": 0, "echo": True, "max_new_tokens": 0},
        {"logprobs": 1, "echo": True, "token_healing": True},
        {"stop": ["e", " t"], "min_new_tokens": 2, "logprobs": 1},
        {"choices": ["yes", "no"], "lora": "lora-robot"},
        {"skip_special_tokens": False, "stop_token_ids": [300], "temperature": 0, "max_new_tokens": 40},
    ],
)
def test_the_cache_keeps_answers_whole(llm, tmp_path, params):
    settings = PARAMS | params | {"cache": tmp_path / "c"}
    assert llm.batch(PROMPTS, **settings) == llm.batch(PROMPTS, **settings, cache_only=True)


def test_cache_only_names_what_is_missing_and_force_answers_again(llm, tmp_path):
    settings = PARAMS | {"cache": tmp_path / "c"}
    assert [is_stored(llm, HELLO, **settings) for _ in range(2)] == [False, True]
    with pytest.raises(CacheMissError) as failure:
        llm.batch(["new", HELLO, "newer"], **settings, cache_only=True)
    assert failure.value.missing == ["prompts[0]", "prompts[2]"]
    assert not is_stored(llm, HELLO, **settings, force=True) and not is_stored(llm, "new", **settings)


def test_unseeded_repeats_stay_different_samples(llm, tmp_path):
    first = llm.batch([STORY, STORY], n=2, max_new_tokens=3, cache=tmp_path / "c")
    assert len({done.seed for done in first}) == 4
    assert llm.batch([STORY, STORY], n=2, max_new_tokens=3, cache=tmp_path / "c", cache_only=True) == first


def test_the_key_holds_the_ids_and_the_parameters(llm, tmp_path):
    settings, schema = PARAMS | {"cache": tmp_path / "c"}, {"a": {"const": 1}, "b": {"const": 2}}
    assert not is_stored(llm, HELLO, **settings, logit_bias={5: 1, 6: 1})
    assert is_stored(llm, llm.tokenize(HELLO), **settings, logit_bias={6: 1, 5: 1}, cache_salt="mine")
    others = [{}, {"top_k": 0}, {"seed": 0}, {"logprobs": 0}, {"stop": "x"}, {"lora": "lora-robot"}]
    others += [{"lora": "lora-robot", "lora_scale": 0.5}]
    others += [{"json_schema": {"properties": one}} for one in (schema, dict(reversed(schema.items())))]
    assert not any(is_stored(llm, HELLO, **settings | params) for params in others)


def test_the_recipe_of_a_key_has_not_changed(llm):
    """A change would orphan every stored answer. A new parameter makes none, if it is None, 0 or empty by default."""
    request = llm.prepare([1, 2], Params(lora="lora-robot"))
    key = keys.Keys({"weights 0": "0"}, LoadOptions(cache_bits=8)).next(request, is_chat=False)
    assert key.hex()[:16] == "67a68cf169a24cc4"


def test_each_load_option_is_in_the_key_or_known_not_to_need_it():
    seen_in_what_loads = {"model", "loras", "revision", "model_file", "runtime", "device", "max_seq_len"}
    change_no_answer = {"max_batch", "cache_tokens", "cache_dir", "local_files_only", "threads", "gpu_split"}
    change_no_answer |= {"speculation", "draft_model", "skip_bad_loras", "lora_memory", "lora_hosts", "share_prefixes"}
    assert LoadOptions.model_fields.keys() == keys.KEYED_OPTIONS | seen_in_what_loads | change_no_answer


def test_the_key_follows_the_content_that_was_loaded(tmp_path):
    model, lora = pocket.copy("fp16", tmp_path), pocket.copy("lora-pirate", tmp_path)

    def hit(model=model, loras=None, **options):
        with LLM(model, loras=loras or {"a": lora}, device="cpu", **options) as llm:
            return is_stored(llm, HELLO, tmp_path / "c", **PARAMS, lora=next(iter(llm.loras)))

    assert not hit()
    assert hit(model=POCKET / "fp16", loras={"renamed": POCKET / "lora-pirate"}, max_batch=2, runtime="native")
    assert not hit(rope_alpha=2)
    pocket.edit_json(lora / "adapter_config.json", lora_alpha=1)
    assert not hit()
    (model / "quantization_config.json").write_text("{}")
    assert not hit()
    with LLM(model, device="cpu") as llm:
        pocket.edit_tensors(model, lambda tensors: tensors["model.norm.weight"][:1].zero_() is None)
        with pytest.raises(ModelError, match="have changed since it was loaded"):
            llm.batch([HELLO], cache=tmp_path / "c")
    assert not hit()


def test_only_an_answer_that_the_context_cut_depends_on_the_context(llm, tmp_path):
    cache, endless = tmp_path / "c", GREEDY | {"seed": 0, "ignore_eos": True, "max_new_tokens": 60}
    with pocket.load("gptq-4bit", loras={}, max_seq_len=40) as short:
        assert not is_stored(short, HELLO, cache, **PARAMS) and is_stored(llm, HELLO, cache, **PARAMS)
        for prompt, models in [(HELLO, (short, llm)), (STORY, (llm, short))]:
            assert not any(is_stored(model, prompt, cache, **endless) for model in models)
            for model in models:
                stored = model.batch([prompt], cache=cache, cache_only=True, **endless)
                assert stored == [model.generate(prompt, **endless)]


def test_another_runtimes_answer_is_taken_unless_the_user_chose_the_runtime(llm, tmp_path):
    (done,) = llm.batch([HELLO], cache=tmp_path / "first", **PARAMS)
    with closing(sqlite3.connect(tmp_path / "first")) as db:
        key = db.execute("SELECT key FROM answers").fetchone()[0][:32]
    with closing(AnswerCache(tmp_path / "first")) as first, closing(AnswerCache(tmp_path / "c")) as other:
        (record,) = first.get(key)
        other.put(key, record._replace(conditions=record.conditions._replace(runtime="llamacpp", context=99)))
    assert llm.batch([HELLO], cache=tmp_path / "c", cache_only=True, **PARAMS) == [done]
    with pocket.load("gptq-4bit", loras={}, runtime="native") as chosen:
        assert not is_stored(chosen, HELLO, tmp_path / "c", **PARAMS)


def test_text_is_made_from_the_stored_tokens_by_todays_code(llm, tmp_path, monkeypatch):
    (done,), push = llm.batch([HELLO], cache=tmp_path / "c", **PARAMS), Decoder.push
    monkeypatch.setattr(Decoder, "push", lambda decoder, token: push(decoder, token).upper())
    assert llm.batch([HELLO], cache=tmp_path / "c", cache_only=True, **PARAMS)[0].text == done.text.upper() != done.text


def test_a_templates_date_is_that_of_the_caches_first_run(llm, tmp_path):
    folder, chat = pocket.copy("lora-pirate", tmp_path), [{"role": "user", "content": "Hi"}]
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%Y %S %f') }}")
    with closing(AnswerCache(tmp_path / "old")) as cache:
        cache.pinned("now", "1999-12-31T23:59:58")
    with llm.borrow_lora(folder) as name:
        settings = {"lora": name, "echo": True, "max_new_tokens": 0}
        assert llm.batch([chat], cache=tmp_path / "old", **settings)[0].text == "1999 58 000000"
        year, first = datetime.now().year, llm.batch([chat], cache=tmp_path / "new", **settings)
        assert llm.batch([chat], cache=tmp_path / "new", cache_only=True, **settings) == first
        assert int(first[0].text[:4]) >= year and llm.generate(chat, **settings).text != first[0].text


def test_other_files_are_refused_and_left_alone(llm, tmp_path):
    (tmp_path / "text").write_text("my notes " * 99)
    llm.batch([], cache=tmp_path / "newer")
    for name, statement in (("newer", "PRAGMA user_version = 3"), ("foreign", "CREATE TABLE mine (a)")):
        with closing(sqlite3.connect(tmp_path / name)) as db:
            db.execute(statement)
    for name, message in (("text", "not a database"), ("newer", "format 3"), ("foreign", "another program")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(InputError, match=message):
            llm.batch([HELLO], cache=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


@pytest.mark.slow
def test_two_processes_share_a_cache(llm, tmp_path):
    script = (
        "import sys, cogmill; llm = cogmill.LLM(sys.argv[1], device='cpu', threads=1); start = int(sys.argv[3]);"
        "llm.batch(map(str, range(start, start + 200)), seed=1, max_new_tokens=2, cache=sys.argv[2])"
    )
    command = [sys.executable, "-c", script, POCKET / "gptq-4bit", tmp_path / "c"]
    assert [process.wait() for process in [subprocess.Popen([*command, start]) for start in ("0", "100")]] == [0, 0]
    prompts, settings = [str(n) for n in range(300)], {"seed": 1, "max_new_tokens": 2}
    stored = llm.batch(prompts, **settings, cache=tmp_path / "c", cache_only=True)
    assert stored == llm.batch(prompts, **settings)
