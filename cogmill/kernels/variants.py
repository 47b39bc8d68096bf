"""Copies of a backend in which some operations are replaced, or are launched in another way."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from cogmill.kernels.backend import Backend, reference_backend
from cogmill.kernels.ops import Ops, SamplerOps
from cogmill.kernels.reference.matmul import multiply_and_gate
from cogmill.kernels.tuning import Tuning

Operation: TypeAlias = Callable[..., Any]

ATTENTION = ("prefill_attention", "decode_attention")


def operations_of(backend: Backend) -> dict[str, Operation]:
    """A backend's operations, by names such as `decode.multiply`."""
    sets = {name: vars(ops) for name, ops in vars(backend).items() if isinstance(ops, Ops | SamplerOps)}
    found = {f"{prefix}.{name}": op for prefix, ops in sets.items() for name, op in ops.items() if op is not None}
    return found | {name: getattr(backend, name) for name in ATTENTION}


def references_for(backend: Backend) -> dict[str, Operation]:
    plain = operations_of(reference_backend(backend.device, backend.dtype, ""))
    return plain | {"prefill.multiply_and_gate": multiply_and_gate}


def with_operations(backend: Backend, operations: Mapping[str, Operation]) -> Backend:
    fields = dict(vars(backend))
    for name, operation in operations.items():
        prefix, _, own = name.partition(".")
        fields[prefix] = replace(fields[prefix], **{own: operation}) if own else operation
    return Backend(**fields)


def with_references(backend: Backend, names: Collection[str]) -> Backend:
    references = references_for(backend)
    return replace(
        with_operations(backend, {name: references[name] for name in names}),
        dequantize=None if "prefill.multiply" in names else backend.dequantize,
        replaced=backend.replaced.union(names),
    )


def retuned(backend: Backend, tuning: Tuning) -> Backend:
    """The same kernels under other launch settings. An operation that was replaced stays so."""
    if backend.rebuild is None or tuning == backend.tuning:
        return replace(backend, tuning=tuning)
    fresh = backend.rebuild(tuning)
    kernels = {name: operation for name, operation in operations_of(fresh).items() if name not in backend.replaced}
    dequantize = None if backend.dequantize is None else fresh.dequantize
    return replace(with_operations(backend, kernels), tuning=tuning, dequantize=dequantize)
