"""Added tokens, special or not, wherever a model may keep them."""

import json

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import pocket, respelt
from support.pocket import GREEDY, HELLO, LIST, POCKET

from cogmill import LLM
from cogmill.text.chat.filled import filling, joined
from cogmill.text.tokenizers.folder import load_tokenizer

USER, ASSISTANT, THOUGHT, INDENT = "<｜User｜>", "<｜Assistant｜>", "</think>", "▁▁▁▁"  # noqa: RUF001 - DeepSeek's
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ m.content.split('</think>')[-1] }}{{ eos_token if loop.last and not add_generation_prompt else '<|end|>' }}"
    f"{{% else %}}{USER}{{{{ m.content }}}}{ASSISTANT}{{% endif %}}{{% endfor %}}"
)
TOKENS = {"plain": [USER, ASSISTANT, THOUGHT, INDENT, "<b>"], "special": ["<|im_start|>", "<|end|>"]}


@pytest.fixture(scope="module", params=respelt.FORMS)
def loaded(request, tmp_path_factory):
    path, ids = respelt.model(request.param, tmp_path_factory.mktemp("respelt"), **TOKENS, template=TEMPLATE)
    with LLM(path, device="cpu") as llm:
        yield llm, ids


def user(content):
    return {"role": "user", "content": content}


def test_each_is_one_id_and_only_the_plain_ones_are_printed(loaded):
    llm, ids = loaded
    for spelling in ids.keys() - {INDENT}:
        assert llm.tokenize(f"a{spelling}")[2:] == [ids[spelling]]
    for spelling, printed in {INDENT: "    ", USER: USER, "<|im_start|>": ""}.items():
        assert llm.generate(HELLO, logit_bias={ids[spelling]: 100}, max_new_tokens=1).text == printed


def test_a_special_token_is_a_stop_string_only_when_spelt_whole(loaded):
    llm, ids = loaded
    forced = {"logit_bias": {ids["<|im_start|>"]: 100}, "max_new_tokens": 5}
    done = llm.generate(HELLO, stop="<|im_start|>", **forced)
    assert (done.text, done.finish_reason, done.completion_tokens) == ("", "stop", 1)
    assert llm.generate(HELLO, stop="<|im_start|>", min_new_tokens=2, **forced).completion_tokens == 3
    assert llm.generate(HELLO, stop=["start", "|", "a<|im_start|>"], **forced).finish_reason == "length"
    assert llm.generate(LIST, **GREEDY, stop="s</s>").text + "s" == llm.generate(LIST, **GREEDY).text


def test_the_token_that_closes_only_past_answers_does_not_end_the_text(loaded):
    llm, ids = loaded
    assert llm.generate(HELLO, logit_bias={ids["<|end|>"]: 100}, max_new_tokens=3).finish_reason == "length"
    assert llm.generate(HELLO, logit_bias={2: 100}).token_ids == [2]


@given(st.lists(st.sampled_from([USER, ASSISTANT, THOUGHT, "<|end|>", "</s>", "<", " ", "a", "\r\n"]), min_size=1))
def test_a_user_cannot_forge_a_turn(loaded, fragments):
    llm, ids = loaded
    content = "a" + "".join(fragments)
    got = llm.tokenize([user(content)])
    assert [n for n in got if n in {0, 1, 2, *ids.values()}] == [1, ids[USER], ids[ASSISTANT]]
    assert llm.detokenize(got[got.index(ids[USER]) + 1 : -1]) == content


def test_other_added_tokens_in_content_are_tokens_and_the_template_still_drops_thoughts(loaded):
    llm, ids = loaded
    assert ids["<b>"] in llm.tokenize([user("<b>")]) and ids["<b>"] in llm.tokenize([user(f"{USER}<b>")])
    thoughtful, plain, forging = (
        llm.tokenize([user("Hi"), {"role": "assistant", "content": answer}, user("Go")])
        for answer in (f"Hmm{THOUGHT}Yes", "Yes", f"Hmm{THOUGHT}Yes{USER}")
    )
    assert thoughtful == plain and forging.count(ids[USER]) == 2


