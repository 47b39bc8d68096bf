"""From an adapter's files to the bytes that the kernels read."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import groupby, product
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from cogmill.formats.config.model import HEAD, ModelConfig, is_expert
from cogmill.formats.peft.adapter import Adapter, Pair
from cogmill.kernels import lora_layout
from cogmill.kernels.backend import Backend
from cogmill.kernels.layout import Permutation, padded
from cogmill.kernels.lora_layout import UNIT, Update
from cogmill.kernels.ops import SiteKind, SiteKinds
from cogmill.options import LoadOptions

MAX_RANK = 256  # unless an adapter given at start has more; the kernels' scratch grows with it
_RESERVED_RANK = 64
_RESERVED_EXPERT_RANK = 16  # a mixture has a hundred times as many matrices

Shapes: TypeAlias = Mapping[str, tuple[int, int]]  # inputs and outputs, by module
_Updates: TypeAlias = dict[tuple[int, int], Update]  # by site or expert, and by part


class Target(NamedTuple):
    """Where one of the checkpoint's modules went in the model. Its tensors are on the CPU."""

    site: int
    kind: SiteKind
    part: int
    shape: tuple[int, int]  # inputs and columns, with their padding
    inputs: Permutation | None
    columns: Tensor  # the output that each column holds
    bias: Tensor | None  # the base's, if its product adds that
    expert: int | None = None  # whose module it is


class Share(NamedTuple):
    """A stage's share of the pool, and of each adapter in it."""

    shapes: Shapes
    backend: Backend
    stride: int = 1  # the stages divide every run of units in the proportion of their strides


def shapes_of(targets: Mapping[str, Target]) -> Shapes:
    return {module: target.shape for module, target in targets.items()}


def sites_of(targets: Iterable[Target]) -> int:
    return 1 + max(target.site for target in targets)


def outline_share(config: ModelConfig, backend: Backend) -> Share:
    """That of a whole model which is not loaded."""
    multiple, matrices = backend.layout.column_multiple, config.matrices().items()
    return Share({module: (inputs, padded(outputs, multiple)) for module, (inputs, outputs) in matrices}, backend)


def dora_factor(weight: Tensor, pair: Pair) -> Tensor:
    """What DoRA multiplies each output by, or 1 for plain LoRA: float32 [N], on the CPU."""
    if pair.magnitude is None:
        return torch.ones(len(pair.b))
    updated = torch.addmm(weight.float(), pair.b.to(weight.device), pair.a.to(weight.device))
    return pair.magnitude.div(updated.norm(dim=1).cpu())


def pack(
    adapter: Adapter, targets: Mapping[str, Target], backend: Backend, weight: Callable[[str], Tensor]
) -> tuple[Tensor, SiteKinds]:
    """An adapter's bytes for one stage, and the kinds of site that they change. `weight` gives a matrix, for DoRA."""
    dtype, updates, experts, kinds = _dtype(adapter, backend), _Updates(), {}, set[SiteKind]()
    for site, its_targets in groupby(sorted(targets.items(), key=_site), _site):
        by_expert, count = _Updates(), 0
        for module, target in its_targets:
            count = max(count, 1 + (target.expert or 0))
            if (update := _update(adapter, module, target, dtype, weight)) is None:
                continue
            kinds.add(target.kind)
            if target.expert is None:
                updates[site, target.part] = update
            elif adapter.repeats_a(module):
                by_expert[target.expert, target.part] = update._replace(a=by_expert[target.expert, 0].a)
            else:
                by_expert[target.expert, target.part] = update
        if by_expert:
            experts[site] = lora_layout.pack(count, by_expert)
    return lora_layout.pack(sites_of(targets.values()), updates, experts), frozenset(kinds)


def joined(parts: Sequence[Tensor], shares: Sequence[Share]) -> Tensor:
    """The stages' bytes in a row, each padded to its share of the whole."""
    if len(parts) == 1:
        return parts[0]
    step = _whole_bytes(list(map(len, parts)), shares) // sum(share.stride for share in shares)
    pairs = zip(parts, shares, strict=True)
    return torch.cat([functional.pad(part, (0, step * share.stride - len(part))) for part, share in pairs])


