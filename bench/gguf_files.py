"""GGUF files of SmolLM2, quantized by llama.cpp itself."""

import ctypes
import json
import os
import tempfile
from pathlib import Path

import gguf
from safetensors.torch import load_file

from cogmill.options import LoadOptions
from cogmill.sources.locate import locate_model

_SMALL, _LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FILES = {"135m-q4_0": (_SMALL, "Q4_0"), "1.7b-q4_0": (_LARGE, "Q4_0"), "1.7b-q4_k_m": (_LARGE, "Q4_K_M")}


def gguf_file(work: Path, name: str) -> Path:
    """One of FILES, which is written into `work` unless it is there."""
    (model, file_type), path = FILES[name], work / f"smollm2-{name}.gguf"
    if not path.exists():
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            convert(locate_model(model, LoadOptions()).folder, plain := Path(scratch, "plain.gguf"))
            quantize(plain, quantized := Path(scratch, "quantized.gguf"), file_type)
            quantized.replace(path)
    return path


def convert(folder: Path, path: Path) -> None:
    """Write a checkpoint with SmolLM2's architecture and tokenizer as GGUF, in float16."""
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, "llama")
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    add_llama_settings(writer, folder)
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's RoPE turns neighbouring rows together
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]) or name, stored.numpy())
    finish(writer)


def add_llama_settings(writer: gguf.GGUFWriter, folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    content = json.loads((folder / "tokenizer.json").read_text())
    ids, special = content["model"]["vocab"], {token["id"] for token in content["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(ids))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def quantize(source: Path, target: Path, file_type: str) -> None:
    """As `llama-quantize` does by default, which gives some matrices more bits than the rest."""
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {file_type}")
