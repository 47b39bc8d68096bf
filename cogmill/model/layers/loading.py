"""From a checkpoint's tensors to a model's layers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.adapters.pack import Target
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config.architectures import BesideModules, ExpertModules
from cogmill.formats.config.keys import MixtureConfig
from cogmill.formats.config.mixers import AttentionConfig, DeltaNetConfig, outputs_by_kind
from cogmill.formats.config.model import LAYER_EMBEDDING, in_layer
from cogmill.formats.peft.adapter import Adapter
from cogmill.formats.quantized import Matrix, dense
from cogmill.kernels.backend import Backend
from cogmill.kernels.delta_net import DeltaRule
from cogmill.kernels.experts import Product, Router, stack_experts
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Heads, LoraSite, Scoring, SiteKind
from cogmill.model.layers.embeddings import GatedEmbedding
from cogmill.model.layers.experts import ExpertsBesideMLP, Mixture
from cogmill.model.layers.layer import MLP, Block, FeedForward, Layer, Norm
from cogmill.model.layers.linear import Linear, Projection, Site
from cogmill.model.layers.mixers import DeltaNet, SelfAttention
from cogmill.model.layers.rope import steady_channels


class _Ending(NamedTuple):
    """What happens to a block's update as the next norm takes it in."""

    norm_weight: Tensor | None = None
    scale: float | None = None


