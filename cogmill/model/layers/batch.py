"""What every layer needs to know about a step."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from cogmill.kernels.delta_net import DeltaRows
from cogmill.kernels.ops import Attention, LoraRows, Ops


class Placement(NamedTuple):
    """How each row's keys are rotated, and where they go in the cache."""

    cos_sin: Tensor
    slots: Tensor


@dataclass(frozen=True)
class Batch:
    """One step's rows, each a token of some sequence, and the operations for their kind of step."""

    ops: Ops
    attention: Attention
    tokens: Tensor
    full: Placement  # in the layers that see every token
    windowed: Placement
    delta_rows: DeltaRows
    lora: LoraRows | None = None  # None when no row has an adapter
    query_scales: Tensor | None = None
    layer_embeddings: Tensor | None = None  # [layers, rows, width], in a model that has them
