"""GPTQ matrices, as GPTQ-for-LLaMa, AutoGPTQ and gptqmodel write them.

qweight  int32 [K * b / 32, N]   codes, a bit stream down each column
qzeros   int32 [G, N * b / 32]   zero points, a bit stream along each row; format `gptq` stores them less one
scales   float [G, N]
g_idx    int   [K]               the group of each input; optional
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cogmill.errors import ModelError, brief
from cogmill.formats.files import read_json
from cogmill.formats.quantized import Quantized, unpack
from cogmill.formats.tensors import FLOATS, Tensors

SUFFIXES = ("qweight", "qzeros", "scales", "g_idx")
_WIDTHS = (2, 3, 4, 8)
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class GptqSettings:
    """What the tensors cannot tell. Widths and groups are read from their shapes, matrix by matrix."""

    format: str | None = None  # `gptq` or `gptq_v2`, if the config says
    group_size: int | None = None
    act_order: bool = False
    word_offset: bool = False  # gptqmodel subtracts its ones from the whole word, borrowing between fields


def read_settings(folder: Path) -> GptqSettings:
    """The quantization config, wherever it is. Layouts that would be misread as GPTQ are refused."""
    inner = read_json(folder / "config.json", optional=True).get("quantization_config") or {}
    if not isinstance(inner, dict):
        raise ModelError(f"{folder / 'config.json'}: quantization_config should be an object, not {brief(inner)}")
    sources = [(folder / "config.json", inner)]
    for name in ("quant_config.json", "quantize_config.json"):  # the last one wins
        sources.append((folder / name, read_json(folder / name, optional=True)))
    merged: dict[str, Any] = {}
    formats: dict[str, Path] = {}
    for path, content in sources:
        _refuse_other_layouts(path, content)
        merged |= content
        formats |= {str(content[key]).lower(): path for key in ("checkpoint_format", "format") if content.get(key)}
    if len(formats) > 1:
        claims = " but ".join(f"{path} says {name}" for name, path in formats.items())
        raise ModelError(f"the zero-point format is ambiguous: {claims}")
    group_size, meta = merged.get("group_size", merged.get("q_group_size")), merged.get("meta")
    return GptqSettings(
        format=next(iter(formats), None),
        group_size=group_size if isinstance(group_size, int) and group_size > 0 else None,
        act_order=merged.get("desc_act") is True,
        word_offset=isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer")),
    )


def _refuse_other_layouts(path: Path, content: dict[str, Any]) -> None:
    accepted = {
        "quant_method": ("gptq", "exl2"),
        "method": ("gptq",),
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "pack_dtype": ("int32", "torch.int32"),
        "is_marlin_format": (),
        "rotation": (),
    }
    for key, values in accepted.items():
        if content.get(key) and str(content[key]).lower() not in values:
            raise ModelError(f"{path}: {key}={brief(content[key])} is not supported; use GPTQ, EXL2 or GGUF weights")
    if "zero_point" in content and "w_bit" in content:
        raise ModelError(f"{path}: AWQ weights are not supported; use GPTQ, EXL2 or GGUF weights")


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> int:
    """The matrix's bit width, once its headers agree with each other and with the model's shape."""
    name = f"{module}.qweight"
    if tensors[name].shape == (inputs, outputs // 8):
        raise tensors.fault(name, "is laid out as in AWQ, which is not supported; use GPTQ, EXL2 or GGUF weights")
    rows, _ = tensors.expect(name, ["int32"], None, outputs)
    bits = next((bits for bits in _WIDTHS if rows == -(-inputs * bits // 32)), None)
    if bits is None:
        raise tensors.fault(name, f"has {rows} rows, which is not 2, 3, 4 or 8 bits for config.json's {inputs} inputs")
    groups, _ = tensors.expect(f"{module}.scales", FLOATS, None, outputs)
    tensors.expect(f"{module}.qzeros", ["int32"], groups, -(-outputs * bits // 32))
    if f"{module}.g_idx" in tensors:
        tensors.expect(f"{module}.g_idx", ["int32", "int64", "int16"], inputs)
    return bits


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: GptqSettings, device: torch.device
) -> Quantized:
    bits = check(tensors, module, inputs, outputs)
    scales = tensors.read(f"{module}.scales").to(device).half()
    if not scales.isfinite().all():
        raise tensors.fault(f"{module}.scales", "holds values that are not finite in float16")
    group = group_of_each_input(tensors, module, inputs, settings)
    order = torch.argsort(group, stable=True)
    codes = unpack(tensors.read(f"{module}.qweight").to(device), bits)
    return Quantized(
        codes=codes[order.to(device)],
        scales=scales,
        zeros=_zero_points(tensors.read(f"{module}.qzeros").to(device), bits, outputs, settings),
        bits=torch.full((len(scales),), bits),
        sizes=torch.bincount(group, minlength=len(scales)),
        order=order,
    )


def group_of_each_input(tensors: Tensors, module: str, inputs: int, settings: GptqSettings) -> Tensor:
    name, groups = f"{module}.g_idx", tensors[f"{module}.scales"].shape[0]
    if name in tensors and (group := tensors.read(name).long()).any():
        if not torch.equal(group.unique(), torch.arange(groups)):
            raise tensors.fault(name, f"should use each of the groups 0 to {groups - 1} and no other")
        return group
    # The last group may be short, so the count alone does not fix the size. Quantizers use powers of two.
    for size in (settings.group_size, *(2**n for n in range(3, 17)), inputs // groups):
        if size and -(-inputs // size) == groups:
            return torch.arange(inputs) // size
    raise tensors.fault(f"{module}.scales", f"has {groups} groups, which no group size gives for {inputs} inputs")


def _zero_points(words: Tensor, bits: int, outputs: int, settings: GptqSettings) -> Tensor:
    def fields(packed: Tensor) -> Tensor:
        return unpack(packed.T, bits)[:outputs].T.contiguous()

    stored = fields(words)
    # Symmetric weights have mid-range zero points. Finding them stored as they are reveals an unlabelled gptq_v2.
    if settings.format == "gptq_v2" or (settings.format is None and bool((stored == 2 ** (bits - 1)).all())):
        return stored
    if settings.word_offset and bits in _ONE_IN_EACH_FIELD:
        return fields(words + _ONE_IN_EACH_FIELD[bits])  # wraps modulo 2^32
    return (stored + 1).bitwise_and(2**bits - 1)
