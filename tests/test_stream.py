"""Awkward pieces of text, through the public API. The tokenizer is rewritten so that the model says them."""

import pytest
import tokenizers
from support import pocket
from support.pocket import GREEDY, HELLO

from cogmill import LLM, InputError, Params


@pytest.fixture
def saying(tmp_path, llm):
    prompt = llm.tokenize(HELLO)
    said = list(dict.fromkeys(llm.generate(prompt, **GREEDY).token_ids[:6]))

    def stream(pieces, ends=False, **params):
        words = {n: f"w{n}" for n in range(640)} | dict(zip(said, pieces, strict=False))
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in words.items()}, "w0"))
        tokenizer.decoder = tokenizers.decoders.Sequence(
            [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
        )
        folder = pocket.copy("gptq-4bit", tmp_path / str(len(list(tmp_path.iterdir()))))
        tokenizer.save(str(folder / "tokenizer.json"))
        if ends:
            pocket.edit_json(folder / "generation_config.json", eos_token_id=said[len(pieces)])
        with LLM(folder, device="cpu") as model:
            chunks = model.stream(prompt, **GREEDY, max_new_tokens=len(pieces) + ends, **params)
            texts = [chunk.text for chunk in chunks]
            assert "".join(texts) == chunks.completion.text
            return texts, chunks.completion.finish_reason

    return stream


def test_nothing_of_a_stop_string_is_sent(saying):
    assert saying(["DEF", "G", "HI", "J", "more"], stop="DEFGHIJ") == ([], "stop")


def test_the_earliest_stop_wins_in_either_order(saying):
    assert saying(["xAByCD"], stop=["CD", "AB"]) == saying(["xAByCD"], stop=["AB", "CD"]) == (["x"], "stop")


def test_the_start_of_a_stop_string_is_sent_when_the_text_ends(saying):
    assert saying(["a#", "#"], stop="###") == (["a", "##"], "length")
    assert saying(["a#", "#"], stop="###", ends=True) == (["a", "##"], "stop")


def test_no_stop_ends_the_text_before_the_minimum(saying):
    assert saying(["\n", "a", "b", "c", "d\n", "e\nf"], stop="\n", min_new_tokens=5) == (
        ["\n", "a", "b", "c", "d\n", "e"],
        "stop",
    )


def test_whole_characters_a_leading_space_and_a_real_replacement_character(saying):
    assert saying(["▁a", "<0xE4>", "<0xB8>", "<0x96>", "\ufffd", "<0xF0>"]) == ([" a", "世", "\ufffd"], "length")


def test_more_end_tokens_and_fewer(llm):
    ids = llm.generate(HELLO, **GREEDY).token_ids
    early = llm.generate(HELLO, **GREEDY, stop_token_ids=[ids[2]])
    assert (early.text, early.token_ids, early.finish_reason) == (" I am", ids[:3], "stop")
    assert llm.generate(HELLO, **GREEDY, stop_token_ids=[ids[2]], min_new_tokens=3).completion_tokens > 3
    endless = llm.generate(HELLO, **GREEDY, ignore_eos=True, max_tokens=len(ids) + 2)
    assert (endless.token_ids[:-2], endless.finish_reason) == (ids, "length") and "</s>" not in endless.text
    with pytest.raises(InputError, match="stop_token_ids holds 640"):
        llm.generate(HELLO, stop_token_ids=[640])


def test_special_tokens_can_be_printed_and_still_stop_the_text(llm):
    params = {**GREEDY, "skip_special_tokens": False, "max_tokens": 60}
    whole = llm.generate(HELLO, **params).text
    assert whole == llm.generate(HELLO, **GREEDY).text  # the one that ends the text is not part of it
    assert llm.generate(HELLO, **params, ignore_eos=True).text.startswith(f"{whole}</s>")
    assert llm.generate(HELLO, **params, ignore_eos=True, stop=["</s>", "<s>x"]).text == whole


def test_other_engines_spellings_of_two_parameters():
    assert Params.parse({"max_tokens": 3, "top_k": -1}) == Params(max_new_tokens=3, top_k=0)
    assert Params.parse({"max_tokens": 3, "max_new_tokens": 3}).max_new_tokens == 3
    with pytest.raises(InputError, match="max_new_tokens=4 and max_tokens=3 disagree"):
        Params.parse({"max_tokens": 3, "max_new_tokens": 4})
