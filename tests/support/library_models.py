"""Writes tests/fixtures/library-models. The suite does not run this, and needs none of its libraries.

pip install --no-deps --target libs bitsandbytes==0.51.0 compressed-tensors==0.21.0 loguru nvidia-modelopt==0.49.0
pip install --target libs omegaconf 'pulp<4' nvidia-ml-py scipy
PYTHONPATH=libs python tests/support/library_models.py    # with transformers 5.27.1
"""

import copy
import functools
import shutil
import tempfile
from pathlib import Path

import bitsandbytes
import modelopt.torch.quantization as modelopt
import peft
import torch
import transformers
from compressed_tensors import quantization as compressed
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file

# It would round NVFP4's weights to bfloat16, which alone moves the logits by 0.5%.
nvfp4.unpack_fp4_from_uint8 = functools.partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)

FOLDER = Path(__file__).parents[1] / "fixtures/library-models"
IDS = torch.arange(1, 25)[None]
SHAPE = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 1}


def base_model():
    config = transformers.LlamaConfig(**SHAPE, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter)
        sizes = (0.2 + torch.rand(len(noise), 1)) * torch.linspace(0.5, 2, noise.shape[-1])  # so a wrong scale shows
        parameter.data = 1 + 0.2 * noise if "norm" in name else 0.1 * noise * sizes
    return model.bfloat16().eval()


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


# Each of these saves a quantized copy of the model, and returns the library's own dequantization by module.


def with_bitsandbytes(base, folder, **settings):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in settings.items()})
    with tempfile.TemporaryDirectory() as plain:
        base.save_pretrained(plain)
        model = transformers.LlamaForCausalLM.from_pretrained(plain, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    restored = {}
    for name, module in projections(model).items():
        module.weight.quant_state.dtype = torch.float32
        restored[name] = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
    return restored


def with_compressed_tensors(base, folder, groups, **settings):
    """`groups` gives the targets of each preset."""
    model = copy.deepcopy(base)
    schemes = {name: compressed.preset_name_to_scheme(name, targets) for name, targets in groups.items()}
    config = compressed.QuantizationConfig(config_groups=schemes, ignore=["lm_head"], **settings)
    compressed.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("scale"):  # those of activations and the cache, which a calibration would give
            parameter.data.fill_(0.05)
    for module in projections(model).values():
        arguments, weight, factor = module.quantization_scheme.weights, module.weight.data, None
        groups = weight.view(len(weight), -1, arguments.group_size or weight.shape[1])
        if hasattr(module, "weight_global_scale"):
            factor = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), arguments, global_scale=factor)
        module.weight_scale.data = scale.to(module.weight_scale.dtype)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero.to(module.weight_zero_point.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    restored = {}
    for name, module in projections(model).items():
        scheme, tensors = module.quantization_scheme, dict(module.state_dict())
        if tensors["weight_scale"].dtype == torch.bfloat16:
            tensors["weight_scale"] = tensors["weight_scale"].float()
        restored[name] = BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]
    return restored


def with_modelopt(base, folder):
    config = copy.deepcopy(modelopt.NVFP4_DEFAULT_CFG)
    config["quant_cfg"] += modelopt.FP8_KV_CFG["quant_cfg"]
    model = modelopt.quantize(copy.deepcopy(base), config, lambda model: model(IDS))
    model.config.architectures, model.config.dtype = ["LlamaForCausalLM"], torch.bfloat16
    export_hf_checkpoint(model, export_dir=folder)
    tensors, restored = load_file(folder / "model.safetensors"), {}
    for name, module in projections(base).items():
        scales = {"scale": tensors[f"{name}.weight_scale"], "double_scale": tensors[f"{name}.weight_scale_2"]}
        packed = NVFP4QTensor(module.weight.shape, torch.float32, tensors[f"{name}.weight"])
        restored[name] = packed.dequantize(**scales, block_sizes={-1: 16})
    return restored


FP8_CACHE = {"kv_cache_scheme": compressed.QuantizationArgs(num_bits=8, type="float", strategy="tensor")}
MODELS = {
    "bnb-nf4-nested": (with_bitsandbytes, {"quant_type": "nf4", "use_double_quant": True}),
    "bnb-nf4-in-bfloat16": (with_bitsandbytes, {"quant_type": "nf4", "quant_storage": torch.bfloat16}),
    "bnb-fp4": (with_bitsandbytes, {}),
    "bnb-fp4-nested": (with_bitsandbytes, {"use_double_quant": True}),
    "ct-nvfp4": (with_compressed_tensors, {"groups": {"NVFP4": ["Linear"]}}),
    "ct-nvfp4-and-fp8": (
        with_compressed_tensors,
        {"groups": {"NVFP4A16": ["re:.*mlp.*_proj"], "FP8_DYNAMIC": ["re:.*attn.*_proj"]}},
    ),
    "ct-mxfp4": (with_compressed_tensors, {"groups": {"MXFP4A16": ["Linear"]}}),
    "ct-w8a8-fp8-cache": (with_compressed_tensors, {"groups": {"W8A8": ["Linear"]}, **FP8_CACHE}),
    "modelopt-nvfp4-fp8-cache": (with_modelopt, {}),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    base = base_model()
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(base), lora).half().save_pretrained(FOLDER / "lora")
    for name, (write, settings) in MODELS.items():
        oracle = copy.deepcopy(base).float()
        for module, weight in write(base, FOLDER / name, **settings).items():
            oracle.get_submodule(module).weight.data = weight.float()
        with torch.no_grad():
            logits = {"base": oracle(IDS).logits[0]}
            logits["lora"] = peft.PeftModel.from_pretrained(oracle, FOLDER / "lora")(IDS).logits[0]
        save_file(logits, FOLDER / f"{name}.safetensors")
    for needless in [*FOLDER.glob("*/README.md"), *FOLDER.glob("*/generation_config.json")]:
        needless.unlink()
