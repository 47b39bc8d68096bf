"""Random quantized matrices, read from files as the real ones are."""

from dataclasses import replace

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from bench.synthetic import exl2_matrix, gptq_matrix
from bench.synthetic_gguf import random_blocks
from cogmill.formats.blocks import NVFP4, BlockKind, BlockQuantized
from cogmill.formats.quantized import Quantized
from cogmill.formats.quantizers import exl2, gguf_types, gptq
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import Tensors

ALL_WIDTHS = [(8, 32, 0.03), (6, 64, 0.2), (5, 32, 0.13), (4, 128, 0.2), (3, 32, 0.2), (2, 128, 0.2)]
BLOCK_KINDS = [*gguf_types.TYPES, "NVFP4", "a table of floats"]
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


def block_quantized(name, device, inputs, outputs):
    """A random matrix of one of BLOCK_KINDS, and its exact weights. llama.cpp's package gives GGUF's."""
    if name in gguf_types.TYPES:
        rows = random_blocks(name, outputs, inputs, inputs**-0.5, np.random.default_rng(inputs + outputs))
        want = torch.from_numpy(gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[name]))
        return gguf_types.decode(name, torch.from_numpy(rows).to(device)), want.to(device)
    kind = NVFP4 if name == "NVFP4" else BlockKind(4, 64, table=tuple(torch.randn(16).tolist()))
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    scales = ((0.5 + torch.rand(outputs, inputs // kind.group)) / inputs**0.5).half()
    want = torch.tensor(kind.table)[codes.int()] * scales.repeat_interleave(kind.group, 1)
    return BlockQuantized(kind, codes.to(device), scales.to(device)), want.to(device)


def awkward_inputs(name):
    """More than one block of the GPU's, and where the kind allows it, no whole number of them."""
    return 512 if "_K" in name or name == "IQ4_XS" else 208 if name == "NVFP4" else 192
