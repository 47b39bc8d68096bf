"""Checkpoints with a real model's shapes and random weights, in the layouts that the real quantizers write."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file
from torch import Tensor

from cogmill.formats.config.model import is_expert, read_config

Mix = Sequence[tuple[int, int, float]]  # EXL2: (bits, group size, share of the rows), widest first


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    # With experts it is a Qwen3-MoE, whose heads have 128 channels, and `inner` is one expert's width.
    experts: int = 0
    top_k: int = 0
    dense_layers: int = 0  # the first so many have no experts
    family: str | None = None  # one of _FAMILIES, in the place of those two


# What these take by default are the sizes of Qwen3.5-9B's delta net, and gpt-oss's window and RoPE.
_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3.5": {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "head_dim": 256},
    "gpt-oss": {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "head_dim": 64},
}
SHAPES = {
    "toy": Shape(256, 512, 2, 2, 1, 512),
    "7b": Shape(4096, 11008, 32, 32, 32, 32000),
    "8b": Shape(4096, 14336, 32, 32, 8, 128256),
    "70b": Shape(8192, 28672, 80, 64, 8, 32000),
    "toy-moe": Shape(256, 128, 2, 2, 1, 512, experts=8, top_k=2),
    "30b-a3b": Shape(2048, 768, 48, 32, 4, 151936, experts=128, top_k=8),
    "toy-qwen3.5": Shape(256, 512, 4, 2, 1, 512, family="qwen3.5"),
    "qwen3.5-9b": Shape(4096, 12288, 32, 16, 4, 248320, family="qwen3.5"),
    "toy-gpt-oss": Shape(256, 256, 2, 4, 2, 512, experts=8, top_k=4, family="gpt-oss"),
    "gpt-oss-20b": Shape(2880, 2880, 24, 64, 8, 201088, experts=32, top_k=4, family="gpt-oss"),
}
QUANTIZATION_CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}},
    },
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "mxfp4": {"quant_method": "mxfp4"},  # for experts alone, as in gpt-oss
}
LAYOUTS = (*QUANTIZATION_CONFIGS, "exl2", "float16", "bfloat16")

# About 4 bits on average, and uneven in the way that exllamav2's converter makes it.
EXL2_MIXES: dict[str, Mix] = {
    "q_proj": [(4, 64, 0.1), (3, 64, 0.9)],
    "k_proj": [(4, 64, 0.1), (3, 64, 0.9)],
    "v_proj": [(5, 32, 0.1), (4, 32, 0.9)],
    "o_proj": [(4, 128, 1.0)],
    "gate_proj": [(4, 128, 1.0)],
    "up_proj": [(5, 128, 0.25), (4, 128, 0.75)],
    "down_proj": [(8, 32, 0.05), (4, 128, 0.95)],
    "lm_head": [(8, 128, 0.15), (6, 128, 0.85)],
}
_SHARES_INPUT = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_SHARD_BYTES = 6 * 2**30  # a 7B in 4 bits is one file, which exllama needs, and a 70B need not fit in memory
_SPREAD = 0.5  # a matrix multiplies the size of its input by about this


def _words(*shape: int) -> Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"  # a 70B has 8 billion of them
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device).cpu()


def pack_rows(values: Tensor, bits: int) -> Tensor:
    """int32 words, each row a little-endian bit stream of that row's values."""
    stream = ((values[..., None] >> torch.arange(bits)) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 32))
    return (stream.view(len(values), -1, 32) << torch.arange(32)).sum(2).int()


