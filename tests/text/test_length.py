"""Prompts far past the context are refused cheaply, and no prompt that fits is."""

import contextlib
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import pocket
from support.pocket import POCKET

from cogmill.errors import ContextLengthError
from cogmill.text.chat.prompts import PromptEncoder
from cogmill.text.chat.sandbox import Sandbox
from cogmill.text.tokenizers.folder import load_tokenizer

LONG = f"<{'x' * 300}>"
RUNS = st.tuples(
    st.sampled_from([" ", "\n", "a", " Hello", "🦙", "</s>", "<unk>", LONG]), st.sampled_from([1, 40, 5000])
)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """With a very long token, and two that swallow the whitespace beside them."""
    path = pocket.copy("fp16", tmp_path_factory.mktemp("length")) / "tokenizer.json"
    unknown, start, end = json.loads(path.read_text())["added_tokens"]
    long = start | {"id": 640, "content": LONG, "special": False}
    pocket.edit_json(path, added_tokens=[unknown | {"lstrip": True}, start, end | {"rstrip": True}, long])
    with contextlib.closing(Sandbox()) as sandbox:
        yield PromptEncoder(load_tokenizer(path.parent), sandbox)


@settings(max_examples=40)
@given(st.lists(RUNS, max_size=4))
def test_the_limit_is_exact(encoder, runs):
    text = "".join(fragment * min(count, 60_000 // len(fragment)) for fragment, count in runs)
    ids = encoder.encode(text, 641)
    assert encoder.encode(text, 641, len(ids)) == ids
    with pytest.raises(ContextLengthError):
        encoder.encode(text, 641, len(ids) - 1)


@pytest.mark.parametrize("text", ["</s>" + " " * 100_000, "\n" * 100_000 + "<unk>", LONG * 200], ids=len)
def test_a_long_text_of_few_tokens_fits(encoder, text):
    assert len(encoder.encode(text, 641, 201)) <= 201


UNDER_A_CAP = """
import resource, sys, time, psutil, cogmill
llm = cogmill.LLM(sys.argv[1], device="cpu")
llm.generate([{"role": "user", "content": "a"}], max_new_tokens=1)
texts = [text * (2**22 // len(text.encode())) for text in ("a", " ", "the llama ", "🦙", "<s>")]
cap = psutil.Process().memory_info().vms + 2**27
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (seconds := int(time.process_time()) + 120, seconds))
for text in texts:
    for prompt in (text, [{"role": "user", "content": text}]):
        try:
            llm.generate(prompt)
        except cogmill.InputError as error:
            print(type(error).__name__)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("model", ["fp16", "gguf/pocket-Q4_K_M.gguf"])
def test_four_mebibytes_are_refused_under_a_cap_on_memory_and_time(model):
    run = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, POCKET / model], capture_output=True, text=True, check=False
    )
    assert run.stdout.split() == ["ContextLengthError"] * 10, run.stderr
