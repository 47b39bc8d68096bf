"""GGUF's quantized types. A `weight` is uint8 [N, bytes], and each of its rows is a run of blocks.

Each decoder takes blocks [..., bytes], and lists their contents in the order in which it cuts them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from cogmill.formats.blocks import MXFP4, BlockKind, BlockQuantized, mx_scales
from cogmill.formats.quantized import Outline, block_outline
from cogmill.formats.quantizers.groups import finite
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import TensorInfo, Tensors

SUFFIXES = ("weight",)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_WEIGHTS_AT_ONCE, _WEIGHTS_AT_ONCE_ON_A_CPU = 2**26, 2**21

_Decoded: TypeAlias = dict[str, Tensor]  # the tensors of a `BlockQuantized`, with a block's values along the last axis


class GgufType(NamedTuple):
    weights: int  # in a block
    size: int  # the bytes of a block
    kind: BlockKind
    decode: Callable[[Tensor], _Decoded]


@dataclass(frozen=True, kw_only=True)
class ShuffledBlocks(TensorInfo):
    """A matrix whose inputs are stored in another order, as those of Qwen3.5's `out_proj` are."""

    inputs: Tensor  # the stored column that each of ours is

    @property
    def kind(self) -> BlockKind | None:
        """Groups that move leave their super-blocks, so their scales become float16. None if groups are broken up."""
        stored = TYPES[self.dtype].kind
        groups = self.inputs.view(-1, stored.group) // stored.group
        return replace(stored, scale_bits=16) if (groups == groups[:, :1]).all() else None

    def in_order(self, matrix: BlockQuantized) -> BlockQuantized | Tensor:
        inputs = self.inputs.to(matrix.codes.device)
        if (kind := self.kind) is None:
            return matrix.dequantize()[:, inputs]
        scales, offsets = (values[:, inputs[:: kind.group] // kind.group].half() for values in matrix.float_scales())
        return BlockQuantized(kind, matrix.codes[:, inputs], scales, offsets if kind.offsets else None)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpack fields of `bits`. Each `run` of bytes gives the lowest field of every byte, then the next, and so on."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -2).flatten(-3)


def _halves(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16)


def _one_step(data: Tensor) -> Tensor:
    step = _halves(data)
    return torch.cat([step, torch.zeros_like(step)], -1)


def _six_bits_signed(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).view(torch.int8) - 32


def _six_bit_pairs(data: Tensor) -> _Decoded:
    """Unpack eight scales and eight offsets. The last four of each keep their top bits in the first four's bytes."""
    scales, offsets, rest = data.view(torch.int8).split(4, -1)
    return {
        "scales": torch.cat([scales & 63, rest & 15 | (scales >> 2) & 48], -1),
        "offsets": torch.cat([offsets & 63, (rest >> 4) & 15 | (offsets >> 2) & 48], -1),
    }


def _q4_0(blocks: Tensor) -> _Decoded:
    scale, codes = blocks.split([2, 16], -1)
    return {"codes": _fields(codes, 4, 16), "scales": _halves(scale)}


def _q4_1(blocks: Tensor) -> _Decoded:
    scale, least, codes = blocks.split([2, 2, 16], -1)
    return {"codes": _fields(codes, 4, 16), "scales": _halves(scale), "offsets": -_halves(least)}


def _q5_0(blocks: Tensor) -> _Decoded:
    scale, high, low = blocks.split([2, 4, 16], -1)
    return {"codes": _fields(low, 4, 16) | _fields(high, 1, 1) << 4, "scales": _halves(scale)}


def _q5_1(blocks: Tensor) -> _Decoded:
    scale, least, high, low = blocks.split([2, 2, 4, 16], -1)
    codes = _fields(low, 4, 16) | _fields(high, 1, 1) << 4
    return {"codes": codes, "scales": _halves(scale), "offsets": -_halves(least)}


def _q8_0(blocks: Tensor) -> _Decoded:
    scale, signed = blocks.split([2, 32], -1)
    return {"codes": signed ^ 0x80, "scales": _halves(scale)}


def _q2_k(blocks: Tensor) -> _Decoded:
    pairs, codes, steps = blocks.split([16, 64, 4], -1)
    scales, offsets = _fields(pairs, 4, 16).view(torch.int8).chunk(2, -1)
    return {"codes": _fields(codes, 2, 32), "scales": scales, "offsets": offsets, "steps": _halves(steps)}


def _q3_k(blocks: Tensor) -> _Decoded:
    high, low, scales_low, scales_high, step = blocks.split([32, 64, 8, 4, 2], -1)
    return {
        "codes": _fields(low, 2, 32) | _fields(high, 1, 32) << 2,
        "scales": _six_bits_signed(_fields(scales_low, 4, 8), _fields(scales_high, 2, 4)),
        "steps": _one_step(step),
    }


def _q4_k(blocks: Tensor) -> _Decoded:
    steps, pairs, codes = blocks.split([4, 12, 128], -1)
    return {"codes": _fields(codes, 4, 32), **_six_bit_pairs(pairs), "steps": _halves(steps)}


def _q5_k(blocks: Tensor) -> _Decoded:
    steps, pairs, high, low = blocks.split([4, 12, 32, 128], -1)
    return {"codes": _fields(low, 4, 32) | _fields(high, 1, 32) << 4, **_six_bit_pairs(pairs), "steps": _halves(steps)}


def _q6_k(blocks: Tensor) -> _Decoded:
    low, high, scales, step = blocks.split([128, 64, 16, 2], -1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return {"codes": codes, "scales": scales.view(torch.int8), "steps": _one_step(step)}


def _iq4_xs(blocks: Tensor) -> _Decoded:
    step, scales_high, scales_low, codes = blocks.split([2, 2, 4, 128], -1)
    scales = _six_bits_signed(_fields(scales_low, 4, 1), _fields(scales_high, 2, 1))
    return {"codes": _fields(codes, 4, 16), "scales": scales, "steps": _one_step(step)}


def _mxfp4(blocks: Tensor) -> _Decoded:
    exponent, codes = blocks.split([1, 16], -1)
    return {"codes": _fields(codes, 4, 16), "scales": mx_scales(exponent)}


TYPES = {
    "Q4_0": GgufType(32, 18, BlockKind(4, 32), _q4_0),
    "Q4_1": GgufType(32, 20, BlockKind(4, 32, offsets=True), _q4_1),
    "Q5_0": GgufType(32, 22, BlockKind(5, 32), _q5_0),
    "Q5_1": GgufType(32, 24, BlockKind(5, 32, offsets=True), _q5_1),
    "Q8_0": GgufType(32, 34, BlockKind(8, 32), _q8_0),
    "Q2_K": GgufType(256, 84, BlockKind(2, 16, offsets=True, scale_bits=4), _q2_k),
    "Q3_K": GgufType(256, 110, BlockKind(3, 16, scale_bits=8), _q3_k),
    "Q4_K": GgufType(256, 144, BlockKind(4, 32, offsets=True, scale_bits=8), _q4_k),
    "Q5_K": GgufType(256, 176, BlockKind(5, 32, offsets=True, scale_bits=8), _q5_k),
    "Q6_K": GgufType(256, 210, BlockKind(6, 16, scale_bits=8), _q6_k),
    "IQ4_NL": GgufType(32, 18, BlockKind(4, 32, table=_IQ4), _q4_0),
    "IQ4_XS": GgufType(256, 136, BlockKind(4, 32, scale_bits=8, table=_IQ4), _iq4_xs),
    "MXFP4": GgufType(32, 17, MXFP4, _mxfp4),
}


def holds(tensors: Tensors, module: str) -> bool:
    return f"{module}.weight" in tensors and tensors[f"{module}.weight"].dtype in TYPES


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    tensors.expect(f"{module}.weight", list(TYPES), outputs, inputs)
    entry = tensors[f"{module}.weight"]
    kind = entry.kind if isinstance(entry, ShuffledBlocks) else TYPES[entry.dtype].kind
    return Outline(inputs, outputs, 16, 16) if kind is None else block_outline(inputs, outputs, kind)


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    return check(tensors, module, inputs, outputs)


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> BlockQuantized | Tensor:
    entry = tensors[name := f"{module}.weight"]
    matrix = finite(decode(entry.dtype, entry.read().to(device)), tensors, name)
    return entry.in_order(matrix) if isinstance(entry, ShuffledBlocks) else matrix


def decode(type_name: str, rows: Tensor) -> BlockQuantized:
    """Decode uint8 [N, bytes]. It takes a few rows at a time, which bounds the memory for a vocabulary's matrix."""
    stored, whole = TYPES[type_name], dict[str, Tensor]()
    blocks = rows.unflatten(1, (-1, stored.size))
    at_once = _WEIGHTS_AT_ONCE_ON_A_CPU if rows.device.type == "cpu" else _WEIGHTS_AT_ONCE
    count = max(1, at_once // (blocks.shape[1] * stored.weights))
    for first in range(0, len(rows), count):
        for name, part in stored.decode(blocks[first : first + count]).items():
            if name not in whole:
                whole[name] = part.new_empty(len(rows), *part.shape[1:])
            whole[name][first : first + count] = part
    flat = {name: values if name == "steps" else values.flatten(1) for name, values in whole.items()}
    return BlockQuantized(stored.kind, **flat)
