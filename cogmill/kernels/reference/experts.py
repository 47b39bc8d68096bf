"""A mixture of experts. Choice c of row r is pair `r * top_k + c`."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cogmill.kernels.experts import Experts, Product, Router
from cogmill.kernels.ops import ExpertAdapters
from cogmill.kernels.reference import matmul
from cogmill.kernels.reference.activation import gated
from cogmill.kernels.reference.common import narrow, total

_Multiply = Callable[[Tensor, Any, None], Tensor]


def mix(
    x: Tensor,
    logits: Tensor,
    router: Router,
    experts: Experts,
    shared: Tensor | None,
    adapters: ExpertAdapters | None = None,
    multiply: _Multiply = matmul.multiply,
) -> Tensor:
    logits, inner = total(logits), experts.down.inputs
    chosen, weights = route(logits[:, : experts.count], router)
    pairs = defaultdict(list)
    for pair, expert in enumerate(chosen.flatten().tolist()):
        pairs[expert].append(pair)

    def project(inputs: Tensor, product: Product) -> Tensor:
        base = partial(_product, multiply, inputs, product, pairs)
        if adapters is None:
            y = base()[0]
        else:
            site = adapters.down if product is experts.down else adapters.gate_up
            y = adapters.add(base, inputs, site, adapters.rows, chosen.int().contiguous())[0]
        return y if product.bias is None else y + product.bias[chosen.flatten()]

    both = project(x.repeat_interleave(router.top_k, 0), experts.gate_up)
    gates, ups = (half[:, :inner] for half in both.chunk(2, 1))
    outputs = project(narrow(_activated(gates, ups, experts), x.dtype), experts.down)
    y = total((outputs.view(*chosen.shape, -1) * weights[..., None]).transpose(0, 1))
    if shared is not None and router.shared_column is not None:
        y = y + total(shared) / (1 + (-logits[:, router.shared_column, None]).exp())
    return y.contiguous()[None]


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each row's experts, best first, and their weights."""
    ranked, chosen = logits.sort(dim=1, descending=True, stable=True)
    weights = (ranked[:, : router.top_k] if router.normalize else ranked).softmax(1)
    chosen, weights = chosen[:, : router.top_k], weights[:, : router.top_k]
    return chosen, weights if router.scales is None else weights * router.scales[chosen]


def _activated(gates: Tensor, ups: Tensor, experts: Experts) -> Tensor:
    if (clamp := experts.clamp) is None:
        return gated(gates, ups, experts.activation)
    gates, ups = gates.clamp(max=clamp.limit), ups.clamp(-clamp.limit, clamp.limit)
    return gates * (ups + 1) / (1 + (-clamp.slope * gates).exp())


def _product(multiply: _Multiply, x: Tensor, product: Product, pairs: dict[int, list[int]]) -> Tensor:
    y = x.new_empty(len(x), product.columns, dtype=torch.float32)
    for stack in product.stacks:
        places = stack.places.tolist()
        for expert, own in pairs.items():
            if (place := places[expert]) >= 0:
                index = torch.tensor(own, device=x.device)
                inputs = x[index] if stack.gather is None else x[index].index_select(1, stack.gather[place])
                weight = stack.weight[place * stack.columns : (place + 1) * stack.columns]
                y[index, stack.first : stack.first + stack.columns] = multiply(inputs, weight, None)[0]
    return y[None]
