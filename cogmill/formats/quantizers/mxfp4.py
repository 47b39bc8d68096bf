"""MXFP4 matrices: e2m1 floats, with a power of two for each 32 inputs.

weight_packed, or weight  uint8 [N, K / 2]   two codes in each byte, the first in the low half
weight_scale              uint8 [N, K / 32]  the exponent, plus 127

gpt-oss's stacked experts get these names when they are taken apart.
"""

import torch

from cogmill.formats.blocks import MXFP4, BlockQuantized, mx_scales
from cogmill.formats.quantized import Outline
from cogmill.formats.quantizers.groups import check_fp4, finite, fp4_codes
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import Tensors

SUFFIXES = ("weight", "weight_packed", "weight_scale")


def holds(tensors: Tensors, module: str) -> bool:
    bytes_in = {s for s in SUFFIXES if (name := f"{module}.{s}") in tensors and tensors[name].dtype == "uint8"}
    return "weight_scale" in bytes_in and len(bytes_in) > 1


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    return check_fp4(tensors, module, inputs, outputs, MXFP4, "uint8")


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    return check(tensors, module, inputs, outputs)


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> BlockQuantized:
    scales = mx_scales(tensors.read(name := f"{module}.weight_scale").to(device))
    return finite(BlockQuantized(MXFP4, fp4_codes(tensors, module, device), scales), tensors, name)
