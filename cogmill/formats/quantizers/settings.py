"""A model's quantization config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cogmill.errors import ModelError, brief
from cogmill.formats.files import read_json


@dataclass(frozen=True)
class QuantizationConfig:
    """What the tensors cannot tell. Widths and groups are read from their shapes, matrix by matrix."""

    format: str | None = None  # `gptq` or `gptq_v2`, if the config says
    group_size: int | None = None
    act_order: bool = False
    word_offset: bool = False  # gptqmodel subtracts its ones from the whole word, borrowing between fields


def read_settings(folder: Path) -> QuantizationConfig:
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
    return QuantizationConfig(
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
