"""Adapters' names, folders and templates, as `LLM` keeps track of them."""

import shutil
from contextlib import ExitStack

import psutil
import pytest
from support import pocket
from support.pocket import ANSWERS, GREEDY, HELLO, LORAS

from cogmill import InputError, ModelError, Params
from cogmill.formats.peft import Adapter

PIRATE = LORAS["lora-pirate"]


def with_template(parent, template):
    (folder := pocket.copy("lora-pirate", parent)).joinpath("chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize("leaves", [0, 1])
def test_a_borrower_does_not_need_the_folder_of_another_with_the_same_content(tmp_path, leaves):
    folders, blocks = [pocket.copy("lora-pirate", tmp_path / name) for name in "ab"], [ExitStack(), ExitStack()]
    with pocket.load("gptq-4bit", loras={}) as llm, blocks[0], blocks[1]:
        (name,) = {block.enter_context(llm.borrow_lora(one)) for block, one in zip(blocks, folders, strict=True)}
        looked_up = llm._catalog[name]
        blocks[leaves].close()
        shutil.rmtree(folders[leaves])
        llm._runtime._loras.host.clear()
        assert looked_up.served.weights().digest == looked_up.served.digest
        llm._runtime._loras.host.clear()
        assert llm.generate(HELLO, lora=name, **GREEDY).text == ANSWERS[HELLO]["lora-pirate"]


def test_an_adapter_that_changes_while_it_is_read_is_refused(llm, tmp_path, monkeypatch):
    folder, digest = pocket.copy("lora-pirate", tmp_path), Adapter.digest

    def overtaken(adapter):
        found = digest(adapter)
        pocket.edit_json(folder / "adapter_config.json", lora_alpha=1)
        return found

    monkeypatch.setattr(Adapter, "digest", overtaken)
    with pytest.raises(ModelError, match="changed while it was read"):
        llm.add_lora("it", folder)
    assert "it" not in llm.loras


@pytest.mark.parametrize("name", ["a\ud800", "a\n", "a\u202e", "a" * 257, "sha256:a", 1])
def test_a_name_is_printable_text(llm, name):
    with pytest.raises(InputError, match="should be 1 to 256 characters"):
        llm.add_lora(name, PIRATE)


def test_adapters_with_templates_share_one_compiler_whose_process_ends_with_the_model(tmp_path):
    before = set(psutil.Process().children())
    with pocket.load("gptq-4bit", loras={name: with_template(tmp_path / name, name) for name in "ab"}) as llm:
        params = [Params(regex="a", lora=name) for name in (None, "a", "b")]
        assert len({llm._prepare(HELLO, one)[0].sampling.constraint for one in params}) == 1
        assert llm.detokenize(llm.tokenize([{"role": "user", "content": ""}], params=params[2])) == "b"
        assert len(set(psutil.Process().children()) - before) == 2  # the other runs templates
    assert set(psutil.Process().children()) <= before
