"""Which of transformers' tensors a GGUF tensor holds, and how to undo what llama.cpp's converter did to them."""

import re

import torch

from cogmill.errors import ModelError
from cogmill.formats.config.architectures import BesideModules
from cogmill.formats.config.mixers import AttentionConfig, DeltaNetConfig
from cogmill.formats.config.model import EMBEDDING, FINAL_NORM, HEAD, LAYER_EMBEDDING, ModelConfig, in_layer
from cogmill.formats.gguf.delta_net import delta_net_parts
from cogmill.formats.gguf.families import Family
from cogmill.formats.gguf.header import StoredTensor
from cogmill.formats.gguf.parts import Part, ShapeError, reordered, stacked

_IN_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,3})\.(\w+)(\.\w+)?", re.ASCII)
_ENDS = {
    "token_embd": EMBEDDING,
    "output_norm": FINAL_NORM,
    "output": HEAD,
    "per_layer_token_embd": LAYER_EMBEDDING.table,
    "per_layer_model_proj": LAYER_EMBEDDING.projection,
    "per_layer_proj_norm": LAYER_EMBEDDING.norm_weight.removesuffix(".weight"),
}
_BESIDE = BesideModules()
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
    "pre_ffw_norm_2": _BESIDE.input_norm,
    "post_ffw_norm_1": _BESIDE.mlp_output_norm,
    "post_ffw_norm_2": _BESIDE.output_norm,
    "inp_gate": LAYER_EMBEDDING.gate,
    "proj": LAYER_EMBEDDING.out,
    "post_norm": LAYER_EMBEDDING.output_norm,
}
# These belong to no module of their own.
_PARAMETERS = {
    "attn_sinks.weight": "self_attn.sinks",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": _BESIDE.router_scale,
    "ffn_down_exps.scale": _BESIDE.expert_scales,
}
# Which of an expert's gate, up and down a tensor has.
_EXPERTS = {"ffn_gate_exps": (0,), "ffn_up_exps": (1,), "ffn_down_exps": (2,), "ffn_gate_up_exps": (0, 1)}


class Translator:
    def __init__(self, family: Family, config: ModelConfig) -> None:
        self._family, self._config, self._norms = family, config, config.norms()

    def parts(self, name: str, tensor: StoredTensor) -> list[Part]:
        """A tensor that we do not know keeps its own name, by which it is then refused."""
        try:
            parts = self._parts(name, tensor.shape) or [Part(name)]
        except ShapeError as wanted:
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
        parts = self._in_layer(layer, match[2], match[3] or "", shape)
        return parts and [part._replace(name=in_layer(layer, part.name)) for part in parts]

    def _in_layer(self, layer: int, stem: str, suffix: str, shape: tuple[int, ...]) -> list[Part] | None:
        config, mixer = self._config, self._config.mixers[layer]
        modules = config.architecture.modules
        if name := _PARAMETERS.get(stem + suffix):
            return [Part(name)]
        if isinstance(mixer, DeltaNetConfig) and stem.startswith(("ssm_", "attn_qkv", "attn_gate")):
            return delta_net_parts(stem + suffix, shape, mixer, cycles=self._family.cycles_value_heads)
        if isinstance(mixer, AttentionConfig) and stem in ("attn_q", "attn_k", "attn_qkv"):
            return self._attention(mixer, stem, suffix, shape)
        if modules.fused and stem == "ffn_up" and shape[0] == 2 * config.inner:
            return stacked([name + suffix for name in modules.gate_up], [config.inner] * 2, shape[0])
        if modules.experts and stem == "ffn_gate_inp":
            return [Part(modules.experts.router + suffix)]
        if modules.experts and config.mixture and stem in _EXPERTS:
            if len(shape) < 2 or shape[0] != config.mixture.experts:
                raise ShapeError(f"{config.mixture.experts} experts")
            names = [modules.experts.mlp[n] + suffix for n in _EXPERTS[stem]]
            each = stacked(names, [config.mixture.inner] * 2, shape[1]) if len(names) == 2 else [Part(names[0])]
            return [part._replace(name=part.name.format(e), expert=e) for e in range(shape[0]) for part in each]
        if module := self._family.names.get(stem) or _MODULES.get(stem):
            lost_its_axis = stem == "ffn_gate_inp_shexp" and len(shape) == 1
            return [Part(module + suffix, shape=(1, *shape) if lost_its_axis else None)]
        return None

    def _attention(self, mixer: AttentionConfig, stem: str, suffix: str, shape: tuple[int, ...]) -> list[Part]:
        queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
        widths = {"q": 2 * queries if mixer.gated else queries, "k": keys, "v": keys}
        held, modules = stem.removeprefix("attn_"), dict(zip("qkv", mixer.modules.qkv, strict=True))
        parts = stacked([modules[n] + suffix for n in held], [widths[n] for n in held], shape[0])
        if not self._family.pairs_neighbours:
            return parts
        # In each head, we take the even rows and then the odd ones.
        orders = {n: torch.arange(widths[n]).view(-1, mixer.head_dim // 2, 2).mT.flatten() for n in "qk"}
        return [reordered(part, orders[n]) if n in orders else part for n, part in zip(held, parts, strict=True)]
