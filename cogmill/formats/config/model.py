"""A model's config.json, for the architectures that the native runtime knows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from cogmill.errors import ModelError, brief
from cogmill.formats.config.architectures import (
    ARCHITECTURES,
    Architecture,
    BesideModules,
    architecture_of,
    lacking_part,
    native_architecture,
)
from cogmill.formats.config.keys import CommonKeys, MixtureConfig, RareKeys, read_mixture
from cogmill.formats.config.mixers import (
    AttentionConfig,
    DeltaNetConfig,
    MixerConfig,
    SharedPages,
    outputs_by_kind,
    read_mixers,
)
from cogmill.formats.config.rope import Rotary, read_ropes
from cogmill.formats.files import read_json, validated

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"
# Here null is a value: no window, as many key-value heads as query heads, and no soft caps.
_MEANINGFUL_NULLS = ("sliding_window", "num_key_value_heads", "attn_logit_softcapping", "final_logit_softcapping")
# The parts for images and sound, and Qwen's head for drafts.
_NOT_FOR_TEXT = re.compile(
    r"(?:\w+\.)*?(?:vision_tower|multi_modal_projector|visual|vision_embedder|embed_vision|audio_tower|embed_audio|mtp)\."
)
_ACTIVATION_KEYS = {"silu": "hidden_act", "gelu_pytorch_tanh": "hidden_activation"}


class _LayerEmbeddingModules(NamedTuple):
    """The first three belong to the model, and the others to each layer."""

    table: str = "model.embed_tokens_per_layer"
    projection: str = "model.per_layer_model_projection"
    norm_weight: str = "model.per_layer_projection_norm.weight"
    gate: str = "per_layer_input_gate"
    out: str = "per_layer_projection"
    output_norm: str = "post_per_layer_input_norm"


LAYER_EMBEDDING = _LayerEmbeddingModules()


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    vocabulary: int
    hidden: int
    inner: int  # the MLP's width
    eps: float
    tied: bool
    mixers: tuple[MixerConfig, ...]  # one for each layer
    rope: Rotary
    local_rope: Rotary | None  # for the layers with a window, if it is not the same
    logit_cap: float | None  # a soft cap c turns x into c tanh(x / c)
    mixture: MixtureConfig | None
    wide_layers: range = range(0)  # those whose MLP has twice the width
    layer_embedding: int = 0  # the width of the embedding that a token has for each layer

    @property
    def layers(self) -> int:
        return len(self.mixers)

    @property
    def attention(self) -> AttentionConfig:
        """That of the first layer which attends. Most models' layers differ in their windows at most."""
        return next(mixer for mixer in self.mixers if isinstance(mixer, AttentionConfig))

    @property
    def window(self) -> int | None:
        """That of the layers which have one."""
        return next((own.window for own in self.mixers if isinstance(own, AttentionConfig) and own.window), None)

    def has_experts(self, layer: int) -> bool:
        return self.mixture is not None and layer in self.mixture.layers

    def mlp_width(self, layer: int) -> int:
        """It is 0 where experts take the MLP's place."""
        if self.has_experts(layer) and self._beside is None:
            return 0
        return 2 * self.inner if layer in self.wide_layers else self.inner

    @property
    def _beside(self) -> BesideModules | None:
        experts = self.architecture.modules.experts
        return experts.beside if experts and self.mixture else None

    @cached_property
    def unread(self) -> tuple[str, ...]:
        """A layer that reads another's keys and values may still have the modules that would make its own."""
        modules = self.architecture.modules
        sharing = [n for n, mixer in enumerate(self.mixers) if isinstance(mixer.state, SharedPages)]
        return tuple(f"{in_layer(n, name)}." for n in sharing for name in (*modules.qkv[1:], *modules.qk_norms[1:]))

    def tensor_name(self, stored: str) -> str | None:
        """The name that a checkpoint's tensor goes by here, or None if nothing reads it."""
        if (name := text_only(stored)) is None or name.startswith(self.unread):
            return None
        ours = dict(self.architecture.modules.other_names)
        return ".".join(ours.get(word, word) for word in name.split("."))

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """A layer's matrices, as module name: (inputs, outputs)."""
        modules, shapes = self.architecture.modules, self.mixers[layer].projections(self.hidden)
        if self.mixture and modules.experts and self.has_experts(layer):
            shapes[modules.experts.router] = (self.hidden, self.mixture.experts)
            for n in range(self.mixture.experts):
                shapes |= self._mlp(modules.experts.expert(n), self.mixture.inner)
            if modules.experts.shared_gate:
                shapes |= self._mlp(modules.experts.shared, self.mixture.shared_inner)
                shapes[modules.experts.shared_gate] = (self.hidden, 1)
        if width := self.mlp_width(layer):
            shapes |= self._mlp([*modules.gate_up, modules.down], width)
        if width := self.layer_embedding:
            shapes |= {LAYER_EMBEDDING.gate: (self.hidden, width), LAYER_EMBEDDING.out: (width, self.hidden)}
        return {in_layer(layer, name): shape for name, shape in shapes.items()}

    def _mlp(self, modules: Sequence[str], inner: int) -> dict[str, tuple[int, int]]:
        gate, up, down = modules
        return {gate: (self.hidden, inner), up: (self.hidden, inner), down: (inner, self.hidden)}

    def fused(self) -> dict[str, dict[str, Tensor]]:
        """The matrices that may stand for several projections, with the outputs of each of those."""
        modules, found = self.architecture.modules, dict[str, dict[str, Tensor]]()
        for layer, mixer in enumerate(self.mixers):
            own = mixer.fused() if isinstance(mixer, DeltaNetConfig) else {}
            for name, parts in zip(modules.fused, (modules.qkv, modules.gate_up), strict=False):
                widths = [self.projections(layer)[in_layer(layer, part)][1] for part in parts]
                own[name] = dict(zip(parts, outputs_by_kind(1, widths), strict=True))
            for name, outputs in own.items():
                found[in_layer(layer, name)] = {in_layer(layer, part): index for part, index in outputs.items()}
        return found

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Every projection and the head, as module name: (inputs, outputs)."""
        shapes = {name: shape for layer in range(self.layers) for name, shape in self.projections(layer).items()}
        if self.layer_embedding:
            shapes[LAYER_EMBEDDING.projection] = self.hidden, self.layers * self.layer_embedding
        return shapes | {HEAD: (self.hidden, self.vocabulary)}

    def embeddings(self) -> dict[str, int]:
        """The tables that have a row for each token, as module name: width."""
        for_layers = {LAYER_EMBEDDING.table: self.layers * self.layer_embedding} if self.layer_embedding else {}
        return {EMBEDDING: self.hidden} | for_layers

    def norms(self) -> dict[str, int]:
        """Every RMSNorm, as module name: width."""
        modules = self.architecture.modules
        names, found = [modules.attention_norm, modules.mlp_norm, *modules.post_norms], {FINAL_NORM: self.hidden}
        if beside := self._beside:
            names += [beside.input_norm, beside.output_norm, beside.mlp_output_norm]
        if self.layer_embedding:
            names.append(LAYER_EMBEDDING.output_norm)
        for n, mixer in enumerate(self.mixers):
            widths = dict.fromkeys(names, self.hidden) | mixer.norms()
            found |= {in_layer(n, name): width for name, width in widths.items()}
        return found

    def parameters(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor that is no matrix, embedding or norm."""
        common = dict[str, tuple[int, ...]]()
        if name := self.architecture.modules.layer_scale:
            common[name] = (1,)
        if self.mixture and (beside := self._beside):
            common |= {beside.router_scale: (self.hidden,), beside.expert_scales: (self.mixture.experts,)}
        layers = [common | mixer.parameters() for mixer in self.mixers]
        found = {in_layer(n, name): shape for n, shapes in enumerate(layers) for name, shape in shapes.items()}
        if self.layer_embedding:
            found[LAYER_EMBEDDING.norm_weight] = (self.layer_embedding,)
        return found


