"""Masks, for each kind of tokenizer and with no model: any walk that they allow is a match."""

import random
import re

import numpy as np
import pytest
import tokenizers
from llguidance import LLParserLimits
from support import constrained, pocket
from support.constrained import PERSON, TREE

from cogmill import Params
from cogmill.engine.guide import Guide
from cogmill.engine.sampling import Sampling
from cogmill.formats import gguf
from cogmill.grammar import constraints, grammars
from cogmill.grammar.lexicon import Spelling, allows
from cogmill.grammar.markers import Thoughts, Trigger
from cogmill.text.tokenizers.folder import load_tokenizer

END = 2
OVERRUNS = [">\n", ">\n\n", ">{", '>{"', ">x", ">>", "k>", '{"', '{"x']


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """Byte-level, with tags as Qwen has them, and tokens that run across the end of a marker."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained._tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [*OVERRUNS, "\n\n", " a", "name", "age"] * 3
    trained.train_from_iterator(texts, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    trained.add_tokens(["<think>", "</think>", "<call>"])
    trained.save(str((folder := pocket.copy("fp16", tmp_path_factory.mktemp("merged"))) / "tokenizer.json"))
    tokenizer = load_tokenizer(folder)
    assert {text.encode() for text in OVERRUNS} <= set(tokenizer.pieces)
    return tokenizer


@pytest.fixture(scope="module", params=["tokenizer.json", "tokenizer.model", "GGUF", "byte-level"])
def tokenizer(request, tmp_path_factory, merged):
    if request.param == "GGUF":
        pytest.importorskip("llama_cpp")
        from cogmill.runtimes.outside.llamacpp import LlamaCppTokenizer

        return LlamaCppTokenizer(path := pocket.POCKET / "gguf/pocket-Q4_K_M.gguf", gguf.read_model([path]))
    folder = pocket.copy("fp16", tmp_path_factory.mktemp("tokenizer"))
    if request.param == "tokenizer.model":
        (folder / "tokenizer.json").unlink()
    return merged if request.param == "byte-level" else load_tokenizer(folder)


def guide_for(tokenizer, thoughts=None, triggers=(), drops_space=False, vocabulary=None, ends=(END,), **given):
    params, compiler = Params.parse(given), constrained.compiler_for(tokenizer)
    constraint = compiler.compile(grammars.of(params), params, ends, thoughts, triggers, drops_space)
    return Guide(constraint, Sampling(params, 0, ends, vocabulary or len(tokenizer.pieces), constraint=constraint))


def allowed(guide):
    (mask,) = guide.masks()
    return np.flatnonzero(
        np.unpackbits((guide.free if mask is None else mask).view(np.uint8), bitorder="little")
    ).tolist()


def walk(tokenizer, guide, rng):
    ids, closers = [], constrained.closers(tokenizer.pieces, 1)
    while (token := rng.choices(some := allowed(guide), [60 if n in closers else 1 for n in some])[0]) != END:
        guide.advance(token)
        ids.append(token)
    return ids


def text_of(tokenizer, ids):
    return b"".join(map(tokenizer.printed, ids)).decode()


def write(tokenizer, guide, *pieces):
    for piece in pieces:
        token = tokenizer.pieces.index(piece.encode())
        assert token in allowed(guide), piece
        guide.advance(token)
    return guide


def next_pieces(tokenizer, guide):
    return {tokenizer.pieces[n].decode(errors="replace") for n in allowed(guide)}


@pytest.mark.parametrize("text", ["name", " the red", "  a", "\n\n", "é🦙", "</s>", "<call>", "▁a", '"age": '])
def test_forced_text_is_spelt_to_the_byte_and_in_ordinary_tokens(tokenizer, text):
    ids = (spelling := Spelling(tokenizer))(text.encode())
    assert text_of(tokenizer, ids) == text and spelling.reserved.isdisjoint(ids)
    assert text_of(tokenizer, walk(tokenizer, guide_for(tokenizer, choices=[text]), random.Random(0))) == text


def test_forced_text_is_spelt_as_the_tokenizer_spells_it(tokenizer):
    text = " the red fox went to the hill"
    assert tokenizer.encode_parts(["a" + text])[1:] == guide_for(tokenizer, choices=[text]).forced()


@pytest.mark.parametrize("schema", [PERSON, TREE], ids=["person", "tree"])
def test_looking_ahead_gives_the_masks_of_later_steps_and_leaves_no_trace(tokenizer, schema):
    rng = random.Random(0)
    for _ in range(6):
        ids = [*walk(tokenizer, guide_for(tokenizer, json_schema=schema), rng), END]
        constrained.check(text_of(tokenizer, ids), schema)
        plain, drafting, want = *(guide_for(tokenizer, json_schema=schema) for _ in "ab"), []
        for token in ids:
            want.append(plain.masks()[0].tolist())
            plain.advance(token)
        for at, token in enumerate(ids):
            forced, right = drafting.forced(), ids[at : at + rng.randrange(5)]
            assert forced[:1] in ([], [token])
            masks = drafting.masks([*right, rng.choice([END, *ids]), token])
            assert [mask.tolist() for mask in masks[: len(right) + 1]] == want[at : at + len(right) + 1]
            drafting.advance(token)


def test_a_draft_that_spells_forced_text_otherwise_is_refused(merged):
    guide = guide_for(merged, choices=["name"])
    assert len(guide.masks([merged.pieces.index(letter) for letter in (b"n", b"a")])) == 1
    assert len(guide.masks([merged.pieces.index(b"name"), END, END])) == 2 and next_pieces(merged, guide) == {"name"}


def test_a_dead_end_allows_not_even_the_end_and_a_draft_that_leads_there_does_no_harm(merged):
    guide, a = guide_for(merged, grammar='start: "b" | "a" never\nnever: never'), merged.pieces.index(b"a")
    assert len(guide.masks([a])) == 1
    assert next_pieces(merged, write(merged, guide, "b")) == {"</s>"} and guide.failure is None
    guide = write(merged, guide_for(merged, grammar='start: "b" | "a" never\nnever: never'), "a")
    assert allowed(guide) == [] and guide.failure.startswith("grammar could not be followed to its end: no text")


def test_a_pattern_that_grows_without_bound_fails_and_takes_no_other_answer_with_it(merged, monkeypatch):
    monkeypatch.setattr(constraints, "_LIMITS", LLParserLimits(max_lexer_states=500, verbose_errors=False))
    given, rng = {"regex": "[az]*a[az]{20}|bcd"}, random.Random(0)
    greedy, modest = guide_for(merged, **given), write(merged, guide_for(merged, **given), "b")
    for _ in range(2000):
        if allowed(greedy):
            greedy.advance(merged.pieces.index(rng.choice([b"a", b"z"])))
    assert "too complex" in greedy.failure
    assert next_pieces(merged, write(merged, modest, "c", "d")) == {"</s>"}
    assert len(guide_for(merged, **given).masks([merged.pieces.index(b"z")])) == 2  # it has a sound lexer again


def test_answers_that_outgrow_their_lexer_have_it_compiled_again_for_a_bounded_time(merged, monkeypatch):
    monkeypatch.setattr(constraints, "_RENEWAL_SECONDS", 1e-12)
    params = Params(grammar='start: "x" never\nnever: never')
    constraint = constrained.compiler_for(merged).compile(grammars.of(params), params, {END})
    guides = [Guide(constraint, Sampling(params, 0, {END}, len(merged.pieces))) for _ in range(8)]
    assert [allowed(write(merged, guide, "x")) for guide in guides] == [[]] * 8
    assert constraint.renewals == 1


@pytest.mark.parametrize(
    "given",
    [
        {"regex": "cc{40000}"},
        {"regex": "((c{100}){100}){100}"},
        {"choices": ["c" * 40000]},
        {"json_schema": {"const": "c" * 40000}},
        {"json_schema": {"type": "string", "pattern": "^c*$", "minLength": 40000}},
        {"grammar": 'start: "cc" start'},
    ],
    ids=lambda given: str(given)[:30],
)
def test_a_long_text_is_held_by_masks_and_never_followed_to_its_end(merged, given):
    guide = write(merged, guide_for(merged, **given), *('"c' if "json_schema" in given else "c"))
    assert guide.forced() == [] and next_pieces(merged, guide) == {"c"}


def test_an_ordinary_token_that_is_named_by_its_id_survives_a_look_ahead(merged):
    guide = guide_for(merged, grammar=f'start: <[{(name := merged.pieces.index(b"name"))}]> "b"')
    assert len(guide.masks([name])) == 2 and next_pieces(merged, write(merged, guide, "name")) == {"b"}


def test_a_token_that_is_named_by_its_id_is_not_taken_for_another_with_its_bytes(tokenizer):
    twins = [n for n, piece in enumerate(tokenizer.pieces) if piece == b"b"]  # the byte and the letter, if it has both
    for ids in (twins, twins[::-1], twins[-1:] * 3):
        guide = guide_for(tokenizer, grammar=f"start: {' '.join(map(grammars.marker, ids))}")
        assert walk(tokenizer, guide, random.Random(0)) == ids


def test_whitespace_is_bounded_and_digits_are_ascii(merged):
    guide = write(merged, guide_for(merged, json_schema={"type": "array"}), "[", *" " * 20)
    assert " " not in next_pieces(merged, guide)
    for given, start in [({"regex": r"\d"}, ""), ({"json_schema": {"type": "string", "pattern": r"^\d$"}}, '"')]:
        assert next_pieces(merged, write(merged, guide_for(merged, **given), *start)) == set("0123456789")


def test_special_tokens_and_tags_match_only_by_id(merged):
    call = merged.added["<call>"]
    assert not {0, 1, call} & set(allowed(guide_for(merged, regex="(?s:.)+")))
    assert allowed(guide_for(merged, grammar=f"start: <[1]> | {grammars.marker(call)}")) == [1, call]


def test_every_end_token_waits_for_a_match_and_tokens_beyond_the_model_are_never_allowed(merged):
    guide = guide_for(merged, ends=(1, END), vocabulary=90, regex="(?s:.)+")
    assert min(allowed(guide)) == 3 and max(allowed(guide)) == 89
    assert allowed(write(merged, guide, "a"))[:3] == [1, END, 3]
    assert guide_for(merged, vocabulary=100, choices=["name"]).forced() == []


@pytest.mark.parametrize("regex", ["(yes|no)", " {1,2}a|b", " ?"])
def test_the_space_that_a_reader_drops_is_no_part_of_the_match(tokenizer, regex):
    rng = random.Random(0)
    texts = {
        text_of(tokenizer, walk(tokenizer, guide_for(tokenizer, drops_space=True, regex=regex), rng)) for _ in range(30)
    }
    assert all(re.fullmatch(regex, text.removeprefix(" ")) for text in texts) and any(t[:1] == " " for t in texts)


@pytest.mark.parametrize("by_id", [True, False])
def test_the_grammar_begins_after_the_thoughts(merged, by_id):
    markers = [merged.added["<think>"], merged.added["</think>"]] if by_id else ["<t>", "</t>"]
    opening, closing = (["<think>"], ["</think>"]) if by_id else markers
    for opened in (True, False):
        guide = guide_for(merged, Thoughts(*markers, opened), json_schema=PERSON)
        if not opened:
            assert next_pieces(merged, guide) == {"{", '{"', opening[0]}
            write(merged, guide, *opening)
        assert not write(merged, guide, "x", "<", "x").active and guide.masks() == [None]
        assert not allows(guide.free, END) and allows(guide.free, 1)
        assert next_pieces(merged, write(merged, guide, *closing)) == {"\n", "\n\n", "{", '{"'}
        assert next_pieces(merged, write(merged, guide, "\n", "\n")) == {"{", '{"'}
        constrained.check(text_of(merged, walk(merged, guide, random.Random(0))), PERSON)
    direct = write(merged, guide_for(merged, Thoughts(*markers, False), json_schema=PERSON), "{")
    constrained.check("{" + text_of(merged, walk(merged, direct, random.Random(0))), PERSON)


def test_newlines_after_thoughts_cannot_be_taken_for_the_answers_own(merged):
    guide = write(merged, guide_for(merged, Thoughts("<t>", "</t>", True), regex="\na|b"), *"</t>")
    assert text_of(merged, walk(merged, guide, random.Random(0))) in ("\n\n\na", "\n\nb")


def test_a_token_may_run_past_a_marker_only_into_a_match(merged):
    guide = write(merged, guide_for(merged, Thoughts("<t>", "</t>", False), json_schema=PERSON), *"<t", ">x", *"</t")
    assert guide.active and set(OVERRUNS) - next_pieces(merged, guide) == {">x", ">>"}
    constrained.check('{"' + text_of(merged, walk(merged, write(merged, guide, '>{"'), random.Random(0))), PERSON)
    guide = guide_for(merged, triggers=[Trigger("<k>")], grammar='start: "<k>\\nb"')
    assert not guide.active and set(OVERRUNS) - next_pieces(merged, write(merged, guide, *"<<k")) == set(OVERRUNS[1:6])
    assert next_pieces(merged, write(merged, guide, ">\n")) == {"b"}


def test_a_trigger_counts_outside_the_thoughts_and_where_it_may_stand(merged):
    think, done, call = (merged.added[tag] for tag in ("<think>", "</think>", "<call>"))

    def after(*pieces):
        triggers, lark = [Trigger(call), Trigger("[!", at_start=True)], f'start: (<[{call}]> | "[!") "b"'
        guide = write(merged, guide_for(merged, Thoughts(think, done, False), triggers, grammar=lark), *pieces)
        assert guide.active == (next_pieces(merged, guide) == {"b"}) == (END not in allowed(guide))
        return guide.active

    assert after("<call>") and after("x", "<call>") and after("\n", *" [!") and after("x", "<think>", "<call>")
    assert after("<think>", "x", "</think>", "\n\n", *"[!") and after("\n", "<think>", "</think>", "<call>")
    assert not (
        after() or after(*"x[!") or after(*"[ !") or after(*"<call>") or after("\n", "<think>", "<call>", *"[!")
    )
