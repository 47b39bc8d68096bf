"""A model's tensors, checked against its config from the headers alone."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from cogmill.formats import exl2, gptq
from cogmill.formats.config import read_config
from cogmill.formats.quantized import Matrix
from cogmill.formats.tensors import FLOATS, Tensors

log = logging.getLogger(__name__)

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
Layout = Literal["gptq", "exl2", "plain"]

_FOREIGN = {".trellis": "EXL3", ".B": "Marlin", ".absmax": "bitsandbytes", ".SCB": "bitsandbytes"}
_LEFTOVERS = (".inv_freq", ".cos_cached", ".sin_cached")


def layout_of(tensors: Tensors) -> Layout:
    """How a file's matrices are stored. Quantizers that we cannot read are refused by name."""
    for name in tensors:
        for suffix, quantizer in _FOREIGN.items():
            if name.endswith(suffix):
                raise tensors.fault(name, f"is a {quantizer} tensor, which is not supported; use GPTQ, EXL2 or GGUF")
    suffixes = {name.rpartition(".")[2] for name in tensors}
    return "exl2" if "q_weight" in suffixes else "gptq" if "qweight" in suffixes else "plain"


class Checkpoint:
    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self.settings = gptq.read_settings(folder)
        self.config = read_config(folder)
        self.tensors = Tensors(files)
        self.layout = layout_of(self.tensors)
        self.shapes = self.config.matrices()
        # EXL2 and some GPTQ files carry a head of their own even when the config ties it.
        has_head = any(f"{HEAD}.{suffix}" in self.tensors for suffix in ("weight", "qweight", "q_weight"))
        self.tied = self.config.tied and not has_head
        self.bits = self._check()
        if self.settings.act_order and not any(name.endswith(".g_idx") for name in self.tensors):
            log.warning("%s: the config says desc_act, but there is no g_idx; taking the groups as consecutive", folder)

    @property
    def stored_dtype(self) -> torch.dtype:
        """The 16-bit type that this model computes in on a GPU."""
        plain_bf16 = self.layout == "plain" and self.tensors[f"{EMBEDDING}.weight"].dtype == "bfloat16"
        return torch.bfloat16 if plain_bf16 else torch.float16

    def matrix(self, module: str, device: torch.device) -> Matrix:
        if f"{module}.qweight" in self.tensors:
            return gptq.read(self.tensors, module, *self.shapes[module], self.settings, device)
        if f"{module}.q_weight" in self.tensors:
            return exl2.read(self.tensors, module, *self.shapes[module], device)
        return self.weight(EMBEDDING if module == HEAD and self.tied else module).to(device)

    def weight(self, module: str) -> Tensor:
        return self.tensors.read(f"{module}.weight")

    def bias(self, module: str) -> Tensor | None:
        """float32, or None where it is absent or all zeros, as old quantizers wrote it."""
        name = f"{module}.bias"
        return bias.float() if name in self.tensors and (bias := self.tensors.read(name)).any() else None

    def check_indices(self) -> None:
        """Check the group tables and permutations, which are small, without reading any weights."""
        for module, (inputs, _) in self.shapes.items():
            if f"{module}.qweight" in self.tensors:
                gptq.group_of_each_input(self.tensors, module, inputs, self.settings)
            elif f"{module}.q_weight" in self.tensors:
                exl2.read_groups(self.tensors, module, inputs)
                exl2.read_order(self.tensors, module)

    def _check(self) -> float:
        """Every tensor is there with the right shape, and none is left over. Returns the projections' mean width."""
        tensors, config = self.tensors, self.config
        tensors.expect(f"{EMBEDDING}.weight", FLOATS, config.vocabulary, config.hidden)
        known = {f"{EMBEDDING}.weight"}
        for module, width in config.norms().items():
            tensors.expect(f"{module}.weight", FLOATS, width)
            known.add(f"{module}.weight")

        total_bits, total_weights = 0.0, 0
        for module, (inputs, outputs) in self.shapes.items():
            if module == HEAD and self.tied:
                continue
            bits, suffixes = self._check_matrix(module, inputs, outputs)
            if f"{module}.bias" in tensors:
                tensors.expect(f"{module}.bias", FLOATS, outputs)
            known |= {f"{module}.{suffix}" for suffix in (*suffixes, "bias")}
            if module != HEAD:
                total_bits += bits * inputs * outputs
                total_weights += inputs * outputs

        for name in tensors:
            if name not in known and not name.endswith(_LEFTOVERS):
                raise tensors.fault(name, f"has no place in the {config.architecture} model that config.json describes")
        return total_bits / total_weights

    def _check_matrix(self, module: str, inputs: int, outputs: int) -> tuple[float, Sequence[str]]:
        if f"{module}.qweight" in self.tensors:
            return gptq.check(self.tensors, module, inputs, outputs), gptq.SUFFIXES
        if f"{module}.q_weight" in self.tensors:
            return exl2.check(self.tensors, module, inputs, outputs), exl2.SUFFIXES
        self.tensors.expect(f"{module}.weight", FLOATS, outputs, inputs)
        return int(self.tensors[f"{module}.weight"].dtype[-2:]), ["weight"]
