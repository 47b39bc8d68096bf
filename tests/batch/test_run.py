import itertools
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import pocket
from support.pocket import FIXTURES, GREEDY, HELLO, POCKET, STORY, ask

from cogmill import LLM, CacheMissError, Completion, EngineError, InputError, Params
from cogmill.batch.run import Row, run_batch
from cogmill.errors import ContextLengthError
from cogmill.text.chat.sandbox import Sandbox

PROMPTS = [STORY, ask("Count to ten."), [{"role": "user", "content": "Count to two."}], [1, 300, 301]]
PARAMS = {"seed": 5, "temperature": 1.0, "max_new_tokens": 30}


@pytest.fixture
def submitted(llm, monkeypatch):
    prompts, submit = [], llm.submit
    monkeypatch.setattr(
        llm, "submit", lambda request, *rest: prompts.append(list(request.ids)) or submit(request, *rest)
    )
    return prompts


def test_results_come_in_order_with_n_answers_each(llm):
    want = [llm.generate(prompt, **PARAMS | {"seed": seed}, stop=" and") for prompt in PROMPTS for seed in (5, 6, 7)]
    assert llm.batch(PROMPTS, n=3, progress=True, **PARAMS, stop=" and") == want
    assert llm.batch([]) == []


def test_many_threads_share_one_model(llm):
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda seed: llm.generate(STORY, **PARAMS | {"seed": seed}), range(16)))
    assert got == llm.batch([STORY], n=16, **PARAMS | {"seed": 0})


def test_the_lazy_form_reads_just_enough_to_fill_the_batch(llm, submitted):
    answers = llm.iter_batch(itertools.repeat(STORY), min_new_tokens=40, max_new_tokens=40)
    assert next(answers).completion_tokens == 40
    assert llm.max_batch < len(submitted) <= 3 * llm.max_batch
    answers.close()
    pocket.assert_idle(llm)


@pytest.mark.parametrize("method", ["batch", "iter_batch"])
def test_a_prompt_is_encoded_once_for_all_its_answers(llm, method, monkeypatch, tmp_path):
    tokenizer, texts = llm.served().tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: texts.append(text) or encode(text))
    answers = list(getattr(llm, method)([HELLO, STORY], n=3, echo=True, max_new_tokens=0, cache=tmp_path / "c"))
    assert texts == [HELLO, STORY] and [done.text for done in answers] == [HELLO] * 3 + [STORY] * 3


def test_a_bad_prompt_is_named_before_any_work(llm, submitted):
    with pytest.raises(InputError, match=r"prompts\[2\]: the prompt has 600 tokens"):
        llm.batch([HELLO, HELLO, [5] * 600])
    with pytest.raises(InputError, match="prompts should be a list"):
        llm.batch(HELLO)
    for keywords in ({"n": 0}, {"force": True}, {"cache_only": True}):
        with pytest.raises(InputError, match=next(iter(keywords))):
            llm.batch([HELLO], **keywords)
    assert submitted == []


@pytest.mark.parametrize("length", [512, 600])
@pytest.mark.parametrize("method", ["batch", "iter_batch"])
def test_a_long_prompt_keeps_its_kind_of_error(llm, method, length):
    with pytest.raises(ContextLengthError, match=r"prompts\[1\]") as failure:
        list(getattr(llm, method)([HELLO, [5] * length], max_new_tokens=1))
    assert failure.value.param == "prompt"


def test_the_cache_keeps_answers_whole(llm, submitted, tmp_path):
    settings = {**PARAMS, "cache": tmp_path / "c", "logprobs": 2, "echo": True}
    first = llm.batch([*PROMPTS, HELLO], **settings)
    submitted.clear()
    assert (
        llm.batch([*PROMPTS, HELLO], **settings) == llm.batch([*PROMPTS, HELLO], **settings, cache_only=True) == first
    )
    with pytest.raises(CacheMissError) as failure:
        llm.batch(["new", HELLO, "newer"], **settings, cache_only=True)
    assert failure.value.missing == ["prompts[0]", "prompts[2]"] and submitted == []
    assert llm.batch([HELLO], **settings, force=True) == first[-1:] and submitted == [llm.tokenize(HELLO)]


def test_unseeded_repeats_stay_different_samples(llm, tmp_path):
    first = llm.batch([STORY, STORY], n=2, max_new_tokens=3, cache=tmp_path / "c")
    assert len({done.seed for done in first}) == 4
    assert llm.batch([STORY, STORY], n=2, max_new_tokens=3, cache=tmp_path / "c", cache_only=True) == first


def test_the_key_follows_content_options_and_parameters(tmp_path):
    model, lora = pocket.copy("fp16", tmp_path), pocket.copy("lora-pirate", tmp_path)

    def hit(params=(), model=model, loras=None, **options):
        with LLM(model, loras=loras or {"a": lora}, device="cpu", **options) as llm:
            settings = {**PARAMS, "lora": next(iter(llm.loras)), **dict(params), "cache": tmp_path / "c"}
            try:
                return bool(llm.batch([HELLO], **settings, cache_only=True))
            except CacheMissError:
                return not llm.batch([HELLO], **settings)

    assert not hit() and hit()
    assert hit(model=POCKET / "fp16", loras={"renamed": POCKET / "lora-pirate"}, max_batch=2)
    assert not any(hit(params) for params in ({"top_k": 3}, {"stop": "x"}, {"lora_scale": 0.5}, {"lora": None}))
    assert not hit(rope_alpha=2) and not hit(max_seq_len=100)
    pocket.edit_json(lora / "adapter_config.json", lora_alpha=1)
    assert not hit()
    pocket.edit_tensors(model, lambda tensors: tensors["model.norm.weight"][:1].zero_() is None)
    assert not hit()


def test_a_file_of_format_1_still_opens(llm, tmp_path):
    """The fixture is never rewritten: users have files like it."""
    shutil.copy(FIXTURES / "answers-format-1.sqlite", tmp_path / "c")
    (done,) = llm.batch([HELLO], **GREEDY, lora="lora-pirate", logprobs=1, cache=tmp_path / "c", cache_only=True)
    assert done.text == pocket.ANSWERS[HELLO]["lora-pirate"] and len(done.logprobs) == done.completion_tokens


def test_other_files_are_refused_and_left_alone(llm, tmp_path):
    (tmp_path / "text").write_text("my notes " * 99)
    llm.batch([], cache=tmp_path / "newer")
    for name, statement in (("newer", "PRAGMA user_version = 2"), ("foreign", "CREATE TABLE mine (a)")):
        with closing(sqlite3.connect(tmp_path / name)) as db:
            db.execute(statement)
    for name, message in (("text", "not a database"), ("newer", "format 2"), ("foreign", "another program")):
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


def test_a_killed_template_process_fails_its_row_alone(llm, monkeypatch):
    def killed(*_):
        raise EngineError("the chat template's process was killed")

    monkeypatch.setattr(Sandbox, "render", killed)
    rows = [Row("row", prompt, Params(max_new_tokens=1)) for prompt in ([{"role": "user", "content": "Hi"}], "Hi")]
    assert [type(answer.outcome) for answer in run_batch(llm, rows, 2)] == [EngineError, Completion]
