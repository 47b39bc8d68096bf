"""The part of a layer that mixes tokens: its shape, its tensors, and the state that it keeps between steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from cogmill.errors import ModelError
from cogmill.formats.config.architectures import Architecture, DeltaNetModules, Modules
from cogmill.formats.config.keys import CommonKeys, LayerKeys, RareKeys

LARGEST_HEAD = 512


class Pages(NamedTuple):
    """Keys and values for each token, or for those within `window` of the last."""

    kv_heads: int
    head_dim: int
    window: int | None


class SharedPages(NamedTuple):
    """No state of its own, but an earlier layer's."""

    layer: int


class Slot(NamedTuple):
    """The same amount for each sequence, however long."""

    shape: "DeltaNetConfig"


@dataclass(frozen=True)
class AttentionConfig:
    modules: Modules
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    cap: float | None = None  # a soft cap c turns x into c tanh(x / c)
    gated: bool = False
    keys_are_values: bool = False  # before their norm and rotation, so there is no value projection
    source: int | None = None  # the layer whose keys and values it reads, if it has none

    @property
    def state(self) -> Pages | SharedPages:
        return Pages(self.kv_heads, self.head_dim, self.window) if self.source is None else SharedPages(self.source)

    @property
    def qkv(self) -> tuple[str, ...]:
        """Those of the three projections that it has."""
        if self.source is not None:
            return self.modules.qkv[:1]
        return self.modules.qkv[:2] if self.keys_are_values else self.modules.qkv

    @property
    def widest(self) -> int:
        """The most activations that a row has in it."""
        return (4 if self.gated else 3) * self.heads * self.head_dim

    def projections(self, hidden: int) -> dict[str, tuple[int, int]]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = 2 * queries if self.gated else queries, keys, keys
        inputs = {name: (hidden, width) for name, width in zip(self.qkv, widths, strict=False)}
        return inputs | {self.modules.out: (queries, hidden)}

    def norms(self) -> dict[str, int]:
        return dict.fromkeys(self.modules.qk_norms[: len(self.qkv)], self.head_dim)

    def parameters(self) -> dict[str, tuple[int, ...]]:
        return {self.modules.sinks: (self.heads,)} if self.modules.sinks else {}


