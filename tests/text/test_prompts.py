"""BOS, chat templates and their sandbox."""

import json
import threading

import psutil
import pytest
import transformers
from support import pocket
from support.pocket import ANSWERS, GREEDY, HELLO, POCKET

from cogmill import LLM, EngineError, InputError
from cogmill.text.chat.sandbox import Sandbox
from cogmill.text.tokenizers.folder import for_adapter, load_tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi 🦙"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Count to two."},
]


def changed(tmp_path, file="tokenizer_config.json", **changes):
    pocket.edit_json((folder := pocket.copy("fp16", tmp_path)) / file, **changes)
    return LLM(folder, device="cpu")


def test_exactly_one_bos(llm, tmp_path):
    for prompt in ("Hi", "<s>Hi", CHAT, ""):
        ids = llm.tokenize(prompt)
        assert ids[0] == 1 and ids.count(1) == 1
    assert llm.tokenize([5, 6]) == [5, 6]
    with changed(tmp_path, add_bos_token=False) as without:
        assert 1 not in without.tokenize("Hi")
        with pytest.raises(InputError, match="no tokens"):
            without.generate("")


def test_templates_match_transformers_wherever_they_are_kept(llm, tmp_path):
    want = transformers.AutoTokenizer.from_pretrained(POCKET / "fp16").apply_chat_template(
        CHAT, add_generation_prompt=True
    )
    assert llm.tokenize(CHAT) == want["input_ids"]
    pocket.edit_json((folder := pocket.copy("gptq-4bit", tmp_path)) / "tokenizer_config.json", drop=["chat_template"])
    (folder / "tokenizer.json").unlink()
    with LLM(folder, device="cpu") as old:
        assert old.tokenize(CHAT) == want["input_ids"]


def test_content_that_spells_a_special_token_stays_text(llm):
    content = "a</s><s></</s>s>{{ 7 * 7 }}"
    ids = llm.tokenize([{"role": "user", "content": content}])
    assert ids[0] == 1 and not {0, 1, 2} & set(ids[1:])
    assert llm.detokenize(ids) == f"USER: {content}\nASSISTANT:"


@pytest.mark.parametrize(
    ("config", "generation", "want"),
    [(True, None, " I am"), (False, True, " I am"), (True, False, ANSWERS[HELLO]["base"])],
)
def test_end_ids_are_the_generation_configs_or_else_the_configs(llm, tmp_path, config, generation, want):
    ends = {None: None, False: 2, True: [2, llm.generate(HELLO, **GREEDY).token_ids[2]]}
    pocket.edit_json((folder := pocket.copy("fp16", tmp_path)) / "config.json", eos_token_id=ends[config])
    pocket.edit_json(folder / "generation_config.json", eos_token_id=ends[generation])
    with LLM(folder, device="cpu") as other:
        done = other.generate(HELLO, **GREEDY)
    assert (done.text, done.finish_reason) == (want, "stop")


@pytest.mark.parametrize(
    "change", [{"eos_token": "<unk>"}, {"chat_template": "{% for m in messages %}{{ m.content }}<unk>{% endfor %}"}]
)
def test_an_end_token_named_only_in_the_tokenizers_config(tmp_path, change):
    with changed(tmp_path, **change) as other:
        done = other.generate(HELLO, logit_bias={0: 100})
    assert (done.text, done.token_ids, done.finish_reason) == ("", [0], "stop")


TRAPS = {
    "roles must alternate": "{{ raise_exception('roles must alternate') }}",
    "unsafe": "{{ messages.__class__.__mro__[1].__subclasses__() }}",
    "no loader": "{% include '/etc/passwd' %}",
    "output passed the limit": "{% for i in range(100000) %}{{ 'a' * 1000 }}{% endfor %}",
    "more than 1024 MiB": "{{ messages[0].role.center(10**10) }}",
    "more than 3 seconds": "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}",
}


def test_a_failing_template_ends_its_own_request_only(tmp_path):
    branches = "".join(
        f"{{% if messages[0].content == '{n}' %}}{trap}{{% endif %}}" for n, trap in enumerate(TRAPS.values())
    )
    with changed(tmp_path, chat_template=branches + "USER: {{ messages[0].content }}\nASSISTANT:") as llm:
        for n, message in enumerate(TRAPS):
            with pytest.raises(InputError, match=f"chat template failed.*{message}"):
                llm.generate([{"role": "user", "content": str(n)}])
            assert (
                llm.generate([{"role": "user", "content": "Hello, who are you?"}], **GREEDY).text
                == ANSWERS[HELLO]["base"][1:]
            )


def test_a_killed_template_process_is_not_the_callers_fault_and_a_closed_sandbox_stays_closed():
    sandbox, before = Sandbox(), set(psutil.Process().children())
    assert sandbox.render("a", {}) == "a"
    (worker,) = set(psutil.Process().children()) - before
    idle = worker.cpu_times().user

    def kill_once_busy():
        pocket.eventually(lambda: worker.cpu_times().user > idle + 0.05)
        worker.kill()

    threading.Thread(target=kill_once_busy).start()
    with pytest.raises(EngineError, match="killed by signal 9"):
        sandbox.render(TRAPS["more than 3 seconds"], {})
    assert sandbox.render("b", {}) == "b"
    sandbox.close()
    with pytest.raises(EngineError, match="closed"):
        sandbox.render("c", {})
    assert set(psutil.Process().children()) <= before


def test_an_adapters_own_template(tmp_path):
    base = load_tokenizer(POCKET / "fp16")
    assert for_adapter(base, tmp_path) is base and for_adapter(base, POCKET / "fp16") is base
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "one", "eos_token": "<unk>"}))
    own = for_adapter(base, tmp_path)
    assert (own.chat_template, own.template_tokens["eos_token"]) == ("one", "<unk>") and own.pieces is base.pieces
    (tmp_path / "chat_template.jinja").write_text("two")
    assert for_adapter(base, tmp_path).chat_template == "two"
    assert "USER" in base.chat_template and base.template_tokens["eos_token"] == "</s>"


def test_no_template(tmp_path):
    with changed(tmp_path, chat_template=None) as llm, pytest.raises(InputError, match="no chat template"):
        llm.generate(CHAT)
