"""The operations that a backend provides, and the records that they take.

Every implementation keeps three rules:

- A row's result depends on that row alone, to the last bit. Sums run in an order fixed by the card and the matrix.
- Products come back as float32 planes [splits, rows, columns]. Whoever reads them adds the planes, in order.
- Whoever writes a matrix's input writes it in that matrix's `Permutation`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, get_args

import torch
from torch import Tensor

from cogmill.formats.config.architectures import Activation
from cogmill.kernels.delta_net import DeltaRows, DeltaRule, DeltaState
from cogmill.kernels.experts import Experts, Router
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.sampler_state import SamplerState

PackedWeight: TypeAlias = Any  # what a backend's `pack` makes, and only its own `multiply` reads
# A step launches the adapters' kernels only at the kinds of site that its adapters change.
SiteKind: TypeAlias = Literal[
    "qkv", "out", "delta_net", "gate_up", "down", "router", "experts", "layer_embedding", "head"
]
SiteKinds: TypeAlias = frozenset[SiteKind]
Weighing: TypeAlias = Literal["sigmoid", "gelu_pytorch_tanh"]


class Multiply(Protocol):
    def __call__(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        """Planes that add up to `x @ weight.T + bias`."""


class Embed(Protocol):
    def __call__(self, weight: PackedWeight, tokens: Tensor, width: int) -> Tensor:
        """The rows of a packed embedding for int32 `tokens`, as float32 [tokens, width].

        The embedding is laid out as a product's weight, so that a tied head shares it.
        """


@dataclass(frozen=True)
class LoraSite:
    """A product that adapters can change. It has up to three parts (q, k, v)."""

    index: int  # in each adapter's directory: see lora_layout.py
    starts: tuple[int, ...]  # the first column of each part
    experts: int = 0  # how many have this product, if it is a mixture's

    def boundaries(self, columns: int) -> tuple[int, ...]:
        """Where the second and the third part start. One that is missing starts past the last column."""
        return (*self.starts[1:], columns, columns)[:2]


@dataclass(frozen=True)
class LoraRows:
    adapters: Tensor  # int32 [rows]: whose embedding, head and norms a row takes; 0 is the base's
    places: Tensor  # int32 [rows]: where its adapter lies in the pool, or 0
    scales: Tensor  # float32 [rows]
    pool: Tensor  # uint8
    rank: int  # a multiple of 64 that no adapter is above
    kinds: SiteKinds = frozenset(get_args(SiteKind))  # of the sites that these rows' adapters change


class AddLora(Protocol):
    def __call__(self, product: Callable[[], Tensor], x: Tensor, site: LoraSite, rows: LoraRows) -> Tensor:
        """The planes of the base's `product`, with `row's scale * (u + dora * (u + y) + bias)` added to the first.

        u is `adapter's scale * b a x`, and y the sum of the planes. The product comes as a function, so that a backend
        can run it beside `a x`.
        """


class AddExpertLora(Protocol):
    def __call__(
        self, product: Callable[[], Tensor], x: Tensor, site: LoraSite, rows: LoraRows, chosen: Tensor
    ) -> Tensor:
        """`add_lora` for a product of the experts in `chosen`, which is int32 [rows, top_k].

        The planes have a row for each choice. So has `x`, or else one for each of `rows`, and it is in natural order.
        """


@dataclass(frozen=True)
class ExpertAdapters:
    """What a mixture needs to add its rows' adapters to its two products."""

    add: AddExpertLora
    gate_up: LoraSite
    down: LoraSite
    rows: LoraRows


