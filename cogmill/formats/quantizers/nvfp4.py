"""NVFP4 matrices: e2m1 floats, with a scale for each 16 inputs and a factor for the whole matrix.

ModelOpt        compressed-tensors
weight          weight_packed        uint8 [N, K / 2]           two codes in each byte, the first in the low half
weight_scale    weight_scale         float8_e4m3fn [N, K / 16]
weight_scale_2  weight_global_scale  one float                  ModelOpt multiplies by it, and the other divides
"""

import torch

from cogmill.formats.blocks import NVFP4, BlockQuantized
from cogmill.formats.quantized import Outline
from cogmill.formats.quantizers.groups import check_fp4, finite, fp4_codes
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import FLOATS, Tensors

_FACTOR, _DIVISOR = "weight_scale_2", "weight_global_scale"
SUFFIXES = (
    *("weight", "weight_packed", "weight_scale", _FACTOR, _DIVISOR),
    *("input_scale", "input_global_scale"),  # unused: activations keep 16 bits
)


def holds(tensors: Tensors, module: str) -> bool:
    return f"{module}.{_FACTOR}" in tensors or f"{module}.{_DIVISOR}" in tensors


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    name = _factor_name(tensors, module)
    tensors.expect(name, FLOATS, *[1] * len(tensors[name].shape))
    return check_fp4(tensors, module, inputs, outputs, NVFP4, "float8_e4m3fn")


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    return check(tensors, module, inputs, outputs)


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> BlockQuantized:
    given = tensors.read(name := _factor_name(tensors, module)).float().reshape(())
    if not 0 <= (factor := float(1 / given if name.endswith(_DIVISOR) else given)) < torch.inf:
        raise tensors.fault(name, f"is {float(given)}, and should be finite and above 0")
    scales = tensors.read(f"{module}.weight_scale").to(device).float().mul_(factor / 2).half()  # E2M1 is doubled
    return finite(BlockQuantized(NVFP4, fp4_codes(tensors, module, device), scales), tensors, f"{module}.weight_scale")


def _factor_name(tensors: Tensors, module: str) -> str:
    first, *others = [name for suffix in (_FACTOR, _DIVISOR) if (name := f"{module}.{suffix}") in tensors]
    if others:
        raise tensors.fault(first, f"contradicts {others[0]}")
    return first