class LayerReader:
    """It is asked for the parts in the order in which they run, since each norm also ends the block before it."""

    def __init__(self, checkpoint: Checkpoint, adapters: Sequence[Adapter], backend: Backend) -> None:
        self._checkpoint, self._config, self._adapters, self._backend = checkpoint, checkpoint.config, adapters, backend
        self._modules = checkpoint.config.architecture.modules
        self.replace_norms: set[int] = set()
        self.targets: dict[str, Target] = {}
        self.linears: list[Linear] = []
        self._sites = count(1)  # the head is site 0
        self._ending = _Ending()

    def layer(self, n: int) -> Layer:
        modules, shape = self._modules, self._config.mixers[n]
        mixer = self._attention(n, shape) if isinstance(shape, AttentionConfig) else self._delta_net(n, shape)
        mixer_norm = self.next_norm(in_layer(n, modules.attention_norm), mixer.permutation)
        self._end_with(n, modules.post_norms[:1])
        blocks = [self._feed_forward(n)]
        self._end_with(n, modules.post_norms[1:])
        if self._config.layer_embedding:
            blocks.append(self._gated_embedding(n))
            self._end_with(n, [LAYER_EMBEDDING.output_norm])
        if modules.layer_scale:
            self._ending = self._ending._replace(scale=float(self.parameter(in_layer(n, modules.layer_scale))))
        return Layer(mixer_norm, mixer, blocks)

    def next_norm(self, module: str | None, permutation: Permutation | None) -> Norm:
        weight = None if module is None else self._norm_weight(module)
        return Norm(weight, self._config.eps, permutation, self._backend.dtype, *self._ending)

    def handover(self) -> Norm:
        """One that only ends the last block, which leaves the next norm nothing to take in."""
        norm, self._ending = self.next_norm(None, None), _Ending()
        return norm

    def parameter(self, name: str) -> Tensor:
        return self._checkpoint.tensors.read(name).to(self._backend.device, torch.float32, copy=True)

    def linear(
        self,
        kind: SiteKind,
        modules: Sequence[str],
        parts: Sequence[Projection] = (),
        *,
        outputs: Permutation | None = None,
        inputs: Permutation | None = None,
    ) -> Linear:
        """One that adapters may change. Without `parts`, it is made of the modules as they are stored."""
        site = Site(next(self._sites), kind)
        linear = Linear(self._backend, parts or self._projections(modules), outputs, site, inputs)
        self.linears.append(linear)
        self.targets |= zip(modules, linear.targets, strict=True)
        return linear

    def _end_with(self, n: int, norms: Sequence[str]) -> None:
        """`norms` has one or none."""
        self._ending = _Ending(self._norm_weight(in_layer(n, norms[0])) if norms else None)

    def _attention(self, n: int, shape: AttentionConfig) -> SelfAttention:
        names, queries = _in_layer(n, shape.qkv), shape.heads * shape.head_dim
        parts = self._projections(names)
        if shape.gated:
            parts[0] = replace(parts[0], order=torch.cat(outputs_by_kind(shape.heads, [shape.head_dim] * 2)))
        qkv, out = self.linear("qkv", names, parts), self.linear("out", _in_layer(n, [shape.modules.out]))
        qk_norms = [self._norm_weight(in_layer(n, module)) for module in shape.norms()]
        heads = Heads(
            shape.heads,
            key_column=qkv.starts[1] if shape.source is None else 0,
            value_column=qkv.starts[-1],
            norm_weight=torch.cat(qk_norms) if qk_norms else None,
            eps=self._config.eps,
            key_offset=self._key_offset(n, shape),
            normalizes_values=self._config.architecture.normalizes_values,
            writes_cache=shape.source is None,
        )
        sinks = self.parameter(in_layer(n, shape.modules.sinks)) if shape.modules.sinks else None
        scoring = Scoring(shape.scale, shape.window, shape.cap, sinks)
        return SelfAttention(qkv, heads, scoring, out, queries if shape.gated else None)

    def _key_offset(self, n: int, shape: AttentionConfig) -> Tensor | None:
        """The part of the keys' bias that all positions share. Qwen2's is so large that it would use up 8 bits."""
        bias = self._checkpoint.bias(in_layer(n, shape.modules.qkv[1]))
        if bias is None or shape.modules.qk_norms or shape.cap or shape.modules.sinks:
            return None
        steady = steady_channels(self._config.rope, shape.head_dim)
        return (bias.view(shape.kv_heads, -1) * steady).to(self._backend.device)

    def _delta_net(self, n: int, shape: DeltaNetConfig) -> DeltaNet:
        modules = shape.modules
        qkv_and_z, narrow_names = (
            self.linear("delta_net", _in_layer(n, modules.qkv_and_z)),
            _in_layer(n, modules.b_and_a),
        )
        # These are far below a tile, so they lose nothing as plain matrices, which take their inputs in any order.
        narrow = [replace(part, matrix=dense(part.matrix)) for part in self._projections(narrow_names)]
        b_and_a = self.linear("delta_net", narrow_names, narrow, inputs=qkv_and_z.permutation)
        rule = DeltaRule(
            shape,
            z_column=qkv_and_z.starts[1],
            a_column=b_and_a.starts[1],
            convolution=self.parameter(in_layer(n, modules.convolution))[:, 0].T.contiguous(),
            rate=self.parameter(in_layer(n, modules.log_rate)).exp(),
            shift=self.parameter(in_layer(n, modules.shift)),
            norm_weight=self.parameter(in_layer(n, modules.norm_weight)),
            eps=self._config.eps,
        )
        return DeltaNet(qkv_and_z, b_and_a, rule, self.linear("delta_net", _in_layer(n, [modules.out])))

    def _feed_forward(self, n: int) -> Block:
        modules, mixture, norm = self._modules, self._config.mixture, in_layer(n, self._modules.mlp_norm)
        names = modules.experts if self._config.has_experts(n) else None
        if names and mixture and not names.beside:
            return FeedForward(self.next_norm(norm, None), self._mixture(n, names, mixture))
        mlp = self._mlp(_in_layer(n, [*modules.gate_up, modules.down]), self._config.mlp_width(n))
        block = FeedForward(self.next_norm(norm, mlp.permutation), mlp)
        if names and mixture and names.beside:
            return self._beside(n, block, self._mixture(n, names, mixture), names.beside)
        return block

    def _mlp(self, modules: Sequence[str], inner: int) -> MLP:
        down = self.linear("down", modules[2:])
        gate_up = self.linear("gate_up", modules[:2], outputs=down.permutation)
        width = inner if down.permutation is None else down.permutation.width
        return MLP(gate_up, width, down, self._config.architecture.activation)

    def _mixture(self, n: int, names: ExpertModules, shape: MixtureConfig) -> Mixture:
        each = [_in_layer(n, names.expert(e)) for e in range(shape.experts)]

        def expert(modules: Sequence[str]) -> tuple[Matrix, Matrix, Matrix]:
            gate, up, down = (self._checkpoint.matrix(name, self._backend.device) for name in modules)
            return gate, up, down

        experts = stack_experts(self._backend.layout, map(expert, each))
        experts = replace(
            experts,
            gate_up=self._with_biases(experts.gate_up, [modules[:2] for modules in each]),
            down=self._with_biases(experts.down, [modules[2:] for modules in each]),
            activation=self._config.architecture.activation,
            clamp=shape.clamp,
        )
        gate = self.linear("router", _in_layer(n, [names.router, *filter(None, [names.shared_gate])]))
        scales = self.parameter(in_layer(n, names.beside.expert_scales)) if names.beside else None
        router = Router(shape.top_k, shape.normalize, gate.starts[1] if names.shared else None, scales)
        shared = self._mlp(_in_layer(n, names.shared), shape.shared_inner) if names.shared else None
        gate_up = self._experts_site(experts.gate_up, [modules[:2] for modules in each])
        down = self._experts_site(experts.down, [modules[2:] for modules in each])
        return Mixture(gate, router, experts, shared, (gate_up, down))

    def _experts_site(self, product: Product, experts: Sequence[Sequence[str]]) -> LoraSite:
        site, width = next(self._sites), product.columns // len(experts[0])
        _, outputs = self._checkpoint.shapes[experts[0][0]]
        columns = functional.pad(torch.arange(outputs, dtype=torch.int32), (0, width - outputs))
        for expert, modules in enumerate(experts):
            for part, module in enumerate(modules):
                self.targets[module] = Target(
                    site, "experts", part, (product.inputs, width), None, columns, None, expert
                )
        return LoraSite(site, tuple(range(0, product.columns, width)), len(experts))

    def _with_biases(self, product: Product, experts: Sequence[Sequence[str]]) -> Product:
        biases = [self._checkpoint.bias(name) for modules in experts for name in modules]
        if all(bias is None for bias in biases):
            return product
        width = product.columns // len(experts[0])
        padded = [torch.zeros(width) if own is None else functional.pad(own, (0, width - len(own))) for own in biases]
        return replace(product, bias=torch.stack(padded).view(len(experts), -1).to(self._backend.device))

    def _beside(self, n: int, mlp: FeedForward, mixture: Mixture, names: BesideModules) -> ExpertsBesideMLP:
        eps, dtype = self._config.eps, self._backend.dtype
        router_weight = self.parameter(in_layer(n, names.router_scale))[None] * self._config.hidden**-0.5
        return ExpertsBesideMLP(
            mlp,
            mixture,
            router_norm=Norm(router_weight, eps, mixture.gate.permutation, dtype),
            experts_norm=Norm(self._norm_weight(in_layer(n, names.input_norm)), eps, None, dtype),
            add_mlp=Norm(None, eps, None, dtype, self._norm_weight(in_layer(n, names.mlp_output_norm))),
            add_experts=Norm(None, eps, None, dtype, self._norm_weight(in_layer(n, names.output_norm))),
        )

    def _gated_embedding(self, n: int) -> GatedEmbedding:
        gate = self.linear("layer_embedding", _in_layer(n, [LAYER_EMBEDDING.gate]))
        out = self.linear("layer_embedding", _in_layer(n, [LAYER_EMBEDDING.out]))
        return GatedEmbedding(n, self.next_norm(None, gate.permutation), gate, out)

    def _norm_weight(self, module: str) -> Tensor:
        """[1, width], or with a row for each adapter if any of them saved this norm."""
        base = self._checkpoint.weight(module).float()
        rows = [base if (own := adapter.read(module, "weight")) is None else own for adapter in self._adapters]
        changed = {n for n, row in enumerate(rows, 1) if not torch.equal(row, base)}
        self.replace_norms |= changed
        return torch.stack([base, *rows] if changed else [base]).to(self._backend.device)

    def _projections(self, modules: Sequence[str]) -> list[Projection]:
        checkpoint = self._checkpoint
        return [Projection(checkpoint.matrix(name, self._backend.device), checkpoint.bias(name)) for name in modules]


def _in_layer(layer: int, modules: Sequence[str]) -> list[str]:
    return [in_layer(layer, name) for name in modules]
