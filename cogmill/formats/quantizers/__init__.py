"""How matrices are stored. A format is one file in this folder, and one row of `QUANTIZERS`."""

from typing import Protocol

import torch

from cogmill.formats.quantized import Matrix, Outline
from cogmill.formats.quantizers import exl2, gptq, plain
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import Tensors


class Quantizer(Protocol):
    """What each file provides."""

    @property
    def SUFFIXES(self) -> tuple[str, ...]:
        """The tensors that a module may have. It always has the first, by which its format is known."""

    def check(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
        """That the module's headers agree with each other and with the model's shape."""

    def check_indices(
        self, tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig
    ) -> Outline:
        """The same, and its group tables and permutations too, which are small. No weights are read."""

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
QUANTIZERS: dict[str, Quantizer] = {"exl2": exl2, "gptq": gptq, "plain": plain}
_UNSUPPORTED = {".trellis": "EXL3", ".B": "Marlin", ".absmax": "bitsandbytes", ".SCB": "bitsandbytes"}


def layout_of(tensors: Tensors) -> str:
    """The name of a file's format. Quantizers that we cannot read are refused by name."""
    for name in tensors:
        for suffix, quantizer in _UNSUPPORTED.items():
            if name.endswith(suffix):
                raise tensors.fault(name, f"is a {quantizer} tensor, which is not supported; use GPTQ, EXL2 or GGUF")
    suffixes = {name.rpartition(".")[2] for name in tensors}
    return next((name for name, quantizer in QUANTIZERS.items() if quantizer.SUFFIXES[0] in suffixes), "plain")


def quantizer_of(tensors: Tensors, module: str) -> Quantizer | None:
    return next(
        (quantizer for quantizer in QUANTIZERS.values() if f"{module}.{quantizer.SUFFIXES[0]}" in tensors), None
    )
