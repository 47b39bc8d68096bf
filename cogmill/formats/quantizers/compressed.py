"""compressed-tensors' `pack-quantized` matrices, as llm-compressor writes them. Its FP8 ones are in fp8.py.

weight_packed      int32 [N, K * b / 32]   codes, a bit stream along each row
weight_scale       float [N, G]
weight_zero_point  int32 [N * b / 32, G]   a bit stream down each column; mid-range if absent
weight_g_idx       int   [K]               the group of each input; optional
weight_shape       int   [2]               N and K

The library's signed codes and zero points are both stored plus 2^(b - 1), so they are read as unsigned.
"""

from dataclasses import replace

import torch
from torch import Tensor

from cogmill.formats.quantized import Outline, Quantized, unpack
from cogmill.formats.quantizers.groups import INDICES, consecutive_groups, grouped, read_groups, read_scales
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import FLOATS, Tensors

SUFFIXES = (
    *("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"),
    *("input_scale", "input_zero_point"),  # unused: activations keep 16 bits
)


def holds(tensors: Tensors, module: str) -> bool:
    return f"{module}.weight_packed" in tensors


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    name = f"{module}.weight_packed"
    _, words = tensors.expect(name, ["int32"], outputs, None)
    bits = next((bits for bits in (2, 4, 8) if words == -(-inputs * bits // 32)), None)
    if bits is None:
        raise tensors.fault(name, f"has {words} columns, which is not 2, 4 or 8 bits for config.json's {inputs} inputs")
    _, groups = tensors.expect(f"{module}.weight_scale", FLOATS, outputs, None)
    tensors.expect(f"{module}.weight_shape", INDICES, 2)
    if f"{module}.weight_zero_point" in tensors:
        tensors.expect(f"{module}.weight_zero_point", ["int32"], -(-outputs * bits // 32), groups)
    if f"{module}.weight_g_idx" in tensors:
        tensors.expect(f"{module}.weight_g_idx", INDICES, inputs)
    return Outline(inputs, outputs, bits, bits, groups, symmetric=f"{module}.weight_zero_point" not in tensors)


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    outline = check(tensors, module, inputs, outputs)
    _group_of_each_input(tensors, module, outline, settings)
    return outline


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> Quantized:
    outline = check(tensors, module, inputs, outputs)
    bits, group = outline.widest, _group_of_each_input(tensors, module, outline, settings)
    scales = read_scales(tensors, f"{module}.weight_scale", device).T.contiguous()
    if outline.symmetric:
        zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
    else:
        zeros = unpack(tensors.read(f"{module}.weight_zero_point").to(device), bits)[:outputs].T.contiguous()
    codes = unpack(tensors.read(f"{module}.weight_packed").to(device).T.contiguous(), bits)[:inputs]
    return replace(grouped(codes, scales, zeros, bits, group), symmetric=outline.symmetric)


def _group_of_each_input(tensors: Tensors, module: str, outline: Outline, settings: QuantizationConfig) -> Tensor:
    name, inputs, groups = f"{module}.weight_shape", outline.inputs, outline.groups
    if (shape := tensors.read(name).tolist()) != [outline.outputs, inputs]:
        raise tensors.fault(name, f"is {shape}; the model's config.json calls for {[outline.outputs, inputs]}")
    if settings.asymmetric and outline.symmetric:
        raise tensors.fault(f"{module}.weight_packed", "has no weight_zero_point, but the config says symmetric=false")
    if (group := read_groups(tensors, f"{module}.weight_g_idx", groups, unset=-1)) is not None:
        return group
    # The library's groups are all of one size.
    return consecutive_groups(tensors, f"{module}.weight_scale", inputs, groups, inputs // groups)
