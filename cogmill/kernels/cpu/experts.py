"""A mixture of experts. The pairs of a row and an expert are sorted by expert, so one call serves a whole stack."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cogmill.kernels.cpu import activation, library, matmul
from cogmill.kernels.experts import Experts, Product, Router, Stack
from cogmill.kernels.ops import ExpertAdapters, LoraSite

_LONGEST_RUN = 64  # as in runs.h


class _Pairs(NamedTuple):
    """The results of `sort_pairs` in experts.c."""

    positions: Tensor
    owners: Tensor
    sorted: Tensor
    runs: Tensor


def mix(
    x: Tensor,
    logits: Tensor,
    router: Router,
    experts: Experts,
    shared: Tensor | None,
    adapters: ExpertAdapters | None = None,
) -> Tensor:
    (rows, columns), top_k = library.only_plane(logits), router.top_k
    chosen, weights = torch.empty(rows * top_k, dtype=torch.int32), torch.empty(rows * top_k)
    library.call(
        "route", logits=logits, scales=router.scales, chosen=chosen, weights=weights, rows=rows, columns=columns,
        experts=experts.count, top_k=top_k, normalize=router.normalize,
    )  # fmt: skip
    pairs = _sorted(chosen, top_k, experts.count)
    if adapters is not None:
        places, scales = (own.index_select(0, pairs.owners) for own in (adapters.rows.places, adapters.rows.scales))
        adapters = replace(adapters, rows=replace(adapters.rows, places=places, scales=scales))

    def project(inputs: Tensor, product: Product, site: LoraSite | None) -> Tensor:
        base = partial(_product, inputs, product, pairs)
        if adapters is None or site is None:
            return base()
        return adapters.add(base, inputs, site, adapters.rows, pairs.sorted)

    gate_up_site, down_site = (None, None) if adapters is None else (adapters.gate_up, adapters.down)
    both = project(_gathered(x.contiguous(), pairs), experts.gate_up, gate_up_site)
    outputs = project(_activated(both, experts), experts.down, down_site)
    y = torch.empty(1, rows, experts.down.columns)
    shared = None if router.shared_column is None else shared
    assert shared is None or shared.shape == y.shape
    library.call(
        "add_pairs", outputs=outputs, positions=pairs.positions, weights=weights, shared=shared, logits=logits, y=y,
        rows=rows, columns=y.shape[2], top_k=top_k, logit_columns=columns, shared_column=router.shared_column,
    )  # fmt: skip
    return y


def _sorted(chosen: Tensor, top_k: int, experts: int) -> _Pairs:
    most_runs = experts + len(chosen) // _LONGEST_RUN
    positions, owners, by_expert = (torch.empty_like(chosen) for _ in range(3))
    pairs = _Pairs(positions, owners, by_expert, chosen.new_empty(1 + 3 * most_runs))
    library.call("sort_pairs", chosen=chosen, **pairs._asdict(), pairs=len(chosen), top_k=top_k, experts=experts)
    return pairs


def _gathered(x: Tensor, pairs: _Pairs, stack: Stack | None = None) -> Tensor:
    """A row for each pair from the step's rows, or with `stack` the pairs' rows in the orders that it wants."""
    owners, places, gather = (pairs.owners, None, None) if stack is None else (None, stack.places, stack.gather)
    out = x.new_empty(len(pairs.sorted), x.shape[1] if gather is None else gather.shape[1])
    library.call(
        "gather_pairs", x=x, owners=owners, sorted=pairs.sorted, places=places, gather=gather, out=out,
        rows=len(out), inputs=x.shape[1], width=out.shape[1],
    )  # fmt: skip
    return out


def _product(x: Tensor, product: Product, pairs: _Pairs) -> Tensor:
    y = x.new_empty(len(x), product.columns)
    for stack in product.stacks:
        inputs = x if stack.gather is None else _gathered(x, pairs, stack)
        columns = slice(stack.first, stack.first + stack.columns)
        matmul.multiply_into(y, columns, inputs, stack.weight, product.bias, pairs.runs, stack.places)
    return y[None]


def _activated(planes: Tensor, experts: Experts) -> Tensor:
    if (clamp := experts.clamp) is None:
        return activation.gate(planes, experts.down.inputs, torch.float32, experts.activation)
    rows, columns = library.only_plane(planes)
    x = planes.new_empty(rows, experts.down.inputs)
    library.call(
        "clamped_gate", y=planes, out=x, rows=rows, columns=columns, width=x.shape[1], limit=clamp.limit,
        slope=clamp.slope,
    )  # fmt: skip
    return x
