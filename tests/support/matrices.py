"""Random quantized matrices, read from files as the real ones are."""

from dataclasses import replace

import torch
from safetensors.torch import save_file

from bench.synthetic import exl2_matrix, gptq_matrix
from cogmill.formats.quantized import Quantized
from cogmill.formats.quantizers import exl2, gptq
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import Tensors

ALL_WIDTHS = [(8, 32, 0.03), (6, 64, 0.2), (5, 32, 0.13), (4, 128, 0.2), (3, 32, 0.2), (2, 128, 0.2)]
SYMMETRIC = "4-bit g32, no zero points"


def quantized(folder, device, inputs, kind, order=None, outputs=256):
    """`kind` is GPTQ's (bits, group size, act-order), an EXL2 mix, the inputs in a block of FP8, or SYMMETRIC."""
    order = torch.randperm(inputs) if order is None else order
    if kind == SYMMETRIC:
        matrix = quantized(folder, device, inputs, (4, 32, True), order, outputs)
        return replace(matrix, zeros=torch.full_like(matrix.zeros, 8), symmetric=True)
    if isinstance(kind, int):
        return fp8(device, inputs, outputs, kind)
    is_gptq = isinstance(kind, tuple)
    if is_gptq:
        parts = gptq_matrix(inputs, outputs, *kind[:2], order if kind[2] else None)
    else:
        parts = exl2_matrix(inputs, outputs, kind, order)
    path = folder / f"{len(list(folder.iterdir()))}.safetensors"
    save_file({f"m.{suffix}": tensor for suffix, tensor in parts.items()}, path)
    if is_gptq:
        return gptq.read(Tensors([path]), "m", inputs, outputs, QuantizationConfig("gptq", kind[1]), device)
    return exl2.read(Tensors([path]), "m", inputs, outputs, QuantizationConfig(), device)


def fp8(device, inputs, outputs, block):
    """Every code but the two NaNs is as likely as any other."""
    codes = torch.randint(127, (inputs, outputs)) + 128 * torch.randint(2, (inputs, outputs))
    sizes = torch.bincount(torch.arange(inputs) // block)
    scales = ((0.5 + torch.rand(len(sizes), outputs)) / inputs**0.5).to(device, torch.half)
    zeros, bits = torch.zeros_like(scales, dtype=torch.uint8), torch.full_like(sizes, 8)
    return Quantized(codes.to(device, torch.uint8), scales, zeros, bits, sizes, torch.arange(inputs), fp8=True)