def in_layer(layer: int, module: str) -> str:
    return f"model.layers.{layer}.{module}"


def layer_of(module: str) -> int:
    """The number of a module's layer. What lies outside the layers counts as the first one's."""
    return int(module.split(".")[2]) if module.startswith("model.layers.") else 0


def is_expert(module: str) -> bool:
    """Whether the module belongs to an expert that a router picks."""
    return ".experts." in module


def text_only(name: str) -> str | None:
    """A tensor's name as a model for text alone has it, or None if that has no use for it."""
    # transformers has saved both `language_model.model.layers` and `model.language_model.layers`.
    return None if _NOT_FOR_TEXT.match(name) else name.replace("language_model.", "")


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    return parse_config(read_json(path), path)


def parse_config(content: dict[str, Any], path: Path) -> ModelConfig:
    """`content` has the keys of a config.json, and errors name `path`."""
    if (architecture := native_architecture(content)) is None:
        refused = f"{path}: the architecture {brief(architecture_of(content))} is not supported by the native runtime"
        if part := lacking_part(content):
            raise ModelError(f"{refused}, which lacks {part}. Its GGUF file may run with runtime='llamacpp'.")
        raise ModelError(f"{refused}, which knows {', '.join(ARCHITECTURES)}. On CUDA, runtime='exllamav2' knows more.")
    content = language_model(content)
    check_causal(content, path)
    if "num_local_experts" in content:  # Mixtral's name, and since transformers 5 also Qwen3's
        content = content | {"num_experts": content["num_local_experts"]}
    content = with_defaults(content, architecture)
    file = validated(CommonKeys, content, path)
    rare = validated(RareKeys, {key: content[key] for key in architecture.defaults}, path)
    key = _ACTIVATION_KEYS[architecture.activation]
    activation = content.get(key, architecture.activation)
    if ("silu" if activation == "swish" else activation) != architecture.activation:
        raise ModelError(f"{path}: {key}={brief(activation)}: should be {architecture.activation!r}")
    mixers = read_mixers(architecture, file, rare, path)
    rope, local_rope = read_ropes(architecture, content, *_head_sizes(mixers, path), path)
    if local_rope and not file.sliding_window:
        raise ModelError(f"{path}: sliding_window=None: {architecture.name} needs a window for its local layers")
    if rare.hidden_size_per_layer_input and (rows := rare.vocab_size_per_layer_input) != file.vocab_size:
        raise ModelError(f"{path}: vocab_size_per_layer_input={rows}: should be the vocab_size, {file.vocab_size}")
    wide = rare.num_kv_shared_layers if rare.use_double_wide_mlp else 0
    return ModelConfig(
        architecture=architecture,
        vocabulary=file.vocab_size,
        hidden=file.hidden_size,
        inner=file.intermediate_size,
        eps=file.rms_norm_eps,
        tied=file.tie_word_embeddings,
        mixers=mixers,
        rope=rope,
        local_rope=local_rope,
        logit_cap=rare.final_logit_softcapping,
        mixture=read_mixture(file, rare, path),
        wide_layers=range(len(mixers) - wide, len(mixers)),
        layer_embedding=rare.hidden_size_per_layer_input,
    )


