"""bitsandbytes' 4-bit matrices, NF4 and FP4. A matrix is flattened by rows, and cut into blocks that have a scale.

weight                   [N * K / 2, 1] bytes, seen as any type   two codes in each byte, the first in the high half
weight.quant_map         float [16]                               the value of each code
weight.absmax            float [blocks]                           or, if nested, uint8: an index into the next table
weight.nested_quant_map  float [256]
weight.nested_absmax     float [blocks / 256]
weight.quant_state.bitsandbytes__nf4, or __fp4                    JSON: the shape, the blocks' sizes, a nested offset
"""

import json
import math
from dataclasses import replace

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from cogmill.formats.blocks import BlockKind, BlockQuantized
from cogmill.formats.files import validated
from cogmill.formats.quantized import Outline, block_outline
from cogmill.formats.quantizers.groups import finite, nibbles
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import FLOATS, Tensors

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
SUFFIXES = ("weight", "weight.quant_map", "weight.absmax", "weight.nested_quant_map", "weight.nested_absmax", *_STATES)
_BLOCK_SIZES = [2**n for n in range(5, 13)]
_NESTED_BLOCK = 256
_LONGEST_STATE = 4096


class _State(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    shape: tuple[int, int]
    blocksize: int
    nested_blocksize: int = Field(default=_NESTED_BLOCK, ge=_NESTED_BLOCK, le=_NESTED_BLOCK)
    nested_offset: float | None = None


def holds(tensors: Tensors, module: str) -> bool:
    return f"{module}.weight.absmax" in tensors


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    name, is_nested = f"{module}.weight", f"{module}.weight.nested_absmax" in tensors
    tensors.expect(name, ["uint8", *FLOATS], None, 1)  # FSDP needs the bytes to be of the model's own type
    width = getattr(torch, tensors[name].dtype).itemsize
    tensors.expect(name, ["uint8", *FLOATS], -(-inputs * outputs // (2 * width)), 1)
    tensors.expect(f"{name}.quant_map", FLOATS, 16)
    (blocks,) = tensors.expect(f"{name}.absmax", ["uint8"] if is_nested else FLOATS, None)
    if is_nested:
        tensors.expect(f"{name}.nested_quant_map", FLOATS, 256)
        tensors.expect(f"{name}.nested_absmax", FLOATS, -(-blocks // _NESTED_BLOCK))
    size = next((size for size in _BLOCK_SIZES if blocks == -(-inputs * outputs // size)), None)
    if size is None:
        raise tensors.fault(
            f"{name}.absmax", f"has {blocks} scales, which no block size gives for {outputs} by {inputs}"
        )
    _state_name(tensors, module)
    kind = _kind(inputs, size)
    return Outline(inputs, outputs, 16, 16) if kind is None else block_outline(inputs, outputs, kind)


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    outline = check(tensors, module, inputs, outputs)
    _state(tensors, module, inputs, outputs)
    return outline


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> BlockQuantized | Tensor:
    name, state = f"{module}.weight", _state(tensors, module, inputs, outputs)
    table, scales = tensors.read(f"{name}.quant_map").float(), tensors.read(f"{name}.absmax").to(device)
    if not table.abs().max() <= 1:
        raise tensors.fault(f"{name}.quant_map", "should hold values from -1 to 1")
    if state.nested_offset is not None:
        values, steps = (tensors.read(f"{name}.nested_{part}").to(device).float() for part in ("quant_map", "absmax"))
        scales = values[scales.int()] * steps.repeat_interleave(_NESTED_BLOCK)[: len(scales)] + state.nested_offset
    packed = tensors.read(name).to(device).view(torch.uint8).flatten()
    codes = nibbles(packed, high_first=True)[: inputs * outputs].view(outputs, inputs)

    def of_groups(size: int) -> Tensor:
        return scales.half().repeat_interleave(state.blocksize // size)[: inputs * outputs // size].view(outputs, -1)

    kind = _kind(inputs, state.blocksize)
    stored = replace(kind or BlockKind(4, 1), table=tuple(table.tolist()))
    matrix = finite(BlockQuantized(stored, codes, of_groups(stored.group)), tensors, f"{name}.absmax")
    return matrix if kind else matrix.dequantize()


def _kind(inputs: int, block_size: int) -> BlockKind | None:
    """A block may run on into the next row, and a group may not. None if that leaves groups too small for a kernel."""
    group = math.gcd(inputs, block_size, 64)
    return BlockKind(4, group) if group >= 16 else None


def _state_name(tensors: Tensors, module: str) -> str:
    names = [name for suffix in _STATES if (name := f"{module}.{suffix}") in tensors]
    if len(names) != 1 or tensors.expect(names[0], ["uint8"], None)[0] > _LONGEST_STATE:
        raise tensors.fault(f"{module}.weight", f"should have one short {' or '.join(_STATES)}")
    return names[0]


def _state(tensors: Tensors, module: str, inputs: int, outputs: int) -> _State:
    name = _state_name(tensors, module)
    try:
        content = dict(json.loads(tensors.read(name).numpy().tobytes()))
    except (TypeError, ValueError, RecursionError):
        raise tensors.fault(name, "should hold a JSON object") from None
    state, (blocks,) = validated(_State, content, tensors[name].file), tensors[f"{module}.weight.absmax"].shape
    if state.shape != (outputs, inputs):
        raise tensors.fault(
            name, f"gives the shape {list(state.shape)}; the model's config calls for {[outputs, inputs]}"
        )
    if state.blocksize not in _BLOCK_SIZES or blocks != -(-inputs * outputs // state.blocksize):
        raise tensors.fault(name, f"gives blocksize={state.blocksize}, which does not make {blocks} blocks")
    if (state.nested_offset is not None) != (f"{module}.weight.nested_absmax" in tensors):
        raise tensors.fault(name, "should have a nested_offset if there is a nested_absmax, and none otherwise")
    return state
