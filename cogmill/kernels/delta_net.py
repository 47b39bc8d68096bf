"""The gated delta net's weights and state.

Each value head of a sequence has a matrix S. A token fades it, S <- decay * S, writes to it,
S <- S + strength * (v - S k) k', and reads S q. Tokens are taken one by one in every kind of step, so the bits of a
state do not depend on where its sequence was cut into steps.

A draft may be rejected, so it never reaches the stored matrix. Its inputs wait in a ring, and the sequence's next step
first takes in those that lie before its own position, which are the accepted ones.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cogmill.formats.config.mixers import DeltaNetConfig

UNIT_EPS = 1e-6  # inside the root, where queries and keys are scaled to length 1


@dataclass(frozen=True)
class DeltaRule:
    """A layer's small weights, in float32. The first product has q, k and v from column 0, and the second has b."""

    shape: DeltaNetConfig
    z_column: int  # in the first product
    a_column: int  # in the second
    convolution: Tensor  # [taps, channels]: the last tap is for the token itself
    rate: Tensor  # [value heads]: the decay is exp(-rate * softplus(a + shift)), and the strength sigmoid(b)
    shift: Tensor  # [value heads]
    norm_weight: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True)
class DeltaRows:
    """int32 [rows] each. A sequence's rows lie together, in order, with its drafts last."""

    slots: Tensor  # in the state; -1 for padding, whose result is zero
    positions: Tensor  # a sequence that begins at 0 ignores what its slot held
    depths: Tensor  # n for the nth draft, else 0


@dataclass(frozen=True)
class DeltaState:
    """One layer's, with a slot for each sequence. The rings hold position p at p modulo their length."""

    matrices: Tensor  # float32 [slots, value heads, value_dim, key_dim]
    lengths: Tensor  # int32 [slots]: the tokens that the matrices have taken in
    inputs: Tensor  # float32 [slots, ring, channels]: q, k and v before the convolution
    prepared: Tensor  # float32 [slots, ring, channels + 2 * value heads]: after it, and then the decays and strengths

    @classmethod
    def allocate(cls, shape: DeltaNetConfig, slots: int, drafts: int, device: torch.device) -> Self:
        """`drafts` is the most that a sequence has in a step."""
        ring = shape.taps - 1 + drafts
        return cls(
            torch.empty(slots, shape.value_heads, shape.value_dim, shape.key_dim, device=device),
            torch.zeros(slots, dtype=torch.int32, device=device),
            torch.empty(slots, ring, shape.channels, device=device),
            torch.empty(slots, ring, shape.channels + 2 * shape.value_heads, device=device),
        )

    @property
    def ring(self) -> int:
        return self.inputs.shape[1]

    @property
    def bytes_per_slot(self) -> int:
        return sum(tensor[0].nbytes for tensor in vars(self).values())

    def copy(self, source: int, target: int) -> None:
        """From one slot to another, at a point where no draft waits."""
        for tensor in (self.matrices, self.lengths, self.inputs):
            tensor[target].copy_(tensor[source])

    def clear(self, slots: range) -> None:
        for tensor in vars(self).values():
            tensor[slots.start : slots.stop].zero_()
