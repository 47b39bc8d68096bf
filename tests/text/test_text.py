"""Tokenizers, incremental decoding and stop strings."""

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import pocket
from support.pocket import POCKET

from cogmill.text.answer.stops import StopMatcher, Stops
from cogmill.text.tokenizers.decoder import Decoder
from cogmill.text.tokenizers.folder import load_tokenizer

FRAGMENTS = ["a", " the", "USER:", " ", "  ", "\n", "\0", "🦙", "世界", "é", "\ufffd", "<s>", "</s>", "<", "12"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


@pytest.fixture(scope="module", params=["tokenizer.json", "tokenizer.model", "byte-level"])
def pair(request, tmp_path_factory):
    """Ours, and transformers' for the same vocabulary."""
    folder = pocket.copy("fp16", tmp_path_factory.mktemp("tokenizer"))
    if request.param == "byte-level":
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(
            FRAGMENTS * 3, vocab_size=280, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
        )
        trained.enable_truncation(3)  # as quantizers leave it
        trained.save(str(folder / "tokenizer.json"))
        return load_tokenizer(folder), transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json")
        )
    if request.param == "tokenizer.model":
        (folder / "tokenizer.json").unlink()
    return load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(POCKET / "fp16")


@given(text=TEXTS)
def test_encoding_matches_transformers(pair, text):
    assert pair[0].encode(text) == pair[1].encode(text, add_special_tokens=False)


@given(text=TEXTS, limit=st.integers(0, 30))
def test_streamed_text_is_whole_characters_and_text_stays_text(pair, text, limit):
    tokenizer = pair[0]
    ids = tokenizer.encode_parts([1, text] if text else [1])
    assert not tokenizer.special_ids & set(ids[1:])
    decoder = Decoder(tokenizer)
    pieces = [decoder.push(token) for token in ids]
    assert "".join(pieces) == text and text.startswith("".join(pieces[:limit]))


def test_invalid_bytes_become_replacement_characters():
    tokenizer = load_tokenizer(POCKET / "fp16")
    decoder = Decoder(tokenizer)
    assert [decoder.push(tokenizer.pieces.index(piece)) for piece in (b"\xf0", b"a", b"\x80")] == [
        "",
        "\ufffda",
        "\ufffd",
    ]


def test_tokens_added_beside_a_sentencepiece_model(tmp_path):
    (folder := pocket.copy("fp16", tmp_path)).joinpath("tokenizer.json").unlink()
    (folder / "added_tokens.json").write_text('{"<|im_end|>": 640, "<tool>": 641}')
    pocket.edit_json(folder / "tokenizer_config.json", eos_token={"content": "<|im_end|>"})
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("<tool><|im_end|>") == [641, 640] and tokenizer.end_ids == {2, 640}
    assert tokenizer.decode([641, 640]) == "<tool>"


def stream(stops, pieces):
    matcher, sent = StopMatcher(stops), []
    for piece in pieces:
        sent.append(matcher.push(piece))
        if matcher.stopped:
            return sent
    return [*sent, matcher.flush()]


@given(stops=st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), pieces=st.lists(st.text("abc", max_size=3)))
def test_the_text_ends_at_the_earliest_stop(stops, pieces):
    text = ""
    for piece in pieces:
        text += piece
        if found := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(found)]
            break
    assert "".join(stream(stops, pieces)) == text


@given(
    stops=st.lists(st.lists(st.sampled_from(["a", "\n", "<s>"]), min_size=1, max_size=3).map("".join), max_size=3),
    said=st.lists(st.sampled_from(["a", "\n", "\na", "<s>"]), max_size=8),
)
def test_stops_that_hold_a_special_token(pair, stops, said):
    """One that spells the token matches it. The others match the printed text, which lacks it."""
    whole = want = ""
    for piece in said:
        whole += piece
        want = whole.replace("<s>", "")
        ends = [want.index(stop) for stop in stops if stop in want]
        ends += [len(whole[: whole.index(s)].replace("<s>", "")) for s in stops if "<s>" in s and s in whole]
        if ends:
            want = want[: min(ends)]
            break
    matcher, sent = Stops(stops, pair[0]), ""
    for piece in said:
        sent += matcher.push(*((1, "") if piece == "<s>" else (100, piece)), armed=True)
        if matcher.stopped:
            break
    else:
        sent += matcher.flush()
    assert sent == want
