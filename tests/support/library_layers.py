"""Writes tests/fixtures/library-layers. The suite does not run this, and needs none of its libraries.

pip install --no-deps --target libs autoawq==0.2.9 auto-round==0.16.1 compressed-tensors==0.20.1 loguru py-cpuinfo
pip install --no-deps --target libs datasets pyarrow pandas python-dateutil six dill multiprocess xxhash
PYTHONPATH=libs python tests/support/library_layers.py    # with transformers 5.27.1
"""

import json
import runpy
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

FOLDER = Path(__file__).parents[1] / "fixtures/library-layers"


def weight(outputs, inputs):
    """Its rows and columns differ in size, so that a scale in the wrong place shows."""
    return 0.02 * torch.randn(outputs, inputs) * (0.2 + torch.rand(outputs, 1)) * torch.linspace(0.5, 2, inputs)


def auto_round(packing, bits, group, sym):
    linear = torch.nn.Linear(128, 32, bias=False).requires_grad_(False)
    linear.weight.data, scales, zeros = (quant_tensor_sym if sym else quant_tensor_asym)(weight(32, 128), bits, group)
    scales, zeros = scales.view(32, -1), zeros.view(32, -1) if isinstance(zeros, torch.Tensor) else zeros
    kind = dynamic_import_quant_linear_for_packing(packing, bits, group, sym)
    if "awq" in packing:
        layer = kind.from_linear(linear, bits, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous().float())
    else:
        layer = kind(bits, group, 128, 32, bias=False)
        layer.device = "cpu"
        layer.pack(linear, scales, zeros, None, device="cpu")
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": bits, "group_size": group, "sym": sym}
    return config, layer.state_dict(), layer(torch.eye(128).half()).reshape(128, 32).T


def autoawq(group):
    """Importing the package itself needs an older transformers."""
    library = runpy.run_path(str(Path(find_spec("awq").origin).parent / "utils/packing_utils.py"))
    size = 96 if group == -1 else group
    qweight, qzeros = (torch.randint(-(2**31), 2**31, (rows, 5), dtype=torch.int32) for rows in (96, 96 // size))
    tensors = {"qweight": qweight, "qzeros": qzeros, "scales": (torch.rand(96 // size, 40) / 100).half()}
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return config, tensors, library["dequantize_gemm"](**tensors, bits=4, group_size=size).T


def compressed(stored, outputs, inputs, **arguments):
    values, arguments = weight(outputs, inputs).bfloat16(), QuantizationArgs(**arguments)
    whole = (outputs, inputs) if arguments.strategy == "tensor" else (1, arguments.group_size or inputs)
    height, width = arguments.block_structure or whole
    blocks = torch.nn.functional.pad(values, (0, -inputs % width, 0, -outputs % height))
    blocks = blocks.view(-1, height, blocks.shape[1] // width, width)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
    if arguments.strategy == "tensor":
        scale, zero = scale.flatten(), zero.flatten()
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, format=stored)
    compressor = BaseCompressor.get_value_from_registry(stored)
    tensors = compressor.compress({"weight": values, "weight_scale": scale, "weight_zero_point": zero}, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=stored, quantization_status="compressed")
    restored = compressor.decompress(tensors | {"weight_scale": scale.float()}, scheme)
    return config.model_dump(mode="json"), tensors, restored["weight"]


def transformers_fp8(block):
    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantizer).convert({"m.weight": weight(32, 128)}).values()
    restored = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return config.to_dict(), {"weight": codes, "weight_scale_inv": scales}, restored


def layers():
    yield "awq-g32", autoawq(32)
    yield "awq-nogroup", autoawq(-1)
    yield "autoround-auto_gptq-4bit-sym", auto_round("auto_round:auto_gptq", 4, 64, True)
    yield "autoround-auto_gptq-3bit-sym", auto_round("auto_round:auto_gptq", 3, 32, True)
    yield "autoround-auto_gptq-8bit-sym", auto_round("auto_round:auto_gptq", 8, -1, True)
    yield "autoround-auto_awq-4bit", auto_round("auto_round:auto_awq", 4, 32, False)
    yield "autoround-gptqmodel-4bit", auto_round("auto_round:gptqmodel", 4, 32, False)
    yield "autoround-2bit", auto_round("auto_round", 2, 32, False)
    for bits, symmetric, group in [(4, False, 48), (4, True, None), (8, True, 32), (8, False, None), (2, False, 32)]:
        name = f"ct-{bits}bit-{'sym' if symmetric else 'asym'}-{f'g{group}' if group else 'channel'}"
        options = {"num_bits": bits, "symmetric": symmetric, "strategy": "group" if group else "channel"}
        yield name, compressed("pack-quantized", 21, 96 if group else 99, **options, group_size=group)
    yield "ct-fp8-tensor", compressed("naive-quantized", 21, 99, type="float", strategy="tensor")
    yield (
        "ct-fp8-block",
        compressed("float-quantized", 21, 160, type="float", strategy="block", block_structure=[8, 64]),
    )
    yield "transformers-fp8-tensor", transformers_fp8(None)
    yield "transformers-fp8-block", transformers_fp8((16, 32))


if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    for name, (config, tensors, restored) in layers():
        tensors = {f"m.{key}": value for key, value in tensors.items()} | {"expected": restored.half()}
        metadata = {"quantization_config": json.dumps(config)}
        save_file({key: value.contiguous() for key, value in tensors.items()}, FOLDER / f"{name}.safetensors", metadata)
