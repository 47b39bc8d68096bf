"""Adapters that come and go while the model serves."""

import gc
import random
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from support import oracle, pocket
from support.pocket import ANSWERS, GREEDY, HELLO, LORAS, POCKET, STORY

from bench.synthetic import write_adapter
from cogmill import LLM, BusyError, CacheMissError, EngineError, InputError, ModelError, Params, hardware
from cogmill.formats.peft.adapter import Adapter
from cogmill.model import memory

PIRATE, ROBOT = LORAS.values()
LONG = {"seed": 3, "min_new_tokens": 150, "max_new_tokens": 150, "logprobs": 1}
RANKS = (1, 8, 24, 70, 105, 5)


@pytest.fixture(scope="module")
def randoms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("randoms")
    return {f"r{rank}": write_adapter(folder / f"r{rank}", POCKET / "fp16", rank, seed=rank) for rank in RANKS}


@pytest.fixture
def bare():
    with pocket.load("gptq-4bit", loras={}) as llm:
        yield llm


@pytest.mark.parametrize("model", ["gptq-4bit", "exl2-2.8bpw"])
def test_bits_are_those_of_a_load_at_start_wherever_it_lies_and_whatever_shares_the_step(device, randoms, model):
    rng, ids, sources = random.Random(0), pocket.expected(model)[0], LORAS | randoms
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "logprobs": 2, "seed": 1}
    with pocket.load(model, loras=sources, device=device) as llm:
        want = {name: (llm.logits(ids, name), llm.generate(STORY, lora=name, **settings)) for name in [None, *sources]}
    with pocket.load(model, loras={}, device=device, lora_memory=2, cache_tokens=256) as llm:
        for name in rng.sample(list(sources), len(sources)):
            llm.add_lora(name, sources[name])
        names = rng.choices(list(want), k=60)
        streams = [llm.stream(STORY, lora=name, **settings) for name in names]
        assert [stream.result() for stream in streams] == [want[name][1] for name in names]
        assert all(torch.equal(llm.logits(ids, name), logits) for name, (logits, _) in want.items())
        assert llm.stats.lora_uploads > llm.stats.loras == len(sources) > llm.stats.loras_on_device
        pocket.assert_idle(llm)


def test_requests_finish_on_the_adapter_that_they_began_with(llm):
    with pocket.load("gptq-4bit", loras={"it": PIRATE}, max_batch=1) as own:
        running, queued = own.stream(STORY, lora="it", **LONG), own.stream(HELLO, lora="it", **LONG)
        own.add_lora("it", ROBOT)
        replaced = own.stream(STORY, lora="it", **LONG)
        assert own.loras == {"it": ROBOT}
        own.remove_lora("it")
        assert own.loras == {}
        for stream, prompt, name in [(running, STORY, PIRATE), (queued, HELLO, PIRATE), (replaced, STORY, ROBOT)]:
            assert stream.result().logprobs == llm.generate(prompt, lora=name.name, **LONG).logprobs
        with pytest.raises(InputError, match="lora='it' is not loaded"):
            own.generate(HELLO, lora="it")


def test_a_reused_name_meets_no_old_pages_or_answers(bare, llm, tmp_path):
    prompt, settings = "USER: Count to ten.\nASSISTANT: one, two.\n" * 9 + HELLO, GREEDY | {"max_new_tokens": 20}
    folder, stored = tmp_path / "lora", {"lora": "it", "cache": tmp_path / "answers", **settings}
    for source in (PIRATE, ROBOT):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(source, folder)
        if source == ROBOT:  # the files have changed, and what is loaded has not
            assert bare.batch([prompt], **stored, cache_only=True)
        bare.add_lora("it", folder)
        with pytest.raises(CacheMissError):
            bare.batch([prompt], **stored, cache_only=True)
        (done,) = bare.batch([prompt], **stored)
        assert (done.text, done.cached_tokens) == (llm.generate(prompt, lora=source.name, **settings).text, 0)
    bare.add_lora("copy", ROBOT)
    assert bare.generate(prompt, lora="copy", **settings).cached_tokens >= 64
    assert bare.stats.lora_uploads == 2


def test_a_batch_keeps_the_adapters_that_it_began_with(bare):
    def prompts():
        yield HELLO
        bare.add_lora("it", ROBOT)
        yield HELLO

    bare.add_lora("it", PIRATE)
    texts = [done.text for done in bare.iter_batch(prompts(), lora="it", **GREEDY)]
    assert texts == [ANSWERS[HELLO]["lora-pirate"]] * 2