def _head_sizes(mixers: Sequence[MixerConfig], path: Path) -> tuple[int, int]:
    """That of the layers with no window, and that of those with one. Each kind has one RoPE."""
    layers = [mixer for mixer in mixers if isinstance(mixer, AttentionConfig)]
    sizes = {layer.window is None: layer.head_dim for layer in layers}
    if any(layer.head_dim != sizes[layer.window is None] for layer in layers):
        raise ModelError(f"{path}: per_layer_config gives several head sizes to one kind of layer; it should give one")
    return sizes.get(True, layers[0].head_dim), sizes.get(False, layers[0].head_dim)


def language_model(content: dict[str, Any]) -> dict[str, Any]:
    """The part of a multimodal config that describes its language model, and any other config whole."""
    inner = content.get("text_config")
    if not isinstance(inner, dict) or (architecture_of(content) in ARCHITECTURES and "hidden_size" in content):
        return content
    # Either level may tie the head, and Mistral 3's outer level does unless it says otherwise.
    tied = content.get("tie_word_embeddings", True if architecture_of(content).startswith("Mistral3") else None)
    return inner if tied is None else inner | {"tie_word_embeddings": tied or inner.get("tie_word_embeddings", False)}


def check_causal(content: dict[str, Any], path: Path) -> None:
    for key, causal in (("is_causal", [True]), ("use_bidirectional_attention", [False, "vision"])):
        if content.get(key) not in (None, *causal):
            raise ModelError(f"{path}: {key}={brief(content[key])}: only a causal model can generate text")


def with_defaults(content: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    given = {key: value for key, value in content.items() if value is not None or key in _MEANINGFUL_NULLS}
    if "max_sequence_length" in given:  # the name that the first conversions of Llama used
        given.setdefault("max_position_embeddings", given["max_sequence_length"])
    return {**architecture.defaults, **given}
