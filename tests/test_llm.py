"""Bad input is refused at once, naming the value and the limit."""

import subprocess
import sys

import pytest
from support import pocket
from support.pocket import HELLO, POCKET

from cogmill import InputError, limits
from cogmill.errors import ContextLengthError

USER = {"role": "user", "content": "a"}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"temperature": -0.5}, r"temperature=-0.5.*\b0"),
        ({"temperature": float("nan")}, "temperature=nan.*finite"),
        ({"top_p": 1.5}, r"top_p=1.5.*\b1"),
        ({"top_k": 2.5}, "top_k=2.5.*integer"),
        ({"top_k": True}, "top_k=True"),
        ({"repetition_penalty": 0}, "repetition_penalty=0.*0.01"),
        ({"max_new_tokens": 0}, "max_new_tokens=0.*at least 1"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "min_new_tokens=5 is above max_new_tokens=4"),
        ({"seed": -1}, "seed=-1"),
        ({"logprobs": 21}, "logprobs=21.*20"),
        ({"logit_bias": {640: 1}}, "logit_bias holds 640.*below 640"),
        ({"logit_bias": {5: 101}}, "101.*100"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "4,097 entries; the limit is 4,096"),
        ({"stop": ["a"] * 65}, "65 strings; the limit is 64"),
        ({"stop": "a" * 1025}, "1,025 characters.*1,024"),
        ({"stop": [1]}, "stop.0=1"),
        ({"lora": "parrot"}, "'parrot'.*lora-pirate, lora-robot"),
        ({"lora_scale": 2}, "no effect without an adapter"),
        ({"temprature": 1}, "did you mean 'temperature'"),
    ],
)
def test_bad_parameters(llm, params, message):
    with pytest.raises(InputError, match=message):
        llm.stream(HELLO, **params)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (None, "not NoneType"),
        (b"a", "not bytes"),
        ([], "no tokens"),
        ([1, -1], "holds -1"),
        ([1, 2.0], "holds 2.0"),
        (["a", "b"], "holds text"),
        ("a\ud800", "character 1 is a lone surrogate"),
        ("a" * (limits.PROMPT_BYTES + 1), "4,194,305 characters; the limit is 4,194,304 bytes"),
        ("世" * (limits.PROMPT_BYTES // 2), "6,291,456 bytes; the limit is 4,194,304"),
        ([USER] * 4097, "4,097 entries; the limit is 4,096"),
        ([USER | {"content": "a" * 2**20}] * 5, "bytes or more; the limit is 4,194,304"),
        ([USER, "a"], r"messages\[1\] should be an object"),
        ([{"role": "tool", "content": "a"}], "role 'tool'"),
        ([{"role": "user"}], r"messages\[0\].content should be text"),
        ([USER | {"tool_calls": [1]}], "'tool_calls', which is not supported"),
        ([USER | {"content": [{"type": "image_url"}]}], "'image_url'"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_bad_prompts(llm, prompt, message):
    with pytest.raises(InputError, match=message):
        llm.stream(prompt)
    pocket.assert_idle(llm)


def test_a_batch_keeps_the_kind_of_a_prompts_error(llm):
    with pytest.raises(ContextLengthError, match=r"prompts\[1\]: the prompt has 600 tokens"):
        llm.batch([HELLO, [5] * 600])


UNDER_A_CAP = """
import resource, sys, psutil, cogmill
llm = cogmill.LLM(sys.argv[1], device="cpu")
print(llm.generate("a", max_new_tokens=1).seed)
huge = [
    ("a" * 2**28, {}), ([5] * 2**25, {}), ([{"role": "user", "content": "a" * 2**20}] * 4096, {}),
    ("a", {"stop": ["a"] * 2**25}), ("a", {"stop": "a" * 2**28}),
]
cap = psutil.Process().memory_info().vms + 2**26
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for prompt, params in huge:
    try:
        llm.generate(prompt, **params)
    except cogmill.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_refusals_need_no_memory_and_fresh_processes_pick_fresh_seeds():
    command = [sys.executable, "-c", UNDER_A_CAP, POCKET / "fp16"]
    runs = [subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines() for _ in range(2)]
    assert runs[0][0] != runs[1][0]
    assert ["the limit is" in line for line in runs[0][1:]] == [True] * 5


def test_a_prompts_own_limit_goes_over_the_batchs_by_either_name(llm):
    for own, shared in [("max_tokens", "max_new_tokens"), ("max_new_tokens", "max_tokens")]:
        answers = llm.batch(["One,"] * 2, [{own: 1}, {}], ignore_eos=True, **{shared: 3})
        assert [done.completion_tokens for done in answers] == [1, 3]


def test_a_caches_path_may_begin_at_home(llm, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    llm.batch(["a"], max_new_tokens=1, cache="~/answers.sqlite")
    assert (tmp_path / "home/answers.sqlite").exists() and not (tmp_path / "~").exists()


def test_a_salt_keeps_prefixes_apart_and_changes_no_answer_unless_all_callers_are_trusted(llm, tmp_path):
    prompt, settings = "The salt is 42. " * 20, {"seed": 1, "max_new_tokens": 3}
    first, other, again = (llm.generate(prompt, cache_salt=salt, **settings) for salt in "aba")
    assert first == other == again and first.cached_tokens == other.cached_tokens == 0 < again.cached_tokens
    llm.batch([prompt], cache=tmp_path / "cache", cache_salt="a", **settings)
    assert llm.batch([prompt], cache=tmp_path / "cache", cache_only=True, **settings) == [first]
    with pocket.load("fp16", loras={}, share_prefixes=True) as trusting:
        assert [trusting.generate(prompt, cache_salt=salt, **settings).cached_tokens > 0 for salt in "ab"] == [0, 1]


def test_a_salt_is_not_quoted_in_its_error(llm):
    with pytest.raises(InputError, match=r"^cache_salt: .*at most 1024") as failure:
        llm.stream(HELLO, cache_salt="swordfish" * 200)
    assert "swordfish" not in str(failure.value)
