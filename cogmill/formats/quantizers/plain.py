"""Matrices that are not quantized: `weight`, [N, K]."""

import torch
from torch import Tensor

from cogmill.formats.quantized import Outline
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import FLOATS, Tensors

SUFFIXES = ("weight",)


def holds(tensors: Tensors, module: str) -> bool:
    return f"{module}.weight" in tensors


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    tensors.expect(f"{module}.weight", FLOATS, outputs, inputs)
    bits = int(tensors[f"{module}.weight"].dtype[-2:])
    return Outline(inputs, outputs, bits, bits)


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    return check(tensors, module, inputs, outputs)


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> Tensor:
    return tensors.read(f"{module}.weight").to(device)
