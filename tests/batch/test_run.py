import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pocket
from support.pocket import GREEDY, HELLO, STORY, ask

from cogmill import Completion, EngineError, InputError, Params
from cogmill.batch.run import run_batch
from cogmill.batch.work import Row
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


def test_a_killed_template_process_fails_its_row_alone(llm, monkeypatch):
    def killed(*_):
        raise EngineError("the chat template's process was killed")

    monkeypatch.setattr(Sandbox, "render", killed)
    rows = [Row("row", prompt, Params(max_new_tokens=1)) for prompt in ([{"role": "user", "content": "Hi"}], "Hi")]
    assert [type(answer.outcome) for answer in run_batch(llm, rows, 2)] == [EngineError, Completion]


def test_a_request_keeps_its_adapter_and_can_be_submitted_again(llm):
    llm.add_lora("it", pocket.LORAS["lora-pirate"])
    request = llm.prepare(HELLO, Params(lora="it", **GREEDY))
    llm.remove_lora("it")
    assert [llm.submit(request).result().text for _ in range(2)] == [pocket.ANSWERS[HELLO]["lora-pirate"]] * 2
