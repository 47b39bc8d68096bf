import struct

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from support import ggml_files, oracle, pocket, respelt
from support.pocket import ANSWERS, GREEDY, HELLO, POCKET

from cogmill import LLM, InputError, ModelError
from cogmill.runtimes import choose

GGUF, GGUF_LORA = POCKET / "gguf/pocket-Q4_K_M.gguf", POCKET / "gguf/lora-pirate.gguf"


def test_auto_reads_contents_not_names_and_logs_its_choice(tmp_path, caplog):
    key = b"llama.context_length" + struct.pack("<I", 4)  # and its type
    (tmp_path / "model.bin").write_bytes(
        GGUF.read_bytes().replace(key + struct.pack("<I", 512), key + struct.pack("<I", 4096))
    )
    with caplog.at_level("INFO"), LLM(tmp_path, threads=1) as llm:
        assert llm.context_length == 4096 and "native runtime" in caplog.text


def test_a_missing_library_names_its_install_command(monkeypatch):
    monkeypatch.setattr(choose.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(
        ModelError, match=r"llamacpp runtime is not installed. Run: pip install llama.*-f cog.full.yaml"
    ):
        LLM(GGUF, runtime="llamacpp")


def test_llamacpp_reuses_whole_chunks_of_a_shared_prefix(monkeypatch):
    with LLM(GGUF, runtime="llamacpp", device="cpu", loras={"a": GGUF_LORA}) as llm:
        starts, evaluate = [], llm._runtime.evaluate
        monkeypatch.setattr(
            llm._runtime, "evaluate", lambda ids, at, **kw: starts.append(at) or evaluate(ids, at, **kw)
        )
        for prompt, params, want in [
            ([5] * 200, {}, 0),
            ([5] * 150 + [6] * 50, {}, 128),
            ([5] * 128, {}, 64),
            ([5] * 128, {"cache_salt": "mine"}, 0),
            ([5] * 128, {"cache_salt": "mine"}, 64),
            ([5] * 128, {}, 0),
            ([5] * 128, {"lora": "a"}, 0),
        ]:
            starts.clear()
            llm.generate(prompt, max_new_tokens=1, **params)
            assert starts[0] == want


@pytest.mark.parametrize("options", [{"rope_scale": 4}, {"rope_alpha": 30}])
def test_llamacpp_rope_options_mean_what_they_mean_natively(options):
    ids, plain = pocket.expected("fp16")
    with LLM(GGUF, runtime="llamacpp", device="cpu", **options) as llm, pocket.load("fp16", **options) as native:
        got, want = llm.logits(ids), native.logits(ids)
        assert llm.context_length == native.context_length
    assert pocket.error(got, want) < 0.15 and pocket.error(got, want) < pocket.error(got, plain)


def test_llamacpp_refusals(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "other.gguf", "llama")
    writer.add_string("adapter.type", "lora")
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.zeros((8, 4096), np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    for cut in (5000, -100):
        (tmp_path / f"cut{cut}.gguf").write_bytes(GGUF.read_bytes()[:cut])
    for model, options, message in [
        (GGUF, {"loras": {"a": tmp_path / "other.gguf"}}, r"other.gguf.*\[4096, 8\].*\[256, 256\]"),
        (GGUF, {"loras": {"a": POCKET / "lora-pirate"}}, "not a GGUF adapter: convert it"),
        (GGUF, {"gpu_layers": 2, "device": "cpu"}, "gpu_layers=2 cannot be had"),
        (GGUF, {"gpu_split": "1,2"}, "does not take gpu_split"),
        (GGUF_LORA, {}, "is an adapter, not a model"),
        (tmp_path / "cut5000.gguf", {}, "cut5000.gguf is damaged or cut short"),
        (tmp_path / "cut-100.gguf", {}, "cut-100.gguf could not be loaded.*(corrupted|incomplete)"),
    ]:
        with pytest.raises((ModelError, InputError), match=message):
            LLM(model, runtime="llamacpp", **options)


@pytest.mark.parametrize("runtime", ["native", "llamacpp"])
def test_a_gguf_adapter_with_its_own_chat_template(tmp_path, runtime):
    adapter = respelt.edited_gguf(GGUF_LORA, tmp_path / "a.gguf", template="Arr {{ messages[0].content }}")
    chat = [{"role": "user", "content": "Hi"}]
    with LLM(GGUF, runtime=runtime, device="cpu", loras={"own": adapter, "plain": GGUF_LORA}) as llm:
        said = [llm.detokenize(llm.tokenize(chat, lora)) for lora in ("own", "plain", None)]
    assert said == ["Arr Hi", pocket.ask("Hi"), pocket.ask("Hi")]


def test_a_ggml_file_alone_uses_its_own_vocabulary(tmp_path, llm):
    with LLM(ggml_files.write_pocket(tmp_path / "model.bin"), device="cpu") as ggml:
        assert (ggml.runtime, ggml.context_length) == ("ctransformers", 2048)
        assert ggml.tokenize(HELLO + "🦙" * 50) == llm.tokenize(HELLO + "🦙" * 50)
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(POCKET / "fp16/tokenizer.model"))
        assert ggml.tokenize(" Hello") == pieces.encode(" Hello", add_bos=True)
        assert ggml.generate(HELLO, **GREEDY).text == ANSWERS[HELLO]["base"]
        with pytest.raises(InputError, match=r"cannot encode '\\x00'"):
            ggml.tokenize("a\0b")


def test_another_ggml_type_given_or_inferred(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=128, n_positions=64, n_embd=64, n_head=2, n_layer=2, initializer_range=0.1
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    path, ids = ggml_files.write_gpt2(tmp_path / "model.bin", model), torch.randint(127, (20,)).tolist()
    with pytest.raises(ModelError, match="set model_type to one of"):
        LLM(path)
    with pytest.raises(ModelError, match="not of model_type='llama'"):
        LLM(path, model_type="llama", device="cpu")
    with pytest.raises(InputError, match="max_seq_len=65 is past this model's 64"):
        LLM(path, model_type="GPT-2", device="cpu", max_seq_len=65)
    with LLM(path.rename(tmp_path / "gpt-2-tiny.bin"), device="cpu") as llm:
        assert pocket.error(llm.logits(ids), oracle.logits(model, ids)) < 0.01
        assert llm.detokenize(llm.tokenize("Hi there")) == "Hi there"


def test_ggml_refusals(tmp_path):
    path = ggml_files.write_pocket(tmp_path / "model.bin")
    for options in ({"loras": {"a": GGUF_LORA}}, {"rope_scale": 2}):
        with pytest.raises(InputError, match=f"ctransformers runtime does not take {next(iter(options))}"):
            LLM(path, **options)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(ModelError, match=r"model.bin is damaged"):
        LLM(path, device="cpu")
