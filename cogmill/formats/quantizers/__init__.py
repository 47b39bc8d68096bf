"""How matrices are stored. A format is one file in this folder, and one row of `QUANTIZERS`."""

from typing import Protocol

import torch

from cogmill.formats.quantized import Matrix, Outline
from cogmill.formats.quantizers import (
    awq,
    bitsandbytes,
    compressed,
    exl2,
    fp8,
    gguf_types,
    gptq,
    int8,
    mxfp4,
    nvfp4,
    plain,
)
from cogmill.formats.quantizers.settings import ADVICE, QuantizationConfig
from cogmill.formats.tensors import Tensors


class Quantizer(Protocol):
    """The names that the file of each format defines."""

    @property
    def SUFFIXES(self) -> tuple[str, ...]:
        """The tensors that a module may have."""

    def holds(self, tensors: Tensors, module: str) -> bool:
        """Whether the module is in this format, given that it is in none of those before it in `QUANTIZERS`."""

    def check(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
        """Check that the module's headers agree with each other and with the model's shape."""

    def check_indices(
        self, tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig
    ) -> Outline:
        """Check the headers, and also the group tables and permutations, which are small. No weights are read."""

    def read(
        self,
        tensors: Tensors,
        module: str,
        inputs: int,
        outputs: int,
        settings: QuantizationConfig,
        device: torch.device,
    ) -> Matrix: ...


# A file may mix formats, and is named for the first of these that it has.
QUANTIZERS: dict[str, Quantizer] = {
    "gguf": gguf_types,
    "exl2": exl2,
    "awq": awq,
    "gptq": gptq,
    "bitsandbytes": bitsandbytes,
    "nvfp4": nvfp4,
    "mxfp4": mxfp4,
    "compressed-tensors": compressed,
    "int8": int8,
    "fp8": fp8,
    "plain": plain,
}
_TOOLS = {
    "auto-round": "AutoRound",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "modelopt": "ModelOpt",
}
_UNSUPPORTED = {".trellis": "EXL3", ".B": "Marlin", ".SCB": "bitsandbytes 8-bit"}


def layout_of(tensors: Tensors) -> str:
    """The name of a file's format. Quantizers that we cannot read are refused by name."""
    for name in tensors:
        for suffix, quantizer in _UNSUPPORTED.items():
            if name.endswith(suffix):
                raise tensors.fault(name, f"is a {quantizer} tensor, which is not supported; {ADVICE}")
    found = {quantizer_of(tensors, module) for module in {name.rpartition(".")[0] for name in tensors}}
    return next((name for name, quantizer in QUANTIZERS.items() if quantizer in found), "plain")


def quantizer_of(tensors: Tensors, module: str) -> Quantizer | None:
    return next((quantizer for quantizer in QUANTIZERS.values() if quantizer.holds(tensors, module)), None)


def title(layout: str, settings: QuantizationConfig) -> str:
    """The name by which people know a format."""
    names = {"plain": "unquantized", "compressed-tensors": layout, "bitsandbytes": settings.table or layout}
    name, tool = names.get(layout, layout.upper()), _TOOLS.get(settings.method or "")
    return f"{name} ({tool})" if tool and tool != name else name
