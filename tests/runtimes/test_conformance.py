"""One meaning for each input, on every runtime."""

import importlib.util
import math
import shutil

import pytest
from openai.types import Completion as OpenAICompletion
from support import ggml_files, pocket
from support.pocket import ANSWERS, GREEDY, HELLO, LIST, POCKET, STORY, ask

from cogmill import LLM, InputError
from cogmill.errors import ContextLengthError

gpu = pytest.mark.gpu
CHAT = [{"role": "user", "content": "Hello, who are you?"}]
PIRATE = {"lora-pirate": POCKET / "lora-pirate"}
CASES = {  # runtime, its library, model, adapters
    "native": ("native", "torch", "gptq-4bit", PIRATE),
    "native-gguf": ("native", "torch", "gguf", {"lora-pirate": POCKET / "gguf/lora-pirate.gguf"}),
    "llamacpp": ("llamacpp", "llama_cpp", "gguf", {"lora-pirate": POCKET / "gguf/lora-pirate.gguf"}),
    "ctransformers": ("ctransformers", "ctransformers", None, {}),
    "native-cuda": ("native", "torch", "exl2-2.8bpw", PIRATE),
    "exllamav2-gptq": ("exllamav2", "exllamav2", "gptq-4bit", pocket.LORAS),
    "exllamav2-exl2": ("exllamav2", "exllamav2", "exl2-2.8bpw", pocket.LORAS),
    "exllama": ("exllama", "exllama", "gptq-4bit", pocket.LORAS),
}
ON_CPU = ("native", "native-gguf", "llamacpp", "ctransformers")


@pytest.fixture(scope="module", params=[name if name in ON_CPU else pytest.param(name, marks=gpu) for name in CASES])
def llm(request, tmp_path_factory):
    runtime, library, model, loras = CASES[request.param]
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    if model is None:
        path = ggml_files.write_pocket(tmp_path_factory.mktemp("ggml") / "pocket.ggmlv3.f16.bin")
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(POCKET / "fp16" / name, path.parent)
    on_cpu = request.param in ON_CPU
    options = {"runtime": runtime} | ({"device": "cpu"} if on_cpu else {})
    with LLM(POCKET / model if model else path, loras=loras, max_seq_len=256, **options) as loaded:
        assert loaded.runtime == runtime
        yield loaded


def test_answers_stream_as_whole_characters(llm):
    for prompt, answers in ANSWERS.items():
        stream = llm.stream(prompt, **GREEDY)
        chunks = list(stream)
        assert len(chunks) > 3 and all(chunk.text for chunk in chunks)
        assert "".join(chunk.text for chunk in chunks) == stream.completion.text == answers["base"]
        assert [token for chunk in chunks for token in chunk.token_ids] == stream.completion.token_ids[:-1]
        assert stream.completion.finish_reason == "stop"


def test_the_three_kinds_of_prompt(llm):
    ids = llm.tokenize(HELLO)
    assert llm.detokenize(ids) == HELLO and llm.tokenize(f"<s>{HELLO}").count(1) == 1
    assert llm.generate(ids, **GREEDY).text == ANSWERS[HELLO]["base"]
    assert llm.detokenize(llm.tokenize(CHAT)) == HELLO
    assert 2 not in llm.tokenize([{"role": "user", "content": "a</s>b"}])


def test_an_answer_to_messages_does_not_begin_with_a_space(llm):
    done = llm.generate(CHAT, **GREEDY, logprobs=1)
    assert done.text == ANSWERS[HELLO]["base"][1:] == b"".join(token.piece for token in done.logprobs[:-1]).decode()
    assert done.logprobs[1].offset == len(done.logprobs[0].text)
    assert llm.generate(CHAT, **GREEDY, token_healing=True).text == done.text
    assert llm.generate(CHAT, **GREEDY, stop=" ").text == "I"
    assert llm.generate(CHAT, **GREEDY, echo=True).text == f"{HELLO} {done.text}"


def test_limits(llm):
    whole = llm.generate(HELLO, **GREEDY)
    for limit in range(1, whole.completion_tokens):  # some of these fall inside the emoji
        done = llm.generate(HELLO, **GREEDY, max_new_tokens=limit)
        assert (done.token_ids, done.finish_reason) == (whole.token_ids[:limit], "length") and whole.text.startswith(
            done.text
        )
    assert llm.generate(HELLO, **GREEDY, min_new_tokens=40, max_new_tokens=41).completion_tokens >= 40
    assert llm.generate(LIST, **GREEDY, min_new_tokens=5, stop=" ").completion_tokens > 5


def test_the_end_of_the_context(llm):
    assert llm.context_length == 256
    done = llm.generate([1] + [300] * 251, min_new_tokens=10, max_new_tokens=10)
    assert (done.prompt_tokens, done.completion_tokens, done.finish_reason) == (252, 4, "length")
    for length in (256, 257):
        with pytest.raises(InputError, match=f"{length} tokens.*256"):
            llm.stream([300] * length)


def test_stops(llm):
    done = llm.generate(LIST, **GREEDY, stop=["", "3. plums", "\n###"])
    assert (done.text, done.finish_reason) == (" 1. apples\n2. pears", "stop")
    assert llm.generate(ask("Count to seven."), **GREEDY, stop=[", "]).text == " one"
    assert llm.generate(LIST, **GREEDY, stop="plums!").text == ANSWERS[LIST]["base"]
    assert (
        llm.generate(LIST, **GREEDY, stop=". apples!", max_new_tokens=4).text
        == llm.generate(LIST, **GREEDY, max_new_tokens=4).text
    )


