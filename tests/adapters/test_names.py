"""Adapters' names, folders and templates, as `LLM` keeps track of them."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import pocket
from support.pocket import HELLO, LORAS

from cogmill import EngineError, InputError, ModelError, Params
from cogmill.formats.peft.adapter import Adapter

PIRATE = LORAS["lora-pirate"]


def with_template(parent, template):
    (folder := pocket.copy("lora-pirate", parent)).joinpath("chat_template.jinja").write_text(template)
    return folder


def test_an_adapter_that_changes_while_it_is_read_is_refused(llm, tmp_path, monkeypatch):
    folder, pair = pocket.copy("lora-pirate", tmp_path), Adapter.pair
    pocket.edit_json(folder / "adapter_config.json", lora_alpha=2)

    def overtaken(adapter, module):
        pocket.edit_json(folder / "adapter_config.json", lora_alpha=100)
        return pair(adapter, module)

    monkeypatch.setattr(Adapter, "pair", overtaken)
    with pytest.raises(ModelError, match="changed while it was read"):
        llm.add_lora("it", folder)
    assert "it" not in llm.loras


def test_each_of_an_adapters_files_is_hashed_once(llm, tmp_path, monkeypatch):
    folder, hashed, digest = pocket.copy("lora-pirate", tmp_path), [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, name: hashed.append(file.name) or digest(file, name))
    for _ in range(2):
        with llm.borrow_lora(folder) as name:
            llm.batch([HELLO], lora=name, max_new_tokens=1, cache=tmp_path / "answers")
    assert hashed.count(str(folder / "adapter_model.safetensors")) == 1


@pytest.mark.parametrize("name", ["a\ud800", "a\n", "a\u202e", "a" * 257, "sha256:a", 1])
def test_a_name_is_printable_text(llm, name):
    with pytest.raises(InputError, match="should be 1 to 256 characters"):
        llm.add_lora(name, PIRATE)


def test_adapters_with_templates_share_one_compiler_whose_process_ends_with_the_model(tmp_path):
    before = set(psutil.Process().children())
    with pocket.load("gptq-4bit", loras={name: with_template(tmp_path / name, name) for name in "ab"}) as llm:
        params = [Params(regex="a", lora=name) for name in (None, "a", "b")]
        assert len({llm.prepare(HELLO, one).constraint() for one in params}) == 1
        assert llm.detokenize(llm.tokenize([{"role": "user", "content": ""}], params=params[2])) == "b"
        assert len(set(psutil.Process().children()) - before) == 2  # the other runs templates
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("when", ["true", "tools"])
def test_a_borrowed_template_that_loops_holds_up_no_other(tmp_path, when):
    loop = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    looping = with_template(tmp_path / "looping", f"{{% if {when} %}}{loop}{{% endif %}}")
    sound = with_template(tmp_path / "sound", "{{ messages[-1].content }}")
    chat = [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}, {"role": "user", "content": "Hi"}]

    def prompt(llm, folder):
        with llm.borrow_lora(folder) as name:
            return llm.detokenize(llm.tokenize(chat, name))

    with ThreadPoolExecutor(1) as pool, pocket.load("gptq-4bit", loras={}) as llm:
        before = set(psutil.Process().children())
        slow = pool.submit(prompt, llm, looping)
        pocket.eventually(lambda: any(one.cpu_times().user > 0.3 for one in set(psutil.Process().children()) - before))
        (held,) = set(psutil.Process().children()) - before
        held.suspend()  # so that its limit never ends it
        assert prompt(llm, sound) == "Hi" and not slow.done()
    assert isinstance(slow.exception(), EngineError)


def test_a_borrowed_template_has_a_limit_that_the_operators_has_not(llm, tmp_path):
    folder = with_template(tmp_path, "{# " + "🦙" * 2**16 + " #}Hi")
    with pytest.raises(ModelError, match="65,544 characters; the limit is 65,536"), llm.borrow_lora(folder):
        pass
    llm.add_lora("long", folder)
    try:
        assert llm.detokenize(llm.tokenize([{"role": "user", "content": ""}], "long")) == "Hi"
    finally:
        llm.remove_lora("long")
