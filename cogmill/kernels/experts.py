"""How the experts of a mixture lie in memory.

The same matrix of every expert goes into one stack, so a single launch serves whichever experts a step picks. Matrices
that differ in format, width or padding go into separate stacks. Each expert has an input order of its own, so inputs
are gathered for it when the step runs.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cogmill.formats.config.architectures import Activation
from cogmill.formats.config.keys import Clamp
from cogmill.formats.quantized import Matrix, device_of, padded_outputs, shape_of
from cogmill.kernels.layout import Prepared, WeightLayout, can_join, padded, permutation_of


@dataclass(frozen=True)
class Router:
    """A row takes the `top_k` experts of largest logit, ties going to the first, each weighted by its softmax."""

    top_k: int
    normalize: bool  # the softmax is over the chosen experts alone
    shared_column: int | None = None  # where the router's product has the logit of a shared expert's gate
    scales: Tensor | None = None  # float32 [experts]: a factor on each one's weight


@dataclass(frozen=True)
class Stack:
    weight: Any  # packed; the matrix at place p has the outputs from p * columns
    places: Tensor  # int32 [experts]: -1 for those that are in another stack
    gather: Tensor | None  # int32 [places, K']: each matrix's `Permutation.gather`
    first: int  # the column of the product at which each matrix's outputs start
    columns: int


@dataclass(frozen=True)
class Product:
    """One product of every expert. For each expert, the stacks that hold it cover the columns once."""

    stacks: Sequence[Stack]
    inputs: int
    columns: int
    bias: Tensor | None = None  # float32 [experts, columns]


@dataclass(frozen=True)
class Experts:
    gate_up: Product  # up starts at half the columns
    down: Product
    activation: Activation = "silu"
    clamp: Clamp | None = None  # which takes the activation's place

    @property
    def count(self) -> int:
        return len(self.down.stacks[0].places)


def stack_experts(layout: WeightLayout, experts: Iterable[tuple[Matrix, Matrix, Matrix]]) -> Experts:
    """From each expert's gate, up and down. Each is packed before the next is asked for."""
    gate_up, down = _Stacker(layout), _Stacker(layout)
    for matrices in experts:
        gate_up.add(matrices[:2])
        down.add(matrices[2:])
        del matrices
    return Experts(gate_up.product(), down.product())


class _Stacker:
    def __init__(self, layout: WeightLayout) -> None:
        self._layout, self._count, self._inputs, self._columns = layout, 0, 0, 0
        # By first column, columns and kind: each member's expert, packed weight and input order.
        self._members: dict[tuple[int, int, Hashable], list[tuple[int, object, Tensor | None]]] = defaultdict(list)

    def add(self, matrices: Sequence[Matrix]) -> None:
        self._inputs, outputs = shape_of(matrices[0])
        width = padded(outputs, self._layout.column_multiple)
        self._columns, self._device = len(matrices) * width, device_of(matrices[0])
        parts = [self._layout.prepare(padded_outputs(matrix, width)) for matrix in matrices]
        for n, group in enumerate([parts] if can_join(parts) else [[part] for part in parts]):
            permutation = permutation_of(group[0])
            member = self._count, self._layout.pack(group), permutation.gather if permutation else None
            self._members[n * width, len(group) * width, tuple(map(_kind, group))].append(member)
        self._count += 1

    def product(self) -> Product:
        stacks = []
        for key in list(self._members):
            experts, weights, gathers = zip(*self._members.pop(key), strict=True)
            places = torch.full((self._count,), -1, dtype=torch.int32)
            places[list(experts)] = torch.arange(len(experts), dtype=torch.int32)
            gather = None if gathers[0] is None else torch.stack(gathers)
            stacks.append(Stack(self._layout.stack(weights), places.to(self._device), gather, *key[:2]))
        return Product(stacks, self._inputs, self._columns)


def _kind(part: Prepared) -> Hashable:
    """What the matrices of one stack have in common."""
    return part.dtype if isinstance(part, Tensor) else (part.kind, part.permutation is None)
