"""An answer that ends with `stop` matches, on every runtime and every class of tokenizer, however hot the draws."""

import importlib.util
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from support import constrained, ggml_files, pocket
from support.constrained import PERSON, TREE, record
from support.pocket import HELLO, POCKET

from cogmill import LLM, InputError

CHAT = [{"role": "user", "content": "Hello, who are you?"}]
ON_CPU = {
    "tokenizer.json": "torch",
    "tokenizer.model": "torch",
    "llamacpp": "llama_cpp",
    "ctransformers": "ctransformers",
}
ON_GPU = {"native": "torch", "exllamav2": "exllamav2", "exllama": "exllama"}

TEXTS = st.text('ab "\\\n/é世🦙', max_size=4)
LEAVES = st.one_of(
    st.sampled_from(["null", "boolean", "integer", "number", "string", "object"]).map(lambda kind: {"type": kind}),
    st.builds(
        lambda low, span, kind: {"type": kind, "exclusiveMinimum": low, "maximum": low + span},
        st.integers(-200, 200),
        st.integers(1, 50),
        st.sampled_from(["integer", "number"]),
    ),
    st.builds(lambda low: {"type": "string", "minLength": low, "maxLength": low + 2}, st.integers(0, 3)),
    st.sampled_from([{"format": "uuid"}, {"format": "ipv4"}, {"pattern": r"^\d{2}[a-cé]$"}]).map(
        lambda how: {"type": "string"} | how
    ),
    st.lists(TEXTS | st.integers(-9, 9) | st.none(), min_size=1, max_size=3).map(lambda values: {"enum": values}),
    st.sampled_from([{"type": "integer", "multipleOf": 7}, {}]),
)


def composites(inner):
    fields = st.dictionaries(TEXTS, inner, max_size=3)
    return st.one_of(
        fields.map(lambda own: record(**own)),
        fields.map(lambda own: {"type": "object", "properties": own, "additionalProperties": {"type": "null"}}),
        st.builds(
            lambda items, low: {"type": "array", "items": items, "minItems": low, "maxItems": 2},
            inner,
            st.integers(0, 2),
        ),
        st.lists(inner, min_size=2, max_size=2).map(lambda both: {"anyOf": both}),
    )


@pytest.fixture(scope="module", params=[*ON_CPU, *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_GPU)])
def llm(request, tmp_path_factory):
    if importlib.util.find_spec(library := (ON_CPU | ON_GPU)[request.param]) is None:
        pytest.skip(f"needs {library}")
    folder, model = tmp_path_factory.mktemp("model"), POCKET / ("gguf" if request.param == "llamacpp" else "gptq-4bit")
    if request.param == "tokenizer.model":
        ((model := pocket.copy("gptq-4bit", folder)) / "tokenizer.json").unlink()
    elif request.param == "ctransformers":
        model = ggml_files.write_pocket(folder / "pocket.ggmlv3.f16.bin")
    options = {"device": "cpu"} if request.param in ON_CPU else {"runtime": request.param}
    if request.param == "llamacpp":
        options["runtime"] = "llamacpp"
    with LLM(model, max_seq_len=256, **options) as loaded:
        yield loaded


def hot(llm, prompt=HELLO, n=1, seed=0, **given):
    bias = constrained.closers(llm._runtime.served[None].tokenizer.pieces, 12)
    return llm.batch([prompt], n=n, seed=seed, temperature=4, top_k=0, logit_bias=bias, max_new_tokens=150, **given)


def test_answers_to_random_schemas_are_valid(llm):
    reasons = []

    @settings(max_examples=25)
    @given(st.recursive(LEAVES, composites, max_leaves=4), st.integers(0, 999))
    def valid(schema, seed):
        (done,) = hot(llm, seed=seed, json_schema=schema)
        reasons.append(done.finish_reason)
        if done.finish_reason == "stop":
            constrained.check(done.text, schema)

    valid()
    assert reasons.count("stop") > 0.6 * len(reasons)


def test_each_kind_of_constraint_holds_for_a_prompt_and_for_messages(llm):
    choices = ["Yes", " no", "", "é世🦙", "</s>", 'a\n"\\\x7f']
    for prompt in (HELLO, CHAT) if llm.has_chat_template() else (HELLO,):
        assert {done.text for done in hot(llm, prompt, 4, choices=choices)} <= set(choices)
        assert [hot(llm, prompt, choices=[choice])[0].text for choice in choices] == choices
        for kind, value, pattern in [
            ("regex", r"\d{2}/[a-fé]{1,3}", "[0-9]{2}/[a-fé]{1,3}"),
            ("grammar", 'start: N (" + " N)~1..2\nN: /[0-9]/', r"[0-9]( \+ [0-9]){1,2}"),
        ]:
            assert all(re.fullmatch(pattern, done.text) for done in hot(llm, prompt, 2, **{kind: value}))
        constrained.check(hot(llm, prompt, json_schema=TREE)[0].text, TREE)


def test_a_pydantic_class_is_a_schema_and_a_cut_answer_says_so(llm):
    class Pet(BaseModel, extra="forbid"):
        tame: bool

    whole = llm.generate(HELLO, json_schema=Pet, seed=1)
    assert isinstance(Pet.model_validate_json(whole.text).tame, bool) and whole.finish_reason == "stop"
    cut = llm.generate(HELLO, json_schema=Pet, seed=1, max_new_tokens=3)
    assert (cut.finish_reason, cut.token_ids) == ("length", whole.token_ids[:3])


def test_a_bad_constraint_is_refused_before_any_output(llm):
    with pytest.raises(InputError, match="uniqueItems"):
        llm.stream(HELLO, json_schema={"uniqueItems": True})
    with pytest.raises(InputError, match="stop cannot be given with json_schema"):
        llm.batch([HELLO], json_schema=PERSON, stop="}")
    pocket.assert_idle(llm)