def test_one_batch_takes_parameters_for_each_prompt(llm):
    each = [{"lora": "lora-robot"}, None, Params(lora="lora-pirate"), {"max_new_tokens": 1}]
    *texts, short = llm.batch([HELLO] * 4, each, **GREEDY)
    assert [done.text for done in texts] == [ANSWERS[HELLO][name] for name in ("lora-robot", "base", "lora-pirate")]
    assert short.completion_tokens == 1
    for params, message in [
        ([{}], "params has 1 entries, and prompts has more"),
        ([{}] * 3, "prompts has 2 entries"),
        ({"seed": 1}, "params should be a list"),
        ([{}, {"top_p": 3}], r"prompts\[1\]: top_p=3"),
        ([{}, "hot"], r"prompts\[1\]: its params should be"),
    ]:
        with pytest.raises(InputError, match=message):
            llm.batch([HELLO] * 2, params)


def test_a_borrowed_adapter_is_unlisted_and_read_once(bare, monkeypatch):
    with bare.borrow_lora(PIRATE) as name:
        stream = bare.stream(HELLO, lora=name, **GREEDY)
        assert bare.loras == {}
    assert stream.result().text == ANSWERS[HELLO]["lora-pirate"]
    with pytest.raises(InputError, match="is not loaded"):
        bare.generate(HELLO, lora=name)
    monkeypatch.delattr(Adapter, "read")
    with bare.borrow_lora(PIRATE) as again, bare.borrow_lora(PIRATE):
        assert bare.generate(HELLO, lora=again, **GREEDY).text == stream.result().text


def test_other_streams_run_while_an_adapter_is_read(bare, monkeypatch):
    reading, done, pair = threading.Event(), threading.Event(), Adapter.pair
    bare.add_lora("robot", ROBOT)
    monkeypatch.setattr(Adapter, "pair", lambda *args: (reading.set(), done.wait(60)) and pair(*args))
    with ThreadPoolExecutor() as pool:
        added = pool.submit(bare.add_lora, "pirate", PIRATE)
        assert reading.wait(60)
        assert bare.generate(HELLO, lora="robot", **GREEDY).text == ANSWERS[HELLO]["lora-robot"]
        assert not added.done() and list(bare.loras) == ["robot"]
        done.set()
        added.result()


@pytest.fixture
def cramped(tmp_path, monkeypatch):
    """A model with 4 MiB of host memory for adapters, and the folders of more than fit there."""
    answers = iter([hardware.free_memory, lambda device: 0])  # for the KV cache, and then for adapters
    monkeypatch.setattr(hardware, "free_memory", lambda device: next(answers)(device))
    with pocket.load("gptq-4bit", loras={}, lora_memory=2, max_batch=1) as llm:
        yield llm, [write_adapter(tmp_path / str(n), POCKET / "fp16", 105, seed=n) for n in range(9)]


def test_a_borrower_does_not_need_the_folder_of_another_with_the_same_content(cramped, tmp_path):
    llm, others = cramped
    first, second = (pocket.copy("lora-pirate", tmp_path / name) for name in "ab")
    with ExitStack() as earlier:
        name = earlier.enter_context(llm.borrow_lora(first))
        with llm.borrow_lora(second) as same:
            request = llm.prepare(HELLO, Params(lora=same, **GREEDY))
            earlier.close()
            shutil.rmtree(first)
            for folder in others:
                llm.add_lora(folder.name, folder)
            assert name == same and llm.submit(request).result().text == ANSWERS[HELLO]["lora-pirate"]


def test_host_memory_is_bounded_and_what_left_it_is_read_again(cramped):
    (llm, folders), logits = cramped, []
    for n, folder in enumerate(folders):
        llm.add_lora(str(n), folder)
        logits.append(llm.logits([5, 6], str(n)))
        assert llm.stats.lora_host_bytes <= 4 * 2**20
    assert torch.equal(llm.logits([5, 6], "0"), logits[0])
    write_adapter(folders[1], POCKET / "fp16", 105, seed=99)
    with pytest.raises(InputError, match="has changed or gone since; add it again"):
        llm.logits([5, 6], "1")

    streams = [llm.stream(HELLO, min_new_tokens=1900, max_new_tokens=1900)]
    with pytest.raises(BusyError, match="fill the 4 MiB of host memory"):
        streams.extend(llm.stream(HELLO, lora=str(n)) for n in range(2, 9))
    for stream in streams:
        stream.close()
    pocket.assert_idle(llm)
    assert torch.equal(llm.logits([5, 6], "8"), logits[8])


