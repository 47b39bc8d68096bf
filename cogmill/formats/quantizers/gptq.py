"""GPTQ matrices, as GPTQ-for-LLaMa, AutoGPTQ, gptqmodel and AutoRound write them.

qweight  int32 [K * b / 32, N]   codes, a bit stream down each column
qzeros   int32 [G, N * b / 32]   zero points, a bit stream along each row; format `gptq` stores them less one
scales   float [G, N]
g_idx    int   [K]               the group of each input; optional
"""

import torch
from torch import Tensor

from cogmill.formats.quantized import Outline, Quantized, unpack
from cogmill.formats.quantizers.groups import INDICES, consecutive_groups, grouped, read_groups, read_scales
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import FLOATS, Tensors

SUFFIXES = ("qweight", "qzeros", "scales", "g_idx")
_WIDTHS = (2, 3, 4, 8)
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def holds(tensors: Tensors, module: str) -> bool:
    return f"{module}.qweight" in tensors


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    name = f"{module}.qweight"
    if tensors[name].shape == (inputs, outputs // 8):
        raise tensors.fault(name, "is laid out as in AWQ, but the tensors beside it are not")
    rows, _ = tensors.expect(name, ["int32"], None, outputs)
    bits = next((bits for bits in _WIDTHS if rows == -(-inputs * bits // 32)), None)
    if bits is None:
        raise tensors.fault(name, f"has {rows} rows, which is not 2, 3, 4 or 8 bits for config.json's {inputs} inputs")
    groups, _ = tensors.expect(f"{module}.scales", FLOATS, None, outputs)
    tensors.expect(f"{module}.qzeros", ["int32"], groups, -(-outputs * bits // 32))
    if f"{module}.g_idx" in tensors:
        tensors.expect(f"{module}.g_idx", INDICES, inputs)
    return Outline(inputs, outputs, bits, bits, groups)


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> Quantized:
    bits = check(tensors, module, inputs, outputs).widest
    scales = read_scales(tensors, f"{module}.scales", device)
    group = group_of_each_input(tensors, module, inputs, settings)
    zeros = _zero_points(tensors.read(f"{module}.qzeros").to(device), bits, outputs, settings)
    return grouped(unpack(tensors.read(f"{module}.qweight").to(device), bits)[:inputs], scales, zeros, bits, group)


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    group_of_each_input(tensors, module, inputs, settings)
    return check(tensors, module, inputs, outputs)


def group_of_each_input(tensors: Tensors, module: str, inputs: int, settings: QuantizationConfig) -> Tensor:
    if settings.format == "gemm":
        raise tensors.fault(f"{module}.qweight", "is laid out as in GPTQ, but the quantization config says AWQ")
    groups = tensors[f"{module}.scales"].shape[0]
    if (group := read_groups(tensors, f"{module}.g_idx", groups, unset=0)) is not None:
        return group
    return consecutive_groups(tensors, f"{module}.scales", inputs, groups, settings.group_size)


def _zero_points(words: Tensor, bits: int, outputs: int, settings: QuantizationConfig) -> Tensor:
    def fields(packed: Tensor) -> Tensor:
        return unpack(packed.T, bits)[:outputs].T.contiguous()

    stored = fields(words)
    # Symmetric weights have mid-range zero points. Finding them stored as they are reveals an unlabelled gptq_v2.
    if settings.format == "gptq_v2" or (settings.format is None and bool((stored == 2 ** (bits - 1)).all())):
        return stored
    if settings.word_offset and bits in _ONE_IN_EACH_FIELD:
        return fields(words + _ONE_IN_EACH_FIELD[bits])  # wraps modulo 2^32
    return (stored + 1).bitwise_and(2**bits - 1)
