"""Which of transformers' tensors a GGUF tensor holds, and how to undo what llama.cpp's converter did to them."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from cogmill.errors import ModelError
from cogmill.formats.config import EMBEDDING, FINAL_NORM, HEAD, ModelConfig, in_layer
from cogmill.formats.gguf.families import Family
from cogmill.formats.gguf.header import StoredTensor

_IN_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,3})\.(\w+)(\.\w+)?", re.ASCII)
_ENDS = {
    "token_embd": EMBEDDING,
    "output_norm": FINAL_NORM,
    "output": HEAD,
}
_MODULES = {
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
# Which of an expert's gate, up and down a tensor has.
_EXPERTS = {"ffn_gate_exps": (0,), "ffn_up_exps": (1,), "ffn_down_exps": (2,), "ffn_gate_up_exps": (0, 1)}


class Part(NamedTuple):
    """One of our tensors inside a stored one."""

    name: str
    rows: Tensor | None = None  # the stored row that each of ours is, unless they are the same
    inputs: Tensor | None = None  # the same for its columns
    expert: int | None = None  # its index along a further, first axis
    shape: tuple[int, ...] | None = None  # if the converter dropped an axis of size 1
    restore: Callable[[Tensor], Tensor] | None = None  # its values, if the converter changed them


class Translator:
    def __init__(self, family: Family, config: ModelConfig) -> None:
        self._family, self._config, self._norms = family, config, config.norms()

    def parts(self, name: str, tensor: StoredTensor) -> list[Part]:
        """A tensor that we do not know keeps its own name, by which it is then refused."""
        try:
            parts = self._parts(name, tensor.shape) or [Part(name)]
        except _ShapeError as wanted:
            raise ModelError(
                f"{tensor.file}: {name} has the shape {list(tensor.shape)}; the model's settings call for {wanted}"
            ) from None
        offset = self._config.architecture.norm_offset
        if offset and parts[0].name.removesuffix(".weight") in self._norms:
            return [parts[0]._replace(restore=lambda weight: weight - offset)]
        return parts

    def _parts(self, name: str, shape: tuple[int, ...]) -> list[Part] | None:
        stem, _, suffix = name.partition(".")
        if stem in _ENDS:
            return [Part(f"{_ENDS[stem]}.{suffix}")]
        if not (match := _IN_LAYER.fullmatch(name)) or (layer := int(match[1])) >= self._config.layers:
            return None
        parts = self._in_layer(match[2], match[3] or "", shape)
        return parts and [part._replace(name=in_layer(layer, part.name)) for part in parts]

    def _in_layer(self, stem: str, suffix: str, shape: tuple[int, ...]) -> list[Part] | None:
        config = self._config
        modules = config.architecture.modules
        if stem in ("attn_q", "attn_k", "attn_qkv"):
            return self._attention(stem, suffix, shape)
        if modules.fused and stem == "ffn_up" and shape[0] == 2 * config.inner:
            return _stacked([name + suffix for name in modules.gate_up], [config.inner] * 2, shape[0])
        if modules.experts and stem == "ffn_gate_inp":
            return [Part(modules.experts.router + suffix)]
        if modules.experts and config.mixture and stem in _EXPERTS:
            if len(shape) < 2 or shape[0] != config.mixture.experts:
                raise _ShapeError(f"{config.mixture.experts} experts")
            names = [modules.experts.mlp[n] + suffix for n in _EXPERTS[stem]]
            each = _stacked(names, [config.mixture.inner] * 2, shape[1]) if len(names) == 2 else [Part(*names)]
            return [part._replace(name=part.name.format(e), expert=e) for e in range(shape[0]) for part in each]
        if module := self._family.names.get(stem) or _MODULES.get(stem):
            lost_its_axis = stem == "ffn_gate_inp_shexp" and len(shape) == 1
            return [Part(module + suffix, shape=(1, *shape) if lost_its_axis else None)]
        return None

    def _attention(self, stem: str, suffix: str, shape: tuple[int, ...]) -> list[Part]:
        config, modules = self._config.attention, self._config.architecture.modules.qkv
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        widths = {"q": queries, "k": keys, "v": keys}
        held = stem.removeprefix("attn_")
        parts = _stacked([modules["qkv".index(n)] + suffix for n in held], [widths[n] for n in held], shape[0])
        if not self._family.pairs_neighbours:
            return parts
        return [
            part if n == "v" else part._replace(rows=_halves_apart(part.rows, widths[n], config.head_dim))
            for n, part in zip(held, parts, strict=True)
        ]


class _ShapeError(Exception):
    """Its argument says what the tensor should have."""


def _stacked(names: Sequence[str], widths: Sequence[int], stored: int) -> list[Part]:
    """The tensors that lie one after another in `stored` rows."""
    if stored != sum(widths):
        raise _ShapeError(f"{sum(widths)} rows")
    if len(names) == 1:
        return [Part(names[0])]
    ends = accumulate(widths)
    return [Part(name, torch.arange(end - width, end)) for name, width, end in zip(names, widths, ends, strict=True)]


def _halves_apart(rows: Tensor | None, count: int, head_dim: int) -> Tensor:
    """In each head, the even rows and then the odd ones."""
    return (torch.arange(count) if rows is None else rows).view(-1, head_dim // 2, 2).mT.flatten()
