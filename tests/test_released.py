"""Every Python name that the docs of 2d84c82 show still works, called as they call it."""

from support import pocket
from support.pocket import ANSWERS, HELLO, LORAS, POCKET

import cogmill
from cogmill import LLM, Params

CHAT = [{"role": "user", "content": "Hello, who are you?"}]
SHORT = {"max_new_tokens": 4, "seed": 0}
PARAMETERS = """max_new_tokens min_new_tokens temperature top_k top_p min_p repetition_penalty repetition_range
presence_penalty frequency_penalty logit_bias seed stop lora lora_scale logprobs echo token_healing stop_token_ids
ignore_eos skip_special_tokens json_schema regex choices grammar tools tool_choice parallel_tool_calls
chat_template_kwargs continue_final_message reasoning_effort"""
OPTIONS = {
    **dict.fromkeys(("max_seq_len", "rope_scale", "rope_alpha", "cache_tokens", "revision", "model_file", "cache_dir")),
    **dict.fromkeys(("threads", "gpu_layers", "gpu_split", "model_type", "draft_model", "lora_memory")),
    "runtime": "auto",
    "device": "cpu",
    "max_batch": 2,
    "local_files_only": True,
    "speculation": "off",
    "skip_bad_loras": True,
    "lora_hosts": "example.com",
    "cache_bits": 16,
}


def test_the_model_and_its_adapters(tmp_path):
    with LLM(POCKET / "gptq-4bit", loras={"pirate": LORAS["lora-pirate"], "bad": tmp_path}, **OPTIONS) as llm:
        assert (llm.context_length, llm.runtime, list(llm.loras)) == (512, "native", ["pirate"])
        assert (list(llm.lora_errors), llm.kernel_faults, llm.healthy, llm.stats.waiting) == (["bad"], {}, True, 0)
        llm.add_lora(name="robot", source=LORAS["lora-robot"])
        assert llm.generate(HELLO, lora="robot", temperature=0).text == ANSWERS[HELLO]["lora-robot"]
        llm.remove_lora(name="robot")
        with llm.borrow_lora(source=LORAS["lora-robot"]) as name:
            assert llm.generate(HELLO, lora=name, temperature=0).text == ANSWERS[HELLO]["lora-robot"]
        llm.close()
        assert not llm.healthy


def test_tokens(llm):
    ids = llm.tokenize(prompt=CHAT, lora=None, params=Params())
    assert ids == llm.prompt_ids(prompt=CHAT) and llm.detokenize(ids) == HELLO
    assert llm.logits(ids, lora="lora-pirate").shape == (len(ids), 640)


def test_answers(llm, tmp_path):
    done = llm.generate(CHAT, **{name: getattr(Params(), name) for name in PARAMETERS.split()} | SHORT)
    fields = "text token_ids logprobs reasoning content tool_calls"
    counts = "finish_reason seed prompt_tokens completion_tokens reasoning_tokens cached_tokens steps"
    assert isinstance(done, cogmill.Completion) and all(hasattr(done, name) for name in f"{fields} {counts}".split())
    assert done.to_message()["content"] == done.to_openai()["choices"][0]["text"] == done.text
    chunks = list(stream := llm.stream(CHAT, max_tokens=4, seed=0))
    assert isinstance(chunks[0], cogmill.Chunk) and all(hasattr(chunks[0], name) for name in fields.split())
    assert stream.completion == done
    llm.stream(CHAT).close()

    settings = {"params": [{"lora": None}], "n": 1, "progress": False, "cache": tmp_path / "answers", **SHORT}
    assert llm.batch([CHAT], force=True, **settings) == [done]
    assert list(llm.iter_batch([CHAT], cache_only=True, **settings)) == [done]
    assert cogmill.ToolCall(id="a", name="f", arguments="{}").name == "f"
    pocket.assert_idle(llm)


def test_errors():
    for name in ("InputError", "ModelError", "BusyError", "EngineError"):
        assert issubclass(getattr(cogmill, name), cogmill.CogmillError)
    for kind in (cogmill.ContextLengthError, cogmill.CacheMissError):
        assert issubclass(kind, cogmill.InputError) and issubclass(kind, ValueError)
    assert cogmill.CacheMissError(["a"]).missing == ["a"]


def test_the_import_path_in_users_ray_configs():
    from cogmill.serving.ray import build

    assert build({"model": str(POCKET / "fp16"), "device": "cpu"}) is not None