class AddNorm(Protocol):
    def __call__(
        self,
        residual: Tensor,
        planes: Tensor | None,
        weight: Tensor | None,
        adapters: Tensor | None,
        eps: float,
        permutation: Permutation | None,
        dtype: torch.dtype,
        update_weight: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Add `planes` to `residual` in place, and return its RMSNorm, or with no `weight` a copy.

        The residual [rows, hidden] stays in float32: real models take it far beyond what float16 holds. `weight` is
        [1, hidden], or has a row for each adapter after the base's, chosen by `adapters`. With `update_weight`, which
        is laid out likewise, the sum of the planes goes through an RMSNorm of its own before it is added. The sum of
        the residual and the planes is multiplied by `scale`.
        """


class Gate(Protocol):
    def __call__(self, planes: Tensor, width: int, dtype: torch.dtype, activation: Activation = "silu") -> Tensor:
        """activation(gate) * up, [rows, width]. Each is the start of one half of the columns."""


class Weigh(Protocol):
    def __call__(
        self, x: Tensor, planes: Tensor, column: int, permutation: Permutation | None, weighing: Weighing
    ) -> Tensor:
        """`x` times a function of the planes from `column` on. They are in natural order, and `x` is permuted."""


class MultiplyAndGate(Protocol):
    def __call__(
        self, x: Tensor, weight: PackedWeight, bias: Tensor | None, width: int, activation: Activation
    ) -> Tensor:
        """The very bits of `gate` after `multiply`, in the type of `x`."""


class Mix(Protocol):
    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        router: Router,
        experts: Experts,
        shared: Tensor | None,
        adapters: ExpertAdapters | None = None,
    ) -> Tensor:
        """Planes that add up to the weighted outputs of each row's experts, taken from its first choice to its last.

        `x` is in natural order, and `logits` are the planes of the router's product. `shared` are those of a shared
        expert, which come last, times the sigmoid of the logit in `router.shared_column`.
        """


@dataclass(frozen=True)
class Heads:
    queries: int  # how many query heads
    key_column: int  # where k and v start in the product; q starts at 0
    value_column: int
    norm_weight: Tensor | None  # float32 [2, head_dim]: an RMSNorm on each query head, and one on each key head
    eps: float
    # float32 [KV heads, head_dim], taken off the rotated keys of an 8-bit cache. That moves all of a query's scores
    # alike, and so changes no weight.
    key_offset: Tensor | None = None
    normalizes_values: bool = False  # by an RMSNorm with no weight
    writes_cache: bool = True  # or else the product has queries alone, and another layer's cache is read


class Rotate(Protocol):
    def __call__(
        self, planes: Tensor, heads: Heads, cos_sin: Tensor, slots: Tensor, cache: KVCache, scales: Tensor | None = None
    ) -> Tensor:
        """Queries [rows, heads, head_dim] from the q, k and v product. The keys and values go to the cache's `slots`.

        `cos_sin` is float32 [rows, 2, pairs]. Channel i pairs with i + pairs, and those past them all stay as they are.
        `scales` is float32 [rows], a factor on each row's queries.
        """


class RunDeltaNet(Protocol):
    def __call__(
        self,
        planes: Tensor,
        gates: Tensor,
        rule: DeltaRule,
        rows: DeltaRows,
        state: DeltaState,
        permutation: Permutation | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """[rows, value heads * value_dim], from the product of q, k, v and z, and that of b and a. The state moves on.

        q, k and v pass a causal convolution and SiLU, and each head of q and k is scaled to length 1, and q then by
        key_dim^-0.5. What a head reads from its matrix passes an RMSNorm, and is multiplied by SiLU(z).
        """


@dataclass(frozen=True)
class Ops:
    """A layer's operations for one kind of step.

    Prefill's may round differently from decode's, so a step takes its set by the kind of its tokens, and never by how
    many there are.
    """

    multiply: Multiply
    add_lora: AddLora
    add_expert_lora: AddExpertLora
    add_norm: AddNorm
    gate: Gate
    rotate: Rotate
    mix: Mix
    embed: Embed
    weigh: Weigh
    delta_net: RunDeltaNet
    multiply_and_gate: MultiplyAndGate | None = None  # only where that is faster than the two apart


@dataclass(frozen=True)
class Scoring:
    """How a layer's queries weigh its keys."""

    scale: float  # on their products
    window: int | None = None  # a query sees so many tokens, up to and including its own, or all of them
    cap: float | None = None  # turns a scaled product x into cap * tanh(x / cap)
    sinks: Tensor | None = None  # float32 [heads]: a further score in each softmax, which has no value


class Attention(Protocol):
    """Made once a step, and called once a layer."""

    def __call__(self, queries: Tensor, cache: KVCache, scoring: Scoring, permutation: Permutation | None) -> Tensor:
        """[rows, heads * head_dim]."""


@dataclass(frozen=True)
class Span:
    """Consecutive rows that hold the positions `start` to `stop` of one prompt. `start` begins a page."""

    start: int
    stop: int
    pages: Sequence[int]


class MakePrefillAttention(Protocol):
    def __call__(self, spans: Sequence[Span], device: torch.device) -> Attention:
        """The rows are the given spans, one after another."""


class MakeDecodeAttention(Protocol):
    def __call__(self, positions: Tensor, table: Tensor) -> Attention:
        """One query a row. `positions` is int32 [rows], and `table` int32 [rows, pages]."""


class Draw(Protocol):
    def __call__(
        self,
        logits: Tensor,
        state: SamplerState,
        seq_ids: Tensor,
        positions: Tensor,
        depths: Tensor,
        masks: Tensor | None = None,
    ) -> Tensor:
        """int32 [rows]: the token for each of `positions`, or FAILED. A row whose seq_id is -1 is skipped.

        A row draws as if the first `depth` of its sequence's drafts were in the history. No state changes.
        `masks` is int32 [rows, vocabulary / 32], with a bit for each token that a row may draw. It takes the place of
        the state's `min_position`.
        """


class Commit(Protocol):
    def __call__(self, tokens: Tensor, state: SamplerState, seq_ids: Tensor, positions: Tensor, depths: Tensor) -> None:
        """Add tokens to the history. A sequence's rows lie together, and count for as long as its drafts were drawn."""


class DrawAndCommit(Protocol):
    def __call__(self, logits: Tensor, state: SamplerState, seq_ids: Tensor, positions: Tensor) -> Tensor:
        """Both, for a step with no drafts, which keeps every draw. On a GPU it saves a launch."""


@dataclass(frozen=True)
class SamplerOps:
    draw: Draw
    commit: Commit
    draw_and_commit: DrawAndCommit
