"""Comparing a backend's operations with their references, on the calls that a model really makes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cogmill.kernels.backend import Backend
from cogmill.kernels.delta_net import DeltaRows, DeltaRule, DeltaState
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import ExpertAdapters, Heads, LoraRows, LoraSite
from cogmill.kernels.reference.common import total
from cogmill.kernels.sampler_state import SamplerState
from cogmill.kernels.tiles import Tiles
from cogmill.kernels.variants import ATTENTION, Operation, operations_of, references_for, with_operations

# Of a row's norm. Right kernels stay ten times closer in float16, and wrong ones are off by far more.
TOLERANCE = {torch.float16: 0.01, torch.bfloat16: 0.03}


@dataclass
class Verdict:
    """What a check found, by the name of an operation, such as `decode.multiply`, or of a feature."""

    wrong: dict[str, str] = field(default_factory=dict)  # how its result differs
    broken: dict[str, str] = field(default_factory=dict)  # the error with which it failed to compile or launch
    unsteady: dict[str, str] = field(default_factory=dict)  # it is right, but its bits depend on what else runs

    @property
    def faults(self) -> dict[str, str]:
        return self.wrong | self.broken

    @property
    def findings(self) -> dict[str, str]:
        return self.faults | self.unsteady

    def on(self, device: torch.device) -> "Verdict":
        """The same findings, each of which names the card."""
        kinds = self.wrong, self.broken, self.unsteady
        return Verdict(*({name: f"{device}: {how}" for name, how in found.items()} for found in kinds))

    def __or__(self, other: "Verdict") -> "Verdict":
        return Verdict(self.wrong | other.wrong, self.broken | other.broken, self.unsteady | other.unsteady)


class Comparison:
    """`backend` gives what the subject's would. On the way it notes each new kind of call, and may compare it."""

    def __init__(self, subject: Backend, *, compare: bool) -> None:
        self.calls: set[str] = set()
        self.verdict, self._compare, self._tolerance = Verdict(), compare, TOLERANCE[subject.dtype]
        references, watched = references_for(subject), dict[str, Operation]()
        for name, kernel in operations_of(subject).items():
            if name in ATTENTION:
                call = partial(self._call, name, _in_one_call(kernel), _in_one_call(references[name]))
                watched[name] = partial(partial, call)
            else:
                watched[name] = partial(self._call, name, kernel, references[name])
        self.backend = with_operations(subject, watched)

    def _call(self, name: str, kernel: Operation, reference: Operation, *arguments: Any) -> Any:
        if name not in self.verdict.faults:
            new = {f"{name} {kind}" for kind in _kinds(arguments)} - self.calls
            self.calls |= new
            try:
                if not (new and self._compare) or self._agree(name, kernel, reference, arguments):
                    return kernel(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a compiler can fail in any way
                self.verdict.broken[name] = last_line(error)
        return reference(*arguments)

    def _agree(self, name: str, kernel: Operation, reference: Operation, arguments: tuple[Any, ...]) -> bool:
        results = _RESULTS[name.rpartition(".")[2]]
        got = results(kernel, *arguments)
        distance = max(map(_distance, got, results(reference, *arguments)))
        if distance > self._tolerance:
            self.verdict.wrong[name] = f"a row is off by {distance:.1%}"
        elif (
            results in (_multiply, _mix)
            and name not in self.verdict.unsteady
            and _distance(results(kernel, *_first_row(*arguments))[0], got[0][:1]) > 0
        ):
            self.verdict.unsteady[name] = "it rounds a row by the size of its batch"
        return distance <= self._tolerance


def last_line(error: Exception) -> str:
    """An error as one line. Triton's begin with the kernel's source."""
    line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {line[:300]}"


def _in_one_call(make_attention: Operation) -> Operation:
    return lambda first, second, *arguments: make_attention(first, second)(*arguments)


def _first_row(x: Tensor, *rest: Any) -> list[Any]:
    """The arguments of a product for that row alone. Those with three axes are planes."""

    def first(one: Any) -> Any:
        if isinstance(one, ExpertAdapters):
            return replace(one, rows=replace(one.rows, places=one.rows.places[:1], scales=one.rows.scales[:1]))
        return one[:, :1].clone() if isinstance(one, Tensor) and one.dim() == 3 else one

    return [x[:1], *map(first, rest)]


def _kinds(arguments: tuple[Any, ...]) -> Iterator[str]:
    """What picks a kernel and its path: types, shapes and constants. Each width of an EXL2 matrix is a path."""
    shapes = _outline(arguments)
    runs = [value.runs for value in arguments if isinstance(value, Tiles) and value.runs is not None]
    if not runs:
        yield shapes
    for table in runs:
        ends = [0, *table[:, :6].sum(0).tolist()]
        yield from (f"{shapes} run {n}" for n, (start, end) in enumerate(pairwise(ends)) if start < end)


def _outline(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Tiles):  # the length of EXL2's words differs in every layer
        return _outline((value.scales, value.blocks, value.bits, value.fp8, value.kind))
    if isinstance(value, LoraSite | LoraRows):  # which layer it is, and what the pool holds, pick no kernel
        return _outline(value.starts if isinstance(value, LoraSite) else value.places)
    if callable(value):  # a product, which is compared under its own name
        return "product"
    if isinstance(value, tuple | list) or is_dataclass(value):
        return f"({' '.join(map(_outline, value if isinstance(value, tuple | list) else vars(value).values()))})"
    return repr(value)


def row_distances(got: Tensor, want: Tensor) -> Tensor:
    """Each row's error, over its norm. Rows that overflow in the reference too say nothing about the kernel."""
    got, want = got.flatten(1).float(), want.flatten(1).float()
    distances = (got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)
    return torch.where(want.norm(dim=1).isfinite(), distances.nan_to_num(torch.inf, torch.inf), 0)


def _distance(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape or not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else torch.inf
    return float(row_distances(got, want).max())


# Each of these runs an operation on copies of what it would change, and returns what it made.


def _multiply(multiply: Operation, *arguments: Any) -> list[Tensor]:
    return [total(multiply(*arguments))]


def _mix(mix: Operation, *arguments: Any) -> list[Tensor]:
    return [total(mix(*arguments))]


def _add_lora(add_lora: Operation, product: Callable[[], Tensor], *arguments: Any) -> list[Tensor]:
    """Nearly all of the base is taken off, or it would hide the update. The rest hides the rounding of a tiny one."""
    planes = product()
    return [total(add_lora(planes.clone, *arguments)) - 0.999 * total(planes)]


def _add_norm(add_norm: Operation, residual: Tensor, *arguments: Any) -> list[Tensor]:
    return [residual := residual.clone(), add_norm(residual, *arguments)]


def _delta_net(
    delta_net: Operation, planes: Tensor, gates: Tensor, rule: DeltaRule, rows: DeltaRows, state: DeltaState, *rest: Any
) -> list[Tensor]:
    state = DeltaState(**{name: tensor.clone() for name, tensor in vars(state).items()})
    return [delta_net(planes, gates, rule, rows, state, *rest), *vars(state).values()]


def _rotate(
    rotate: Operation, planes: Tensor, heads: Heads, cos_sin: Tensor, slots: Tensor, cache: KVCache, *rest: Any
) -> list[Tensor]:
    cache, every_slot = cache.blank(), torch.arange(len(cache.data), device=slots.device)
    return [rotate(planes, heads, cos_sin, slots, cache, *rest), torch.cat(cache.read(every_slot), 1)]


def _attend(attend: Operation, *arguments: Any) -> list[Tensor]:
    """A permutation's padding may hold anything finite."""
    x, permutation = attend(*arguments), arguments[-1]
    return [x.isfinite(), x[:, permutation.scatter] if isinstance(permutation, Permutation) else x]


def _sample(sample: Operation, given: Tensor, state: SamplerState, *arguments: Any) -> list[Tensor]:
    state = SamplerState(**{name: tensor.clone() for name, tensor in vars(state).items()})
    tokens = sample(given, state, *arguments)
    return [*vars(state).values(), *([] if tokens is None else [tokens])]


_RESULTS: dict[str, Callable[..., list[Tensor]]] = {
    "multiply": _multiply,
    **dict.fromkeys(("add_lora", "add_expert_lora"), _add_lora),
    "add_norm": _add_norm,
    **dict.fromkeys(
        ("gate", "multiply_and_gate", "weigh", "embed"), lambda operation, *arguments: [operation(*arguments)]
    ),
    "mix": _mix,
    "delta_net": _delta_net,
    "rotate": _rotate,
    **dict.fromkeys(ATTENTION, _attend),
    **dict.fromkeys(("draw", "commit", "draw_and_commit"), _sample),
}
