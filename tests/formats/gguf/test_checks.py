"""Damage that llama.cpp would meet with an assertion, which ends the process, is found by our reader first."""

import pytest
from gguf import GGUFReader, GGUFWriter
from support.pocket import POCKET

from cogmill import ModelError
from cogmill.formats import gguf

MODEL = POCKET / "gguf/pocket-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("key", "bit"),
    [
        ("block_count", 15),
        ("block_count", 1),
        ("attention.head_count_kv", 31),
        ("attention.value_length", 31),
        ("attention.layer_norm_rms_epsilon", 31),
    ],
)
def test_a_setting_out_of_range(tmp_path, key, bit):
    field, data = GGUFReader(MODEL).fields[f"llama.{key}"], bytearray(MODEL.read_bytes())
    data[field.offset + sum(part.nbytes for part in field.parts[:-1]) + bit // 8] ^= 1 << bit % 8
    (tmp_path / "a.gguf").write_bytes(data)
    with pytest.raises(ModelError, match=rf"a\.gguf is damaged: 'llama\.{key}' is"):
        gguf.read_model([tmp_path / "a.gguf"])


def test_a_token_listed_twice(tmp_path):
    (tmp_path / "a.gguf").write_bytes(MODEL.read_bytes().replace(b"<0x41>", b"<0x40>"))
    with pytest.raises(ModelError, match="the token '<0x40>' is listed twice"):
        gguf.read_model([tmp_path / "a.gguf"])


def test_a_model_that_attends_both_ways(tmp_path):
    writer = GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_causal_attention(False)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    with pytest.raises(ModelError, match="only a causal model"):
        gguf.read_model([tmp_path / "a.gguf"])
