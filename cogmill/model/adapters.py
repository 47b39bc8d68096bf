"""Adapters' updates to a product, laid out for the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cogmill.formats.peft import Pair
from cogmill.formats.quantized import dense
from cogmill.kernels.backend import Backend
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import LoraStack
from cogmill.model.projection import Projection


def dora_factor(weight: Tensor, pair: Pair) -> Tensor:
    """float32 [N], on the CPU: what DoRA multiplies each output by. 1 for plain LoRA."""
    if pair.magnitude is None:
        return torch.ones(len(pair.b))
    updated = torch.addmm(weight.float(), pair.b.to(weight.device), pair.a.to(weight.device))
    return pair.magnitude.div(updated.norm(dim=1).cpu())


def lora_stack(
    backend: Backend,
    parts: Sequence[Projection],
    columns: list[Tensor],
    starts: tuple[int, ...],
    permutation: Permutation | None,
) -> LoraStack | None:
    """All adapters in the product's own layout: `a` takes its inputs as they are permuted, and `b` its columns."""
    by_adapter = list(zip(*(part.changes for part in parts), strict=True))
    if not any(change.pair or change.bias is not None for changes in by_adapter for change in changes):
        return None
    ranks = [max(len(change.pair.a) if change.pair else 0 for change in changes) for changes in by_adapter]
    rank = next((size for size in (16, 32) if max(ranks) <= size), -(-max(ranks) // 64) * 64)
    count, width = len(by_adapter), sum(map(len, columns))
    a = torch.zeros(count, len(parts), rank, parts[0].shape[0], dtype=backend.dtype, device=backend.device)
    b = a.new_zeros(count, width, rank)
    dora_scales, biases = torch.zeros(count, width), torch.zeros(count, width)

    for entry, changes in enumerate(by_adapter):
        for n, (part, change, index, start) in enumerate(zip(parts, changes, columns, starts, strict=True)):
            own, pair, base_bias = slice(start, start + len(index)), change.pair, part.or_zeros(part.bias)
            factor, bias = torch.ones(part.shape[1]), base_bias if change.bias is None else change.bias
            if pair is not None:
                factor = factor if pair.magnitude is None else dora_factor(dense(part.matrix), pair)
                a[entry, n, : len(pair.a)] = pair.a
                b[entry, own, : len(pair.a)] = (pair.b * factor[:, None])[index]
                bias = bias + factor * part.or_zeros(pair.bias)
            dora_scales[entry, own] = (factor - 1)[index]
            # The base's bias is in the planes, and so is scaled with them.
            biases[entry, own] = (bias - factor * base_bias)[index]

    return LoraStack(
        a=(a if permutation is None else permutation.place(a)).flatten(1, 2),
        b=b,
        ranks=torch.tensor(ranks, dtype=torch.int32, device=backend.device),
        starts=starts,
        dora_scales=dora_scales.to(backend.device) if dora_scales.any() else None,
        biases=biases.to(backend.device) if biases.any() else None,
    )