def test_removing_and_closing_free_the_memory(randoms):
    with pocket.load("gptq-4bit", loras={}, lora_memory=2) as llm:
        for name in ("r70", "r105", "r8"):
            llm.add_lora("it", randoms[name])
            kept = llm.stream(HELLO, lora="it", max_new_tokens=2)
            kept.result()
        llm.add_lora("it", randoms["r24"])
        llm.remove_lora("it")
        assert llm.stats.lora_host_bytes == 0
        llm.add_lora("it", PIRATE)
        llm.generate(HELLO, lora="it", max_new_tokens=1)
        weights = weakref.ref(llm.served("it").weights())
    gc.collect()
    assert weights() is None
    with pytest.raises(EngineError, match="closed"):
        llm.add_lora("it", PIRATE)


def test_an_adapter_takes_memory_by_its_own_rank(bare, randoms):
    for folder in list(randoms.values())[:3]:
        bare.add_lora("it", folder)
        assert 0 < bare.stats.lora_host_bytes < 1.2 * (folder / "adapter_model.safetensors").stat().st_size


def test_the_default_reserve_never_shortens_the_context(monkeypatch):
    with pocket.load("fp16", loras={}) as llm:
        full, context = llm._runtime.pool.size * 64, llm.context_length
        config, options = llm._runtime.runner.forward.config, llm.options
    room = memory.Room(llm.device, 2**40, [memory.Part(config, torch.float32, range(config.layers))])
    needed = 2**40 - memory.MemoryPlan([room], context, options).spare_bytes()
    for free, least, most in [(needed + 2 * full, full, full), (needed + full // 2, 1, full // 2), (needed, 0, 0)]:
        monkeypatch.setattr(hardware, "free_memory", lambda device, free=free: free)
        with pocket.load("fp16", loras={}) as llm:
            assert llm.context_length == context and least <= llm._runtime.pool.size * 64 <= most
            if most == 0:
                with pytest.raises(ModelError, match="adapters have 0 MiB on the device; raise lora_memory"):
                    llm.add_lora("it", PIRATE)


LATER = {  # PEFT's settings, and why such an adapter cannot be added later, if it cannot
    "biases": ({"lora_bias": True, "bias": "all"}, None),
    "the head": ({"target_modules": ["q_proj", "lm_head"]}, None),
    "dora": ({"use_dora": True}, "uses DoRA"),
    "the embedding": ({"target_modules": ["embed_tokens"]}, "brings its own model.embed_tokens"),
    "a saved head": ({"modules_to_save": ["lm_head"]}, "brings its own lm_head"),
    "a saved norm": ({"modules_to_save": ["norm"]}, r"replaces model\.\S*norm"),
    "a high rank": ({"r": 257, "target_modules": ["q_proj"]}, "has rank 257, above the limit of 256"),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", LATER)
def test_what_loads_at_start_can_be_added_or_is_refused_by_name(tmp_path, kind):
    (settings, refusal), ids = LATER[kind], oracle.random_ids(9)
    oracle.trained(oracle.random_model(tmp_path / "base", attention_bias=True), tmp_path / "it", **settings)
    with LLM(tmp_path / "base", loras={"it": tmp_path / "it"}, device="cpu") as llm:
        want = llm.logits(ids, "it")
    with LLM(tmp_path / "base", device="cpu") as llm:
        if refusal is None:
            llm.add_lora("it", tmp_path / "it")
            assert torch.equal(llm.logits(ids, "it"), want)
        else:
            with pytest.raises(ModelError, match=f"{refusal}, so it cannot be added while the model serves"):
                llm.add_lora("it", tmp_path / "it")


def test_a_bad_adapter_changes_nothing(bare, tmp_path):
    bare.add_lora("it", PIRATE)
    used, damaged = bare.stats.lora_host_bytes, pocket.copy("lora-pirate", tmp_path)
    pocket.edit_tensors(damaged, lambda tensors: tensors[max(tensors)].fill_(torch.nan) is None)
    for name, source, message in [
        ("it", damaged, "not finite"),
        ("it", tmp_path / "nowhere", "does not exist"),
        ("it", POCKET / "fp16", "holds neither"),
        ("it", write_adapter(tmp_path / "large", POCKET / "fp16", 200), "raise lora_memory"),
        ("it", None, "source=None"),
        ("", ROBOT, "should be 1 to 256 characters"),
        ("gptq-4bit", ROBOT, "the model's own name"),
    ]:
        with pytest.raises((ModelError, InputError), match=message):
            bare.add_lora(name, source)
    with pytest.raises(InputError, match="no adapter named 'other'"):
        bare.remove_lora("other")
    assert (bare.loras, bare.stats.lora_host_bytes) == ({"it": PIRATE}, used)
    assert bare.generate(HELLO, lora="it", **GREEDY).text == ANSWERS[HELLO]["lora-pirate"]