def _whole_bytes(sizes: Sequence[int], shares: Sequence[Share]) -> int:
    """The fewest of which every stage's share is at least its size."""
    step = max(padded(size, UNIT * share.stride) // share.stride for size, share in zip(sizes, shares, strict=True))
    return step * sum(share.stride for share in shares)


def _site(item: tuple[str, Target]) -> int:
    return item[1].site


def _update(
    adapter: Adapter, module: str, target: Target, dtype: torch.dtype, weight: Callable[[str], Tensor]
) -> Update | None:
    pair, bias = adapter.pair(module), adapter.read(module, "bias")
    if pair is None and bias is None:
        return None
    base = torch.zeros(int(target.columns.max()) + 1) if target.bias is None else target.bias
    factor, bias = torch.ones_like(base), base if bias is None else bias
    a, b, scale = torch.zeros(0, 0), torch.zeros(0, 0), 0.0
    if pair is not None:
        factor = factor if pair.magnitude is None else dora_factor(weight(module), pair)
        bias = bias if pair.bias is None else bias + factor * pair.bias
        a, scale = pair.a if target.inputs is None else target.inputs.place(pair.a), pair.scale
        b = (pair.b / (scale or 1))[target.columns].T
    # The base's bias is in the planes, and so is scaled with them.
    extras = torch.stack([factor - 1, bias - factor * base])[:, target.columns]
    return Update(a.to(dtype), b.to(dtype), scale, extras if extras.any() else None)


def bytes_of(adapter: Adapter, shares: Sequence[Share]) -> int:
    """The most that an adapter takes in the pool, from its headers."""
    return _whole_bytes([_stage_bytes(adapter, share.shapes, share.backend) for share in shares], shares)


def _stage_bytes(adapter: Adapter, shapes: Shapes, backend: Backend) -> int:
    size, itemsize = lora_layout.directory_bytes(len(shapes)), _dtype(adapter, backend).itemsize
    for module, (inputs, columns) in shapes.items():
        sides = (columns,) if adapter.repeats_a(module) else (inputs, columns)
        size += sum(padded(adapter.rank(module) * side * itemsize, UNIT) for side in sides)
        if any(adapter.has(module, role) for role in ("bias", "b_bias", "magnitude")):
            size += padded(8 * columns, UNIT)
    return size


def pool_bytes(given: Sequence[Adapter], shares: Sequence[Share], options: LoadOptions) -> tuple[int, int]:
    """What the pool must have, and the reserve that it takes on top if the KV cache can spare it."""
    if options.lora_memory is not None:
        return options.lora_memory * 2**20, 0
    reserve = _whole_bytes([_reserved_bytes(share.shapes, share.backend) for share in shares], shares)
    return sum(bytes_of(adapter, shares) for adapter in given), reserve


def _reserved_bytes(shapes: Shapes, backend: Backend) -> int:
    ranks = {module: _RESERVED_EXPERT_RANK if is_expert(module) else _RESERVED_RANK for module in shapes}
    values = sum(ranks[module] * sum(shape) for module, shape in shapes.items() if module != HEAD)
    return lora_layout.directory_bytes(len(shapes)) + values * backend.dtype.itemsize


def sample(targets: Collection[Target], dtype: torch.dtype, ranks: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A pool with a random adapter of each rank, and 0 and their places. All sites share the same bytes.

    So do all experts, which differ in their scales. The adapter with the last rank leaves them alone.
    """
    random, packs = torch.Generator().manual_seed(0), [torch.zeros(UNIT, dtype=torch.uint8)]
    sites = sites_of(targets)
    of_experts, parts = [target for target in targets if target.expert is not None], range(lora_layout.PARTS)

    def update(served: Collection[Target], rank: int, with_extras: bool) -> Update:
        widest = max(max(target.shape) for target in served)
        a, b = (torch.randn(rank, widest, generator=random).div(side**0.5).to(dtype) for side in (widest, 16 * rank))
        return Update(a, b, 1.5, torch.randn(2, widest, generator=random) / 16 if with_extras else None)

    for n, rank in enumerate(ranks):
        updates, experts = dict.fromkeys(product(range(sites), parts), update(targets, rank, n % 2 == 1)), {}
        if of_experts and n < len(ranks) - 1:
            own, count = update(of_experts, rank, n % 2 == 1), len({target.expert for target in of_experts})
            by_expert = {
                (e, part): own._replace(scale=(-1) ** e + e / count) for e, part in product(range(count), parts)
            }
            experts = dict.fromkeys(range(sites), lora_layout.pack(count, by_expert))
        packs.append(lora_layout.pack(sites, updates, experts))
    return torch.cat(packs), torch.tensor([sum(map(len, packs[:n])) // UNIT for n in range(len(packs))]).int()


def _dtype(adapter: Adapter, backend: Backend) -> torch.dtype:
    """A CPU computes in float32, and widens as it reads. So there an adapter stays as it was saved."""
    if backend.dtype != torch.float32:
        return backend.dtype
    names = [keys[role] for keys in adapter.keys.values() for role in ("a", "b") if role in keys]
    saved = {getattr(torch, adapter.tensors[name].dtype) for name in names}
    return saved.pop() if saved in ({torch.float16}, {torch.bfloat16}) else torch.float32