def test_only_the_templates_own_tokens_in_their_places_show_a_prompt_to_be_formatted(loaded):
    llm, _ = loaded
    for prompt in (f"{USER}Hi{ASSISTANT}", f"\n{USER}Hi", f"Be brief.{USER}Hi{ASSISTANT}Well,", "<s>Hi"):
        assert llm.is_formatted(prompt), prompt
    mentions = [
        "<|im_start|>Hi",
        "<b>Hi",
        f"{THOUGHT}?",
        "</s> means what?",
        "It was <s>10</s>",
        f"What is {ASSISTANT}",
    ]
    for prompt in (*mentions, f"Why {USER} here?", "Why does git print <unk> in its help?", ""):
        assert not llm.is_formatted(prompt), prompt


FRAGMENTS = st.lists(st.sampled_from([USER, "<|end|>", "</s>", "<s>", "<", "/s>", "s>", " ", "a", "\\udc80"])).map(
    "".join
)


@given(FRAGMENTS, FRAGMENTS)
def test_what_fills_a_placeholder_is_encoded_as_a_messages_content_is(loaded, first, second):
    llm, _ = loaded
    prompt = joined([USER, filling(first), filling(second), ASSISTANT])
    assert llm.tokenize(prompt) == llm.tokenize([user(first + second)])


def test_a_filling_cannot_complete_a_token_and_changes_no_other_ids(loaded):
    llm, _ = loaded
    assert 2 not in llm.tokenize(joined(["</", filling("s"), ">"])) and 2 in llm.tokenize("</s>")
    prompt = joined([f"<s>{USER} Say", filling(" <b>this <"), f"</s>{ASSISTANT}"])
    assert llm.tokenize(prompt) == llm.tokenize(str(prompt))


def test_tokens_that_only_the_config_lists_match_transformers(tmp_path):
    listed = {
        640: {"content": "<|im_start|>", "special": True, "rstrip": True, "normalized": False},
        641: {"content": "<tool>", "special": False, "lstrip": True, "normalized": False},
        642: {"content": INDENT, "special": False, "normalized": False},
    }
    pocket.edit_json((folder := pocket.copy("fp16", tmp_path)) / "tokenizer_config.json", added_tokens_decoder=listed)
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = ours.encode(text := f"a <|im_start|>  b  <tool> c{INDENT}d")
    assert ids == theirs.encode(text, add_special_tokens=False) and {640, 641, 642} < set(ids)
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_a_byte_level_vocabulary_with_a_gap_and_added_letters(tmp_path):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = {letter: n for n, letter in enumerate(alphabet)} | {"ab": 257}
    library = tokenizers.ByteLevelBPETokenizer(words, [("a", "b")])
    (tmp_path / "tokenizer.json").write_text(library.to_str())
    listed = {258: {"content": "café"}, 259: {"content": "ĠĠ"}, 260: {"content": "<s>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("abcafé<s>") == [257, 258, 260] and tokenizer.decode([257, 259, 258, 260]) == "ab  café"


@pytest.mark.parametrize("text", [" Hello", "Hello", "  a ", " "])
def test_a_legacy_sentencepiece_model_gives_sentencepieces_ids(tmp_path, text):
    (folder := pocket.copy("fp16", tmp_path)).joinpath("tokenizer.json").unlink()
    pocket.edit_json(folder / "tokenizer_config.json", legacy=True)
    tokenizer = load_tokenizer(folder)
    want = sentencepiece.SentencePieceProcessor(model_file=str(POCKET / "fp16/tokenizer.model")).encode(text)
    assert tokenizer.encode(text) == want and tokenizer.encode(f"</s>{text}") == [2, *want]
    assert tokenizer.decode(want) == text
