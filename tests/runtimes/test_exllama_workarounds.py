"""What is done before either exllama sees a model. test_conformance.py runs the libraries, on a GPU."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import pocket
from support.pocket import POCKET
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from cogmill import ModelError
from cogmill.formats.config.rope import read_rope
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.peft.adapter import Adapter
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.options import LoadOptions
from cogmill.runtimes import choose
from cogmill.runtimes.outside import exllama, exllama_common, exllamav2_config
from cogmill.sources.locate import locate_model


def checkpoint(folder):
    return open_checkpoint(folder, list(folder.glob("*.safetensors")))


def test_auto_prefers_native_and_falls_back_on_cuda(tmp_path):
    folder, cuda = pocket.copy("exl2-2.8bpw", tmp_path), torch.device("cuda", 0)
    files = locate_model(str(folder), LoadOptions())
    assert choose.choose(files, LoadOptions(), cuda) == "native"
    assert choose.choose(files, LoadOptions(gpu_split=(1, 2)), cuda) == "native"
    pocket.edit_json(folder / "config.json", architectures=["Gemma2ForCausalLM"])
    assert choose.choose(files, LoadOptions(), cuda) == "exllamav2"


def test_exllamav2_is_given_the_settings_that_it_would_miss(tmp_path):
    folder = pocket.copy("gptq-4bit", tmp_path)
    pocket.edit_json(
        folder / "config.json",
        rope_parameters={"rope_type": "linear", "type": "linear", "factor": 2, "rope_theta": 5e5},
    )
    config, _ = exllamav2_config.rewritten(folder, QuantizationConfig("gptq_v2"))
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, {"type": "linear", "factor": 2})
    assert config["quantization_config"]["checkpoint_format"] == "gptq_v2"
    pocket.edit_json(folder / "config.json", ["max_position_embeddings"], architectures=["Qwen2ForCausalLM"])
    assert exllamav2_config.rewritten(folder, QuantizationConfig())[0]["max_position_embeddings"] == 32768
    pocket.edit_json(folder / "config.json", is_causal=False)
    with pytest.raises(ModelError, match="is_causal=False"):
        exllamav2_config.rewritten(folder, QuantizationConfig())
    pocket.edit_json(folder / "config.json", is_causal=True, architectures=["MambaForCausalLM"])
    with pytest.raises(ModelError, match="'MambaForCausalLM' is not supported"):
        exllamav2_config.rewritten(folder, QuantizationConfig())


def test_rope_tables_match_transformers():
    scaling = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e5, "original_max_position_embeddings": 64}
    config = LlamaConfig(hidden_size=128, num_attention_heads=2, max_position_embeddings=256, rope_parameters=scaling)
    cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(200)[None])
    rope = read_rope(json.loads(config.to_json_string()), 64, POCKET)
    got = exllama_common.rope_tables(rope, 64, 200, LoadOptions(), POCKET)
    assert got[0].shape == (1, 1, 200, 64) and pocket.error(torch.cat(got)[:, 0], torch.cat([sin, cos])) < 1e-3
    with pytest.raises(ModelError, match="dynamic RoPE"):
        exllama_common.rope_tables(rope.model_copy(update={"kind": "dynamic"}), 64, 200, LoadOptions(), POCKET)


def test_adapters_get_pefts_scale_and_the_librarys_channel_order():
    shapes, order, path = checkpoint(POCKET / "fp16").shapes, torch.randperm(512), POCKET / "lora-robot"
    up, down = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
    adapter = exllama_common.LibraryAdapter(path, shapes, lambda module: "cpu", {down: order}, {up: order})
    address = adapter.tensors[f"{up}.lora_B.weight"].data_ptr()
    adapter.set_scale(0.5)
    for module, rows, columns in ((up, slice(None), order), (down, order, slice(None))):
        pair = Adapter(path, shapes, {}).pair(module)
        got = adapter.tensors[f"{module}.lora_A.weight"].float() @ adapter.tensors[f"{module}.lora_B.weight"].float()
        assert pocket.error(got, 0.5 * (pair.b @ pair.a).T[rows][:, columns]) < 1e-3
    assert adapter.tensors[f"{up}.lora_B.weight"].data_ptr() == address


def test_adapters_beyond_plain_lora_are_refused(tmp_path):
    folder = pocket.copy("lora-pirate", tmp_path)
    pocket.edit_tensors(
        folder, lambda tensors: tensors.update({"base_model.model.lm_head.weight": torch.zeros(640, 256)})
    )
    with pytest.raises(ModelError, match=r"lm_head.weight is more than plain LoRA"):
        exllama_common.LibraryAdapter(folder, checkpoint(POCKET / "fp16").shapes, lambda module: "cpu", {}, {})


@pytest.mark.parametrize(("layer", "message"), [("3bit-g128", "not 4-bit"), ("4bit-g32-zeropoint0", "zero point of 0")])
def test_gptq_that_they_would_misread_is_refused(tmp_path, layer, message):
    with pytest.raises(ModelError, match=message):
        exllama_common.check_gptq(*pocket.gptq_layer(layer, tmp_path), "exllamav2")


def test_exllama_refuses_what_it_would_drop(tmp_path):
    folder = pocket.copy("gptq-4bit", tmp_path)
    exllama.check_checkpoint(checkpoint(folder), folder)
    pocket.edit_tensors(
        folder, lambda tensors: tensors.update({"model.layers.0.self_attn.q_proj.bias": torch.ones(256)})
    )
    for model, message in ((folder, "biases"), (POCKET / "exl2-2.8bpw", "weights other than GPTQ")):
        with pytest.raises(ModelError, match=f"exllama cannot run {message}"):
            exllama.check_checkpoint(checkpoint(model), model)


@pytest.mark.parametrize(("heads", "size", "inner"), [(4, 64, 512), (6, 128, 608), (32, 100, 8640), (32, 128, 11008)])
def test_exllamas_grids_cover_every_column(heads, size, inner):
    """The grids are worked out as in the library's rope.cu, q4_mlp.cu and q4_attn.cu."""
    shape = checkpoint(POCKET / "fp16").config
    shape = replace(shape, mixers=(replace(shape.attention, heads=heads, kv_heads=heads, head_dim=size),), inner=inner)
    config = exllama.library_config(SimpleNamespace(ExLlamaConfig=lambda path: SimpleNamespace()), shape, POCKET, 64)
    columns_in_block = 32 if config.matmul_no_half2 else 64
    assert -(-size // 32) // 2 // (1 if config.rope_no_half2 else 2) * columns_in_block >= size // 2
    assert -(-inner // 32) // (1 if config.silu_no_half2 else 2) * columns_in_block == inner  # no check of bounds
    assert config.fused_attn == (heads != 6)
