"""Comparing a backend's operations with their references, on the calls that a model really makes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cogmill.kernels.backend import Backend, reference_backend
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Heads, LoraRows, LoraSite, Ops, SamplerOps
from cogmill.kernels.reference.common import total
from cogmill.kernels.sampler_state import SamplerState
from cogmill.kernels.tiles import Tiles

Operation: TypeAlias = Callable[..., Any]

# Of a row's norm. Right kernels stay ten times closer in float16, and wrong ones are off by far more.
_TOLERANCE = {torch.float16: 0.01, torch.bfloat16: 0.03}
_ATTENTION = ("prefill_attention", "decode_attention")


@dataclass
class Verdict:
    """Each is by the operation's name, such as `decode.multiply`."""

    wrong: dict[str, str] = field(default_factory=dict)  # how far it is from the reference
    broken: dict[str, str] = field(default_factory=dict)  # the error with which it failed to compile or launch
    unsteady: list[str] = field(default_factory=list)  # right, but a row's bits depend on the batch

    @property
    def faults(self) -> dict[str, str]:
        return self.wrong | self.broken


class Comparison:
    """`backend` gives what the subject's would. On the way it notes each new kind of call, and may compare it."""

    def __init__(self, subject: Backend, *, compare: bool) -> None:
        self.calls: set[str] = set()
        self.verdict, self._compare, self._tolerance = Verdict(), compare, _TOLERANCE[subject.dtype]
        references, watched = _references(subject), dict[str, Operation]()
        for name, kernel in _operations(subject).items():
            if name in _ATTENTION:
                call = partial(self._call, name, _in_one_call(kernel), _in_one_call(references[name]))
                watched[name] = partial(partial, call)
            else:
                watched[name] = partial(self._call, name, kernel, references[name])
        self.backend = _with_operations(subject, watched)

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
                last_line = str(error).strip().rpartition("\n")[2]
                self.verdict.broken[name] = f"{type(error).__name__}: {last_line[:300]}"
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
            self.verdict.unsteady.append(name)
        return distance <= self._tolerance


def with_references(backend: Backend, names: Collection[str]) -> Backend:
    """Most references read tensors on the host, which no graph allows. A prompt's attention is in none."""
    if not names:
        return backend
    references, of_adapters = _references(backend), {name for name in names if name.endswith(".add_lora")}
    capturable = backend.capturable and set(names) - of_adapters <= {"prefill_attention"}
    description = backend.description if capturable else backend.description.replace(" in CUDA graphs", "")
    return replace(
        _with_operations(backend, {name: references[name] for name in names}),
        description=f"{description}, but plain PyTorch for {', '.join(names)}",
        capturable=capturable,
        captures_adapters=not of_adapters,
    )


def _references(backend: Backend) -> dict[str, Operation]:
    return _operations(reference_backend(backend.device, backend.dtype, ""))


def _operations(backend: Backend) -> dict[str, Operation]:
    sets = {name: vars(ops) for name, ops in vars(backend).items() if isinstance(ops, Ops | SamplerOps)}
    found = {f"{prefix}.{name}": operation for prefix, ops in sets.items() for name, operation in ops.items()}
    return found | {name: getattr(backend, name) for name in _ATTENTION}


def _with_operations(backend: Backend, operations: Mapping[str, Operation]) -> Backend:
    fields = dict(vars(backend))
    for name, operation in operations.items():
        prefix, _, own = name.partition(".")
        fields[prefix] = replace(fields[prefix], **{own: operation}) if own else operation
    return Backend(**fields)


def _in_one_call(make_attention: Operation) -> Operation:
    return lambda first, second, *arguments: make_attention(first, second)(*arguments)


def _first_row(x: Tensor, *rest: Any) -> list[Any]:
    """The arguments of a product for that row alone. Those with three axes are planes."""
    return [x[:1], *(one[:, :1].clone() if isinstance(one, Tensor) and one.dim() == 3 else one for one in rest)]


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
        return _outline((value.scales, value.blocks, value.bits, value.fp8))
    if isinstance(value, LoraSite | LoraRows):  # which layer it is, and what the pool holds, pick no kernel
        return _outline(value.starts if isinstance(value, LoraSite) else value.places)
    if isinstance(value, tuple | list) or is_dataclass(value):
        return f"({' '.join(map(_outline, value if isinstance(value, tuple | list) else vars(value).values()))})"
    return repr(value)


def _distance(got: Tensor, want: Tensor) -> float:
    """That of the worst row, over its norm. Rows that overflow in the reference too say nothing about the kernel."""
    if got.shape != want.shape or not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else torch.inf
    got, want = got.flatten(1).float(), want.flatten(1).float()
    distances = (got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)
    return float(torch.where(want.norm(dim=1).isfinite(), distances.nan_to_num(torch.inf, torch.inf), 0).max())


# Each of these runs an operation on copies of what it would change, and returns what it made.


def _multiply(multiply: Operation, *arguments: Any) -> list[Tensor]:
    return [total(multiply(*arguments))]


def _mix(mix: Operation, *arguments: Any) -> list[Tensor]:
    return [total(mix(*arguments))]


def _add_lora(add_lora: Operation, planes: Tensor, *arguments: Any) -> list[Tensor]:
    """Nearly all of the base is taken off, or it would hide the update. The rest hides the rounding of a tiny one."""
    add_lora(updated := planes.clone(), *arguments)
    return [total(updated) - 0.999 * total(planes)]


def _add_norm(add_norm: Operation, residual: Tensor, *arguments: Any) -> list[Tensor]:
    return [residual := residual.clone(), add_norm(residual, *arguments)]


def _rotate(
    rotate: Operation, planes: Tensor, heads: Heads, cos_sin: Tensor, slots: Tensor, cache: KVCache
) -> list[Tensor]:
    cache, every_slot = cache.blank(), torch.arange(len(cache.data), device=slots.device)
    return [rotate(planes, heads, cos_sin, slots, cache), torch.cat(cache.read(every_slot), 1)]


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
    "add_lora": _add_lora,
    "add_norm": _add_norm,
    "gate": lambda gate, *arguments: [gate(*arguments)],
    "mix": _mix,
    "rotate": _rotate,
    **dict.fromkeys(_ATTENTION, _attend),
    **dict.fromkeys(("draw", "commit", "draw_and_commit"), _sample),
}
