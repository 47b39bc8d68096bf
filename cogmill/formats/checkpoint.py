"""A model's config and its tensors, checked against each other from the headers alone."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from cogmill.formats.config.model import EMBEDDING, HEAD, ModelConfig
from cogmill.formats.quantized import Matrix, Outline, with_outputs
from cogmill.formats.quantizers import Quantizer, gguf_types, layout_of, plain, quantizer_of
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.stacked_experts import unstack
from cogmill.formats.tensors import FLOATS, Tensors

_LEFTOVERS = (".inv_freq", ".cos_cached", ".sin_cached")


class Checkpoint:
    """Tensors go by transformers' names, whichever container they came in. `containers.py` has the readers."""

    def __init__(self, config: ModelConfig, settings: QuantizationConfig, open_tensors: Callable[[], Tensors]) -> None:
        self.config, self.settings, self._open_tensors = config, settings, open_tensors
        self.layout = layout_of(self.tensors)
        self.shapes = self.config.matrices()
        # A fused matrix is read as the projections that it holds. EXL2's converter has already split it.
        self._stored, self._parts = dict(self.shapes), dict[str, tuple[str, Tensor]]()
        for module, parts in self.config.fused().items():
            if not all(quantizer_of(self.tensors, part) for part in parts):
                self._stored[module] = self.config.hidden, sum(self._stored.pop(part)[1] for part in parts)
                self._parts |= {part: (module, outputs) for part, outputs in parts.items()}
        # EXL2 and some GPTQ files carry a head of their own even when the config ties it.
        self.tied = self.config.tied and quantizer_of(self.tensors, HEAD) is None
        self._quantizers = {
            module: quantizer_of(self.tensors, module) or plain  # which names the missing tensor
            for module in self._stored
            if module != HEAD or not self.tied
        }
        self.outlines = self._check()  # by stored module; a tied head has none

    @cached_property
    def tensors(self) -> Tensors:
        unstack(tensors := self._open_tensors(), self.config)
        return tensors

    def close(self) -> None:
        """Let go of the files. Whatever next needs a tensor opens them again."""
        vars(self).pop("tensors", None)

    @property
    def stored_dtype(self) -> torch.dtype:
        """The 16-bit type that this model computes in on a GPU."""
        plain_bf16 = self.layout == "plain" and self.tensors[f"{EMBEDDING}.weight"].dtype == "bfloat16"
        return torch.bfloat16 if plain_bf16 or self.config.architecture.overflows_float16 else torch.float16

    @property
    def bits(self) -> float:
        """The mean width of the projections' weights."""
        sizes = [(one.bits, one.inputs * one.outputs) for module, one in self.outlines.items() if module != HEAD]
        return sum(bits * size for bits, size in sizes) / sum(size for _, size in sizes)

    def matrix(self, module: str, device: torch.device) -> Matrix:
        if module == HEAD and self.tied:
            return self.embedding(device)
        if module in self._parts:
            fused, outputs = self._parts[module]
            return with_outputs(self.matrix(fused, device), outputs)
        return self._quantizers[module].read(self.tensors, module, *self._stored[module], self.settings, device)

    def embedding(self, device: torch.device, module: str = EMBEDDING) -> Matrix:
        """A table with a row for each token. As a matrix, it has an output for each."""
        tokens, width = self.tensors[f"{module}.weight"].shape
        return self._table_quantizer(module).read(self.tensors, module, width, tokens, self.settings, device)

    def embedding_outline(self, module: str = EMBEDDING) -> Outline:
        tokens, width = self.tensors[f"{module}.weight"].shape
        return self._table_quantizer(module).check(self.tensors, module, width, tokens)

    def weight(self, module: str) -> Tensor:
        """The weights that a norm multiplies by."""
        weight, offset = self.tensors.read(f"{module}.weight"), self.config.architecture.norm_offset
        return weight.float() + offset if offset else weight

    def bias(self, module: str) -> Tensor | None:
        """The bias in float32, or None where it is absent or all zeros, as old quantizers wrote it."""
        stored, outputs = self._parts.get(module, (module, None))
        if f"{stored}.bias" not in self.tensors or not (bias := self.tensors.read(f"{stored}.bias").float()).any():
            return None
        return bias if outputs is None else bias[outputs]

    def check_indices(self) -> None:
        """Check the group tables and permutations, which are small, without reading any weights."""
        for module, quantizer in self._quantizers.items():
            self.outlines[module] = quantizer.check_indices(self.tensors, module, *self._stored[module], self.settings)

    def _table_quantizer(self, module: str) -> Quantizer:
        """Only GGUF files quantize their embeddings."""
        return gguf_types if gguf_types.holds(self.tensors, module) else plain

    def _check(self) -> dict[str, Outline]:
        """Check that every tensor is there with the right shape, and that none is left over."""
        tensors, config = self.tensors, self.config
        for module, width in config.embeddings().items():
            self._table_quantizer(module).check(tensors, module, width, config.vocabulary)
        shapes = config.parameters() | {f"{module}.weight": (width,) for module, width in config.norms().items()}
        for name, shape in shapes.items():
            tensors.expect(name, FLOATS, *shape)
        known = {*shapes, *(f"{module}.weight" for module in config.embeddings())}

        outlines = {}
        for module, quantizer in self._quantizers.items():
            outlines[module] = quantizer.check(tensors, module, *self._stored[module])
            if f"{module}.bias" in tensors:
                tensors.expect(f"{module}.bias", FLOATS, outlines[module].outputs)
            known |= {f"{module}.{suffix}" for suffix in (*quantizer.SUFFIXES, "bias")}

        for name in tensors:
            if name not in known and not name.endswith(_LEFTOVERS):
                kind = config.architecture.name
                raise tensors.fault(name, f"has no place in the {kind} model that the config describes")
        return outlines