@dataclass(frozen=True)
class DeltaNetConfig:
    modules: DeltaNetModules
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def state(self) -> Slot:
        return Slot(self)

    @property
    def group(self) -> int:
        """The consecutive value heads that a key head serves."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def widest(self) -> int:
        return 2 * self.channels + 3 * self.value_heads * self.value_dim

    def projections(self, hidden: int) -> dict[str, tuple[int, int]]:
        modules, values = self.modules, self.value_heads * self.value_dim
        widths = self.channels, values, self.value_heads, self.value_heads
        inputs = {name: (hidden, n) for name, n in zip([*modules.qkv_and_z, *modules.b_and_a], widths, strict=True)}
        return inputs | {modules.out: (values, hidden)}

    def fused(self) -> dict[str, dict[str, Tensor]]:
        """The matrices that may stand for two projections, whose outputs then alternate by key head."""
        modules, values = self.modules, self.group * self.value_dim
        if not modules.fused:
            return {}
        q, k, v, z = outputs_by_kind(self.key_heads, [self.key_dim, self.key_dim, values, values])
        b, a = outputs_by_kind(self.key_heads, [self.group, self.group])
        return {
            modules.fused[0]: dict(zip(modules.qkv_and_z, [torch.cat([q, k, v]), z], strict=True)),
            modules.fused[1]: dict(zip(modules.b_and_a, [b, a], strict=True)),
        }

    def norms(self) -> dict[str, int]:
        """It has one, but that is among its parameters, since it is stored with no offset."""
        return {}

    def parameters(self) -> dict[str, tuple[int, ...]]:
        return {
            self.modules.convolution: (self.channels, 1, self.taps),
            self.modules.log_rate: (self.value_heads,),
            self.modules.shift: (self.value_heads,),
            self.modules.norm_weight: (self.value_dim,),
        }


MixerConfig: TypeAlias = AttentionConfig | DeltaNetConfig


def outputs_by_kind(heads: int, widths: Sequence[int]) -> list[Tensor]:
    """Where each head in turn has outputs of several kinds, of these widths: the indices of all those of each kind."""
    by_head = torch.arange(heads * sum(widths)).view(heads, -1)
    return [kind.flatten() for kind in by_head.split(list(widths), 1)]


def read_mixers(architecture: Architecture, file: CommonKeys, rare: RareKeys, path: Path) -> tuple[MixerConfig, ...]:
    """One for each layer."""
    count = file.num_hidden_layers
    if file.layer_types is not None and len(file.layer_types) != count:
        raise ModelError(f"{path}: layer_types has {len(file.layer_types)} entries for {count} layers")
    windows = list(_windows(architecture, file, rare.sliding_window_pattern, path))
    if architecture.ends_global:
        windows[-1] = None
    attention = _with_shared_pages(
        [_attention(architecture, file, rare, n, windows[n], path) for n in range(count)], rare, path
    )
    if file.layer_types is None:
        recurrent = {n for n in range(count) if (n + 1) % rare.full_attention_interval}
    else:
        recurrent = {n for n, kind in enumerate(file.layer_types) if kind == "linear_attention"}
    if len(recurrent) == count:
        raise ModelError(f"{path}: all {count} layers are linear_attention; at least one should be full_attention")
    return tuple(_delta_net(architecture, rare, path) if n in recurrent else attention[n] for n in range(count))


def _attention(
    architecture: Architecture, file: CommonKeys, rare: RareKeys, layer: int, window: int | None, path: Path
) -> AttentionConfig:
    own = LayerKeys()
    if rare.per_layer_config is not None:
        own = rare.per_layer_config.get(layer, own)
    elif window is None:
        global_kv_heads = rare.num_global_key_value_heads if rare.attention_k_eq_v else None
        own = LayerKeys(head_dim=rare.global_head_dim, num_key_value_heads=global_kv_heads)
    heads = file.num_attention_heads
    kv_heads = own.num_key_value_heads or file.num_key_value_heads or heads
    head_dim = own.head_dim or file.head_dim or file.hidden_size // heads
    if heads % kv_heads:
        raise ModelError(f"{path}: {heads} attention heads cannot be shared evenly by {kv_heads} key-value heads")
    if head_dim % 2 or not 4 <= head_dim <= LARGEST_HEAD:
        raise ModelError(f"{path}: the head size is {head_dim}; it should be even and between 4 and {LARGEST_HEAD}")
    return AttentionConfig(
        architecture.modules,
        heads,
        kv_heads,
        head_dim,
        scale=architecture.attention_scale or (rare.query_pre_attn_scalar or head_dim) ** -0.5,
        window=window,
        cap=rare.attn_logit_softcapping,
        gated=architecture.gates_attention,
        keys_are_values=rare.attention_k_eq_v and window is None,
    )


def _with_shared_pages(layers: list[AttentionConfig], rare: RareKeys, path: Path) -> list[AttentionConfig]:
    """The last layers may read the keys and values of the last one before them that has the same shape and window."""
    first = max(0, len(layers) - rare.num_kv_shared_layers)
    sources = {layer.state: n for n, layer in enumerate(layers[:first])}
    if any(layer.state not in sources for layer in layers[first:]):
        raise ModelError(
            f"{path}: num_kv_shared_layers={rare.num_kv_shared_layers} leaves a layer with none of its kind to read"
        )
    return layers[:first] + [replace(layer, source=sources[layer.state]) for layer in layers[first:]]


def _delta_net(architecture: Architecture, rare: RareKeys, path: Path) -> DeltaNetConfig:
    key_heads, value_heads = rare.linear_num_key_heads, rare.linear_num_value_heads
    if (modules := architecture.modules.delta_net) is None:
        raise ModelError(f"{path}: layer_types has linear_attention, which the {architecture.name} architecture lacks")
    if value_heads % key_heads:
        raise ModelError(f"{path}: {value_heads} linear value heads cannot be shared evenly by {key_heads} key heads")
    sizes = rare.linear_key_head_dim, rare.linear_value_head_dim, rare.linear_conv_kernel_dim
    return DeltaNetConfig(modules, key_heads, value_heads, *sizes)


def _windows(architecture: Architecture, file: CommonKeys, period: int, path: Path) -> tuple[int | None, ...]:
    layers = range(file.num_hidden_layers)
    if architecture.window == "never" or (architecture.needs_window_switch and not file.use_sliding_window):
        return (None,) * len(layers)
    if file.sliding_window == 0:
        raise ModelError(f"{path}: sliding_window=0: should be above 0, or null")
    if file.layer_types is None:
        sliding = {
            "always": layers,
            "late": layers[max(0, file.max_window_layers) :],
            "early and even": layers[: max(0, file.max_window_layers) : 2],
            "periodic": [n for n in layers if (n + 1) % period],
        }[architecture.window]
        return tuple(file.sliding_window if n in sliding else None for n in layers)
    return tuple(file.sliding_window if kind == "sliding_attention" else None for kind in file.layer_types)
