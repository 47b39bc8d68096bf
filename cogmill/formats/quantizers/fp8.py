"""FP8 matrices, as compressed-tensors and transformers write them.

weight        float8_e4m3fn [N, K]
weight_scale  float   one for the matrix, [N, 1] for each output, or [N / r, K / c] for each block of r by c

transformers calls the scale `weight_scale_inv`, and multiplies by it all the same.
"""

from dataclasses import replace

import torch

from cogmill.formats.quantized import FP8_UNIT, Outline, Quantized
from cogmill.formats.quantizers.groups import grouped
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import FLOATS, Tensors

_SCALES = ("weight_scale", "weight_scale_inv")
SUFFIXES = ("weight", *_SCALES, "input_scale", "activation_scale")  # the last two unused: activations keep 16 bits
_LARGEST = 448


def holds(tensors: Tensors, module: str) -> bool:
    name = f"{module}.weight"
    return name in tensors and (
        tensors[name].dtype == "float8_e4m3fn" or any(f"{module}.{suffix}" in tensors for suffix in _SCALES)
    )


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    tensors.expect(f"{module}.weight", ["float8_e4m3fn"], outputs, inputs)
    _, (_, groups) = _scales(tensors, module)
    return Outline(inputs, outputs, 8, 8, groups, fp8=True)


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    _block(tensors, module, inputs, outputs, settings)
    return check(tensors, module, inputs, outputs)


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> Quantized:
    check(tensors, module, inputs, outputs)
    (name, grid), (height, width) = _scales(tensors, module), _block(tensors, module, inputs, outputs, settings)
    given = tensors.read(name).to(device).float().reshape(grid)
    if not (given * _LARGEST).half().isfinite().all():
        raise tensors.fault(name, "gives weights that are not finite in float16")
    codes = tensors.read(f"{module}.weight").view(torch.uint8).to(device)
    if (codes & 0x7F).max() == 0x7F:
        raise tensors.fault(f"{module}.weight", "holds NaN")
    scales = (given * FP8_UNIT).half().T[:, torch.arange(outputs, device=device) // height].contiguous()
    zeros = torch.zeros_like(scales, dtype=torch.uint8)
    return replace(grouped(codes.T, scales, zeros, 8, torch.arange(inputs) // width), fp8=True)


def _scales(tensors: Tensors, module: str) -> tuple[str, tuple[int, int]]:
    """The tensor's name, and how many scales it has along the outputs and the inputs."""
    names = [name for suffix in _SCALES if (name := f"{module}.{suffix}") in tensors]
    if len(names) != 1:
        raise tensors.fault(f"{module}.weight", f"should have either a {' or a '.join(_SCALES)}")
    shape = tensors.expect(names[0], FLOATS, *[None] * min(2, len(tensors[names[0]].shape)))
    rows, columns, *_ = *shape, 1, 1
    return names[0], (rows, columns)


def _block(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> tuple[int, int]:
    """The outputs and inputs that share a scale."""
    name, grid = _scales(tensors, module)
    for height, width in ((outputs, inputs), (1, inputs), *settings.blocks):
        if grid == (-(-outputs // height), -(-inputs // width)):
            return height, width
    blocks = " or ".join(f"{height} by {width}" for height, width in settings.blocks) or "a size that the config gives"
    raise tensors.fault(
        name, f"has the shape {list(grid)}: not one scale, one for each output, or one for each block of {blocks}"
    )
