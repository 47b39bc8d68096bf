"""compressed-tensors' `int-quantized` matrices, such as those of W8A8 models.

weight             int8  [N, K]
weight_scale       float   one for the matrix, [N, 1] for each output, or [N, G] for each group
weight_zero_point  int8    like the scales; 0 if absent
"""

from dataclasses import replace

import torch
from torch import Tensor

from cogmill.formats.quantized import Outline, Quantized
from cogmill.formats.quantizers.groups import grouped, read_scales
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import FLOATS, Tensors

SUFFIXES = (
    *("weight", "weight_scale", "weight_zero_point"),
    *("input_scale", "input_zero_point"),  # unused: activations keep 16 bits
)


def holds(tensors: Tensors, module: str) -> bool:
    name = f"{module}.weight"
    return f"{module}.weight_scale" in tensors and name in tensors and tensors[name].dtype == "int8"


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    tensors.expect(f"{module}.weight", ["int8"], outputs, inputs)
    name, zeros = f"{module}.weight_scale", f"{module}.weight_zero_point"
    shape = tensors.expect(name, FLOATS, *[None] * min(2, len(tensors[name].shape)))
    rows, groups, *_ = *shape, 1, 1
    if (rows, groups) != (1, 1) and (rows != outputs or inputs % groups):
        raise tensors.fault(name, f"has the shape {list(shape)}: not one scale, or one for each output or group")
    if zeros in tensors:
        tensors.expect(zeros, ["int8"], *shape)
    return Outline(inputs, outputs, 8, 8, groups, symmetric=zeros not in tensors)


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    outline = check(tensors, module, inputs, outputs)
    if settings.asymmetric and outline.symmetric:
        raise tensors.fault(f"{module}.weight", "has no weight_zero_point, but the config says symmetric=false")
    return outline


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> Quantized:
    outline = check_indices(tensors, module, inputs, outputs, settings)

    def by_group(values: Tensor) -> Tensor:
        return values.reshape(-1, outline.groups).expand(outputs, -1).T.contiguous()

    def unsigned(name: str) -> Tensor:
        return tensors.read(f"{module}.{name}").to(device).view(torch.uint8) ^ 0x80

    scales = by_group(read_scales(tensors, f"{module}.weight_scale", device))
    middle = torch.full_like(scales, 128, dtype=torch.uint8)
    zeros = middle if outline.symmetric else by_group(unsigned("weight_zero_point"))
    group = torch.arange(inputs) // (inputs // outline.groups)
    return replace(grouped(unsigned("weight").T, scales, zeros, 8, group), symmetric=outline.symmetric)
