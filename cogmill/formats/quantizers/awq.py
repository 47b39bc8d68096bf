"""AWQ matrices in the `gemm` layout, as AutoAWQ and AutoRound write them.

qweight  int32 [K, N / 8]   4-bit codes; word c's nibbles, lowest first, are columns 8 c + (0, 2, 4, 6, 1, 3, 5, 7)
qzeros   int32 [G, N / 8]   zero points, packed in the same way
scales   float [G, N]
"""

import torch
from torch import Tensor

from cogmill.formats.quantized import Outline, Quantized
from cogmill.formats.quantizers.groups import consecutive_groups, grouped, read_scales
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import FLOATS, Tensors

SUFFIXES = ("qweight", "qzeros", "scales")


def holds(tensors: Tensors, module: str) -> bool:
    """AWQ's tensors have GPTQ's names, but GPTQ's `qweight` has a column for each scale."""
    if f"{module}.qweight" not in tensors or f"{module}.scales" not in tensors or f"{module}.g_idx" in tensors:
        return False
    return tuple(8 * size for size in tensors[f"{module}.qweight"].shape[1:]) == tensors[f"{module}.scales"].shape[1:]


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    groups, _ = tensors.expect(f"{module}.scales", FLOATS, None, outputs)
    tensors.expect(f"{module}.qweight", ["int32"], inputs, outputs // 8)
    tensors.expect(f"{module}.qzeros", ["int32"], groups, outputs // 8)
    return Outline(inputs, outputs, 4, 4, groups)


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    _group_of_each_input(tensors, module, inputs, settings)
    return check(tensors, module, inputs, outputs)


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> Quantized:
    check(tensors, module, inputs, outputs)
    group = _group_of_each_input(tensors, module, inputs, settings)
    codes, zeros = (_nibbles(tensors.read(f"{module}.{suffix}").to(device)) for suffix in ("qweight", "qzeros"))
    return grouped(codes, read_scales(tensors, f"{module}.scales", device), zeros, 4, group)


def _group_of_each_input(tensors: Tensors, module: str, inputs: int, settings: QuantizationConfig) -> Tensor:
    if settings.method and settings.format != "gemm":
        raise tensors.fault(f"{module}.qweight", "is laid out as in AWQ, but the quantization config says otherwise")
    name = f"{module}.scales"
    return consecutive_groups(tensors, name, inputs, tensors[name].shape[0], settings.group_size)


def _nibbles(words: Tensor) -> Tensor:
    """Unpack int32 [R, N / 8] to uint8 [R, N]. Byte 2 p + q of a word holds its columns p + 4 q and p + 4 q + 2."""
    by_parity = words.contiguous().view(torch.uint8).view(len(words), -1, 2, 2).transpose(2, 3)
    return torch.stack([by_parity & 15, by_parity >> 4], 3).flatten(1)