def test_seeds(llm):
    if llm.runtime.startswith("exllama"):
        pytest.skip("their kernels add with float atomics, so a draw may differ between runs")
    for seed in (0, 42):
        a, b, again = (llm.generate(STORY, temperature=1, seed=s) for s in (seed, seed + 1, seed))
        assert a == again and a.text != b.text
    unseeded = llm.generate(STORY, temperature=1)
    assert llm.generate(STORY, temperature=1, seed=unseeded.seed) == unseeded
    long_prompt = [*llm.tokenize(f"{HELLO} I like to help.\n" * 7), *llm.tokenize(STORY)[1:]]
    cold, warm = (llm.generate(long_prompt, temperature=1, seed=1, logprobs=1, max_new_tokens=20) for _ in range(2))
    assert cold == warm


def test_adapters_leave_nothing_behind(llm):
    for lora in [None, *llm.loras, None]:
        assert llm.generate(HELLO, **GREEDY, lora=lora).text == ANSWERS[HELLO][lora or "base"]
    for lora in llm.loras:
        assert llm.generate(HELLO, **GREEDY, lora=lora, lora_scale=0).text == ANSWERS[HELLO]["base"]
    with pytest.raises(InputError, match="'parrot' is not loaded"):
        llm.stream(HELLO, lora="parrot")


def test_logits(llm):
    model = llm.files.folder.name if llm.files.kind == "safetensors" else "fp16"
    for lora in [None, *llm.loras]:
        ids, want = pocket.expected(model, lora)
        # There is no oracle for the GGUF file's own weights, so its bound includes their quantization.
        assert pocket.error(llm.logits(ids, lora), want) < (0.15 if llm.files.kind == "gguf" else 0.01)


def test_logprobs_and_echo(llm):
    done = llm.generate(HELLO, **GREEDY, logprobs=3, echo=True)
    assert done.text == HELLO + ANSWERS[HELLO]["base"] and done.token_ids[: done.prompt_tokens] == llm.tokenize(HELLO)
    assert [token.id for token in done.logprobs] == done.token_ids and done.logprobs[0].logprob is None
    want = llm.logits(done.token_ids).log_softmax(1)
    for row, token in zip(want, done.logprobs[1:], strict=False):
        assert token.logprob == pytest.approx(float(row[token.id]), abs=0.05)
        assert len(token.top) == 3 and sum(math.exp(other.logprob) for other in token.top) <= 1.0001
    for token in done.logprobs[2:-1]:
        assert token.text.startswith("bytes:") or done.text.startswith(token.text, token.offset)
    scored = llm.generate(HELLO, logprobs=0, echo=True, max_new_tokens=0)
    assert (scored.text, scored.completion_tokens, len(scored.logprobs)) == (HELLO, 0, done.prompt_tokens)


def test_to_openai(llm):
    done = llm.generate(HELLO, **GREEDY, logprobs=2)
    reply = done.to_openai()
    (choice,) = OpenAICompletion.model_validate(reply).choices
    assert (choice.text, choice.finish_reason) == (done.text, "stop") and "bytes:\\xf0" in choice.logprobs.tokens
    assert reply["usage"]["total_tokens"] == done.prompt_tokens + len(choice.logprobs.token_logprobs)


@pytest.mark.parametrize("params", [{"temperature": 1e-4}, {"temperature": 1, "top_p": 1e-4}])
def test_extreme_settings_on_large_logits_pick_the_likeliest_token(llm, params):
    raised = dict.fromkeys(range(640), 20)
    assert llm.generate(HELLO, **GREEDY | params, logit_bias=raised).text == ANSWERS[HELLO]["base"]


def test_logit_bias(llm):
    first = llm.generate(HELLO, **GREEDY, max_new_tokens=1).token_ids[0]
    assert llm.generate(HELLO, **GREEDY, logit_bias={first: -100}, max_new_tokens=1).token_ids != [first]
    assert llm.generate(HELLO, logit_bias={"300": 100}, max_new_tokens=3).token_ids == [300] * 3


def test_token_healing(llm):
    assert llm.generate(f"{HELLO} ", **GREEDY, token_healing=True).text == ANSWERS[HELLO]["base"][1:]
    assert llm.generate(HELLO, **GREEDY, token_healing=True, echo=True).text == HELLO + ANSWERS[HELLO]["base"]


@pytest.mark.parametrize("prompt", ["USER: Hello, who are yo", f"{HELLO} I am a tiny llama 🦙", "Hello"])
def test_a_healed_token_starts_inside_the_echoed_prompt(llm, prompt):
    plain = llm.generate(prompt, max_new_tokens=0, echo=True, logprobs=0)
    healed = llm.generate(prompt, **GREEDY, max_new_tokens=4, token_healing=True, echo=True, logprobs=0)
    count = len(plain.logprobs)
    assert [token.offset for token in healed.logprobs[:count]] == [token.offset for token in plain.logprobs]
    for token in healed.logprobs[2:]:
        assert token.text.startswith(("bytes:", "</s>")) or healed.text.startswith(token.text, token.offset)


def test_a_prompt_far_past_the_context(llm):
    for prompt in ("Hello " * 50_000, [{"role": "user", "content": "Hello " * 50_000}]):
        with pytest.raises(ContextLengthError, match=r"more than \d+ tokens.*256"):
            llm.stream(prompt)
    assert len(llm.tokenize("Hello " * 2000)) == 2002


def test_batches_and_cancels(llm):
    next(abandoned := llm.stream(STORY, min_new_tokens=200))
    abandoned.close()
    assert [done.text for done in llm.batch(list(ANSWERS), **GREEDY)] == [
        answers["base"] for answers in ANSWERS.values()
    ]
    pocket.assert_idle(llm)