def gptq_matrix(inputs: int, outputs: int, bits: int, group: int, order: Tensor | None) -> dict[str, Tensor]:
    groups, middle = -(-inputs // group), 2 ** (bits - 1)
    return {
        "qweight": _words(-(-inputs * bits // 32), outputs),
        "qzeros": pack_rows(torch.randint(middle - 2, middle, (groups, outputs)), bits),
        "scales": ((0.5 + torch.rand(groups, outputs)) * _SPREAD * 1.7 / middle / inputs**0.5).half(),
        "g_idx": ((torch.arange(inputs) if order is None else order) // group).int(),
    }


def awq_matrix(inputs: int, outputs: int, group: int) -> dict[str, Tensor]:
    like = gptq_matrix(inputs, outputs, 4, group, None)
    zeros = like["qzeros"] + 0x11111111  # the order of random columns does not matter
    return {"qweight": _words(inputs, outputs // 8), "qzeros": zeros, "scales": like["scales"]}


def compressed_matrix(inputs: int, outputs: int, group: int) -> dict[str, Tensor]:
    like = gptq_matrix(inputs, outputs, 4, group, None)
    return {
        "weight_packed": like["qweight"].T.contiguous(),
        "weight_scale": like["scales"].T.contiguous().bfloat16(),
        "weight_shape": torch.tensor([outputs, inputs]),
    }


def fp8_matrix(inputs: int, outputs: int) -> dict[str, Tensor]:
    """In blocks of 128 by 128, with codes of up to 30."""
    codes = _words(outputs, -(-inputs // 4)).view(torch.uint8)[:, :inputs] & 0xDF
    scales = (0.5 + torch.rand(-(-outputs // 128), -(-inputs // 128))) * _SPREAD / 9 / inputs**0.5
    return {"weight": codes.contiguous().view(torch.float8_e4m3fn), "weight_scale_inv": scales}


def fp4_matrix(inputs: int, outputs: int, layout: str) -> dict[str, Tensor]:
    """Random e2m1 codes have a root mean square of about 3."""
    codes, scale = _words(outputs, inputs // 8).view(torch.uint8), _SPREAD / 3 / inputs**0.5
    if layout == "mxfp4":
        exponents = ((0.5 + torch.rand(outputs, inputs // 32)) * scale).log2().round()
        return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}
    scales = (0.5 + torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(scale)}


def exl2_matrix(inputs: int, outputs: int, mix: Mix, order: Tensor) -> dict[str, Tensor]:
    table: list[int] = []
    row = packed = 0
    for n, (bits, group, share) in enumerate(mix):
        end = inputs if n == len(mix) - 1 else min(inputs, row + int(inputs * share))
        while row < end:
            size = min(group, inputs - row)
            table += [bits, packed]
            row, packed = row + size, packed + size * bits // 32
    widths, outputs = torch.tensor(table[::2]), -(-outputs // 32) * 32
    return {
        "q_weight": _words(packed, outputs),
        "q_groups": torch.tensor(table).short(),
        "q_scale": _words(len(widths), outputs // 8),
        "q_scale_max": ((3 + torch.rand(len(widths))) * _SPREAD / 2 ** (widths - 1) / inputs**0.5).half(),
        "q_invperm": order.int(),
    }


def write_model(folder: Path, shape: Shape, layout: str, seed: int = 0) -> Path:
    """`layout` is one of LAYOUTS. A router and a delta net's gates are never quantized, and only EXL2's head is."""
    torch.manual_seed(seed)
    folder.mkdir(parents=True, exist_ok=True)
    write_config(folder, shape, layout)
    write_tokenizer(folder, shape.vocabulary)
    config, dtype = read_config(folder), torch.bfloat16 if layout == "bfloat16" else torch.float16
    tensors = {f"{name}.weight": (0.5 + torch.rand(width)).to(dtype) for name, width in config.norms().items()}
    tensors["model.embed_tokens.weight"] = torch.randn(shape.vocabulary, shape.hidden).to(dtype)
    tensors |= {name: (torch.randn(size) / 2).to(dtype) for name, size in config.parameters().items()}
    orders, shard_of = dict[str, Tensor](), dict[str, str]()

    def save(name: str) -> None:
        save_file(tensors, folder / name, {"format": "pt"})
        shard_of.update(dict.fromkeys(tensors, name))
        tensors.clear()

    for module, (inputs, outputs) in config.matrices().items():
        kind = module.rpartition(".")[2]
        order = orders[kind] = orders[_SHARES_INPUT[kind]] if kind in _SHARES_INPUT else torch.randperm(inputs)
        is_projection = kind.endswith(("_proj", "_qkv", "_z"))
        is_quantized = is_expert(module) if layout == "mxfp4" else is_projection and layout in QUANTIZATION_CONFIGS
        if layout == "exl2" and kind in EXL2_MIXES:
            parts = exl2_matrix(inputs, outputs, EXL2_MIXES[kind], order)
        elif not is_quantized:
            spread = _SPREAD if is_projection else 2
            parts = {"weight": (torch.randn(outputs, inputs) * spread / inputs**0.5).to(dtype)}
        elif layout == "gptq":
            parts = gptq_matrix(inputs, outputs, 4, 128, order)
        elif layout == "fp8":
            parts = fp8_matrix(inputs, outputs)
        elif layout in ("nvfp4", "mxfp4"):
            parts = fp4_matrix(inputs, outputs, layout)
        elif layout == "awq":
            parts = awq_matrix(inputs, outputs, 128)
        else:
            parts = compressed_matrix(inputs, outputs, 32)
        tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in parts.items()}
        if sum(tensor.nbytes for tensor in tensors.values()) > _SHARD_BYTES:
            save(f"model-{len(set(shard_of.values())):05}.safetensors")
    if not shard_of:
        save("model.safetensors")
    else:
        save(f"model-{len(set(shard_of.values())):05}.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder


def write_adapter(folder: Path, model: Path, rank: int, seed: int = 0, modules: tuple[str, ...] = ("_proj",)) -> Path:
    """A LoRA on the projections whose names end in one of `modules`, but not on the experts'."""
    torch.manual_seed(seed)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {}
    for module, (inputs, outputs) in read_config(model).matrices().items():
        if module.endswith(modules) and ".experts." not in module:
            tensors[f"base_model.model.{module}.lora_A.weight"] = (torch.randn(rank, inputs) / inputs**0.5).half()
            tensors[f"base_model.model.{module}.lora_B.weight"] = (torch.randn(outputs, rank) * 0.1 / rank**0.5).half()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def write_config(folder: Path, shape: Shape, layout: str) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": shape.hidden,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "hidden_act": "silu",
        "initializer_range": 0.02,
        "torch_dtype": "bfloat16" if layout == "bfloat16" else "float16",
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if shape.family:
        experts = {"num_local_experts": shape.experts, "num_experts_per_tok": shape.top_k} if shape.experts else {}
        config |= _FAMILIES[shape.family] | experts
    elif shape.experts:
        config |= {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "head_dim": 128,
            "moe_intermediate_size": shape.inner,
            "num_experts": shape.experts,
            "num_experts_per_tok": shape.top_k,
            "norm_topk_prob": True,
            "mlp_only_layers": list(range(shape.dense_layers)),
        }
    if layout in QUANTIZATION_CONFIGS:
        config["quantization_config"] = QUANTIZATION_CONFIGS[layout]
    (folder / "config.json").write_text(json.dumps(config))


def write_tokenizer(folder: Path, size: int) -> None:
    """Token n is the word ` wn`, so every token prints and a prompt's length is its number of words."""
    special = ["<unk>", "<s>", "</s>"]
    vocabulary = {word: n for n, word in enumerate([*special, *(f"▁w{n}" for n in range(3, size))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
