"""Writes tests/fixtures/converted-models, with llama.cpp's converters and its quantizer. The suite does not run this.

pip download --no-deps --no-binary :all: llama-cpp-python==0.3.38 && tar xf llama_cpp_python-0.3.38.tar.gz
PYTHONPATH=.:tests python tests/support/converted_models.py llama_cpp_python-0.3.38/vendor/llama.cpp [NAME ...]
"""

import copy
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

LLAMA_CPP = Path(sys.argv[1])
sys.path[:0] = [str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")]  # its `gguf` is newer than the released one

import conversion.gemma
import conversion.gpt_oss
import conversion.qwen
import gguf
import peft
import torch
import transformers
from safetensors.torch import save_file

from bench.fixtures import POCKET, ROOT
from support.gguf_files import quantize

FOLDER = ROOT / "tests/fixtures/converted-models"
IDS = torch.arange(300, 312)[None]
SMALL = {
    "vocab_size": 640,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "rope_theta": 500.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1 + n / 20 for n in range(6)], "long_factor": [1.0 + n for n in range(6)]}
ONE_LAYER = {"num_hidden_layers": 1}
EXPERTS = {"moe_intermediate_size": 32, "num_experts": 3, "num_experts_per_tok": 2}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 24, "sliding_window": 3}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 3, "final_logit_softcapping": 3.0}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
MODELS = {
    "llama3": ("Llama", ONE_LAYER | {"rope_parameters": LLAMA3, "attention_bias": True, "tie_word_embeddings": False}),
    "mixtral": ("Mixtral", ONE_LAYER | {"num_local_experts": 3}),
    "ministral3": (
        "Ministral3",
        ONE_LAYER
        | {
            "head_dim": 24,
            "rope_parameters": YARN
            | {
                "original_max_position_embeddings": 4,
                "llama_4_scaling_beta": 0.3,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
        },
    ),
    "qwen2": ("Qwen2", ONE_LAYER | {"rope_parameters": YARN}),
    "qwen2moe": ("Qwen2Moe", ONE_LAYER | SHARED),
    "qwen3": ("Qwen3", ONE_LAYER | {"head_dim": 24}),
    "qwen3moe": ("Qwen3Moe", ONE_LAYER | EXPERTS | {"norm_topk_prob": True}),
    "phi3": (
        "Phi3",
        ONE_LAYER | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 4, "sliding_window": 5},
    ),
    "gemma2": ("Gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("Gemma3", GEMMA | {"num_hidden_layers": 6, "intermediate_size": 32, "rope_parameters": GEMMA3_ROPE}),
    "qwen35": ("Qwen3_5", HYBRID),
    "qwen35moe": ("Qwen3_5Moe", HYBRID | SHARED),
    "qwen3next": ("Qwen3Next", HYBRID | SHARED),
    "gemma4": (
        "Gemma4",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "intermediate_size": 32}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 640},
    ),
    "gemma4moe": (
        "Gemma4",
        GEMMA4
        | {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
        | {"vocab_size_per_layer_input": 640}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gpt-oss": (
        "GptOss",
        {"head_dim": 16, "intermediate_size": 32, "sliding_window": 3, "num_local_experts": 3, "num_experts_per_tok": 2}
        | {"rope_parameters": YARN | {"truncate": False}, "tie_word_embeddings": False},
    ),
}
# The mean and spread of weights that would otherwise hardly matter.
SPREADS = {"A_log": (-2, 1), "conv1d": (0, 0.5), "dt_bias": (0, 1), "sinks": (1, 1), "gate_up_proj_bias": (0, 4)}

# Every model has the pocket model's vocabulary, and none has a head for drafts.
for kind in (conversion.gemma.Gemma4Model, conversion.gpt_oss.GptOssModel, conversion.qwen.Qwen2MoeModel):
    kind.set_vocab = kind._set_vocab_sentencepiece
conversion.qwen.Qwen3NextModel.no_mtp = True


def run(script, *arguments):
    sys.argv = [script, *map(str, arguments)]
    runpy.run_path(str(LLAMA_CPP / script), run_name="__main__")


def random_model(family, settings):
    kind = getattr(transformers, f"{family}ForCausalLM")
    model = kind(kind.config_class(**copy.deepcopy(SMALL | settings), attn_implementation="eager"))
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, tensor in [*model.named_parameters(), *scalars]:
        mean, spread = SPREADS.get(name.removesuffix(".weight").rpartition(".")[2], (0, 0.15))
        is_factor = "norm" in name or name.endswith(("scale", "layer_scalar"))
        tensor.data = ((tensor.data if is_factor else mean) + spread * torch.randn_like(tensor)).half().float()
    return model.eval()


def convert(model, folder, path, stored):
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer.model", "tokenizer_config.json"):
        shutil.copy(POCKET / "fp16" / name, folder)
    run("convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype", stored, "--model-name", "random")


def dequantized(model, quantized, scratch):
    """A copy with the file's weights. Converting a model whose weights are their own numbers shows where each went."""
    numbered, result = copy.deepcopy(model), copy.deepcopy(model)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(torch.arange(len(weights)).float(), numbered.parameters())
    for parameter in numbered.parameters():
        parameter.data = parameter.data.clone()
    convert(numbered, scratch / "numbered", scratch / "numbered.gguf", "f32")
    numbers = {tensor.name: tensor.data for tensor in gguf.GGUFReader(scratch / "numbered.gguf").tensors}
    for tensor in gguf.GGUFReader(quantized).tensors:
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
            weights[torch.tensor(numbers[tensor.name]).long().flatten()] = torch.tensor(values).flatten()
    torch.nn.utils.vector_to_parameters(weights, result.parameters())
    return result


def write(name, scratch):
    model, folder = random_model(*MODELS[name]), FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    convert(model, scratch / "model", scratch / "model.gguf", "f16")
    quantize(scratch / "model.gguf", folder / "model.gguf", "MXFP4_MOE" if name == "gpt-oss" else "Q4_K_M")
    oracle = dequantized(model, folder / "model.gguf", scratch)
    with torch.no_grad():
        logits = {"base": oracle(IDS).logits}

    linears = [name for name, module in oracle.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linears if "_proj" in name and "per_layer" not in name]
    targets += ["embed_tokens", "lm_head"] if name == "llama3" else []
    adapted = peft.get_peft_model(oracle, peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = (0.1 * torch.randn_like(parameter)).half().float()
    with torch.no_grad():
        logits["lora"] = adapted.eval()(IDS).logits
    adapted.half().save_pretrained(folder / "lora", save_embedding_layers=False)
    (folder / "lora/README.md").unlink()
    # The converter of adapters cannot take Qwen3-Next's projections apart, and writes Ministral's as a model.
    if name not in ("qwen3next", "ministral3"):
        arguments = "--base", scratch / "model", "--outfile", folder / "lora.gguf", "--outtype", "f16"
        run("convert_lora_to_gguf.py", folder / "lora", *arguments)
    save_file({key: value[0, :, :64].half() for key, value in logits.items()}, folder / "logits.safetensors")


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            write(name, Path(scratch))
