"""The tokenizer that is built from a GGUF file gives llama.cpp's ids."""

import json
import random

import gguf
import llama_cpp
import pytest
import tokenizers
from support.pocket import POCKET

from cogmill.formats.gguf import read_header
from cogmill.text.tokenizers.gguf_vocabulary import GgufTokenizer
from cogmill.text.tokenizers.gguf_words import PRE_TOKENIZERS

PIECES = [
    *("the", "The", "THE", "camelCase", "it", "I", "'s", "'LL", "'d", "x", "Über", "été", "e\u0301", "Привет"),
    *("日本", "語", "한국", "नमस्ते", "مرحبا", "🦙", "👩\u200d🔬", "1", "20", "3456", "½", "²", "٣"),
    *(" ", " ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000", ".", ",", "!?", "/", "_", "--", "<", '"'),
]


def varied_texts(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(count)]


def differences(path, texts):
    ours, theirs = GgufTokenizer(read_header(path)), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return [text for text in texts if ours.encode_parts([text]) != theirs.tokenize(text.encode(), add_bos=False)]


def write_vocabulary(path, library, model, pre):
    content, writer = json.loads(library.to_str())["model"], gguf.GGUFWriter(path, "llama")
    spellings = sorted(content["vocab"], key=content["vocab"].get)
    writer.add_tokenizer_model(model), writer.add_tokenizer_pre(pre), writer.add_token_list(spellings)
    writer.add_token_types([3 if s == "<eos>" else 6 if s.startswith("<0x") else 1 for s in spellings])
    writer.add_token_merges([" ".join(pair) for pair in content["merges"]])
    writer.add_bos_token_id(0), writer.add_eos_token_id(0)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    return path


def trained(texts, specials=(), **settings):
    """It learns from whole texts, so its merges cross every boundary that a pre-tokenizer might draw."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=3000, special_tokens=["<eos>", *specials], **settings)
    library.train_from_iterator(texts, trainer)
    return library


@pytest.fixture(scope="module")
def byte_level():
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [to_bytes.pre_tokenize_str(text)[0][0] for text in varied_texts(4000, seed=1)]
    return trained(texts, initial_alphabet=to_bytes.alphabet())


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer(tmp_path, byte_level, pre):
    assert not differences(write_vocabulary(tmp_path / "a.gguf", byte_level, "gpt2", pre), varied_texts(2000))


def test_gemma_4(tmp_path):
    texts = [text.replace(" ", "▁") for text in varied_texts(4000, seed=1) if "🦙" not in text]
    library = trained(texts, [f"<0x{value:02X}>" for value in range(256)])
    assert not differences(write_vocabulary(tmp_path / "a.gguf", library, "gemma4", "gemma4"), varied_texts(2000))


def test_sentencepiece():
    assert not differences(POCKET / "gguf/pocket-Q4_K_M.gguf", varied_texts(3000))
