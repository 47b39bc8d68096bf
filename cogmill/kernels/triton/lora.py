"""Adapters inside the CUDA graph. A program loops over those that its rows use, so the others cost nothing.

Ranks and places are read from the pool as the kernel runs, so one graph serves every adapter. They were written
before the step began, so a kernel reads them before it waits for the one before it.
"""

from collections.abc import Callable
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels import lora_layout
from cogmill.kernels.ops import LoraRows, LoraSite
from cogmill.kernels.triton.common import dot, narrow, relay, total, wait
from cogmill.kernels.triton.launch import Launcher
from cogmill.kernels.triton.routing import PairTiles

_SPLITS = 8  # of the inputs in a decode step, where `a` is too short to fill the card by its rows alone
_PROMPT_SPLITS = 16  # the same for every prompt, so that its length changes no sum
_TEAMS = 4  # programs among which a tile's adapters are dealt, in a decode step

_UNIT, _PARTS, _FIELDS = (tl.constexpr(n) for n in (lora_layout.UNIT, lora_layout.PARTS, lora_layout.FIELDS))
_A, _B, _RANK = (tl.constexpr(n) for n in (lora_layout.A, lora_layout.B, lora_layout.RANK))
_SCALE, _EXTRAS = tl.constexpr(lora_layout.SCALE), tl.constexpr(lora_layout.EXTRAS)
_EXPERTS = tl.constexpr(lora_layout.EXPERTS)
_END = tl.constexpr(2**31 - 1)


@triton.jit
def _place_after(places: tl.tensor, place: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Of the different values in `places`, the one that comes `steps` after `place`."""
    for _ in range(steps):
        place = tl.min(tl.where(places > place, places, _END))
    return place


@triton.jit
def _field(POOL: tl.tensor, place: tl.tensor, site: tl.tensor, part: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """A number from the directory of the adapter at `place`, or 0 if there is none."""
    entry = POOL + place.to(tl.int64) * (_UNIT // 4) + (site * _PARTS + part) * _FIELDS
    return tl.load(entry + FIELD, mask=(place > 0) & (place != _END), other=0)


@triton.jit
def _halves(place: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return (place + offset).to(tl.int64) * (_UNIT // 2)


@triton.jit
def _tile(
    POOL: tl.tensor,
    PLACES: tl.tensor,
    OWNERS: tl.tensor,
    PAIRS: tl.tensor,
    m: tl.tensor,
    site: tl.tensor,
    rows: tl.tensor,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, the place of each one's updates, and their site. With PAIRS, they all chose one expert."""
    if PAIRS is None:
        places = tl.load(PLACES + m, mask=m < rows, other=0)
    else:
        wait(PDL)  # the tiles were made in this step
        owner = tl.load(OWNERS + tl.program_id(1))
        m = tl.load(PAIRS + m, mask=owner >= 0, other=-1)
        places = tl.load(PLACES + m // TOP_K, mask=m >= 0, other=0)
        offsets = _field(POOL, places, site, 0, _EXPERTS)
        places, site = tl.where(offsets > 0, places + offsets, 0), owner
    return m, places, site


@triton.jit(do_not_specialize=["site", "rows"])
def _shrink(
    X: tl.tensor,
    POOL: tl.tensor,
    HALVES: tl.tensor,
    PLACES: tl.tensor,
    OWNERS: tl.tensor,
    PAIRS: tl.tensor,
    LOW: tl.tensor,
    site: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    share: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    TOP_K: tl.constexpr,
    READERS: tl.constexpr,
    BR: tl.constexpr,
    BM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Planes of x @ a.T. One program: `share` inputs of one part, and BR of every 64 rows of `a`.

    A row of X serves READERS rows of the result, and a place TOP_K of them.
    """
    block, rest = tl.program_id(0) % (64 // BR), tl.program_id(0) // (64 // BR)
    part, split = rest % (width // stride), rest // (width // stride)
    m, k = tl.program_id(1) * BM + tl.arange(0, BM), tl.arange(0, 128)
    m, places, site = _tile(POOL, PLACES, OWNERS, PAIRS, m, site, rows, TOP_K, PDL)
    place = _place_after(places, tl.zeros((), tl.int32), tl.program_id(2) + 1)
    rank, offset = _field(POOL, place, site, part, _RANK), _field(POOL, place, site, part, _A)
    relay(PDL)
    while place != _END:
        mine, a = (places == place)[None, :], HALVES + _halves(place, offset)
        for first in range(block * BR, rank, 64):
            r = (first + tl.arange(0, BR))[:, None]
            acc = tl.zeros((BR, BM), tl.float32)
            for at in range(split * share, tl.minimum((split + 1) * share, inputs), 128):
                live = at + k < inputs
                x = tl.load(X + m[None, :] // READERS * inputs + at + k[:, None], mask=live[:, None] & mine, other=0.0)
                own = tl.load(a + r * inputs + at + k[None, :], mask=live[None, :] & (r < rank), other=0.0)
                acc = dot(own, x, acc)
            tl.store(LOW + (split * rows + m[None, :]) * width + part * stride + r, acc, mask=mine & (r < rank))
        place = _place_after(places, place, tl.num_programs(2))
        rank, offset = _field(POOL, place, site, part, _RANK), _field(POOL, place, site, part, _A)


@triton.jit(do_not_specialize=["site", "splits"])
def _sum_planes(
    POOL: tl.tensor,
    PLACES: tl.tensor,
    LOW: tl.tensor,
    site: tl.tensor,
    splits: tl.tensor,
    stride: tl.tensor,
    MOST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Into the first plane. Without this, each of `_expand`'s many programs for a prompt would read them all."""
    row, part, plane = tl.program_id(0), tl.program_id(1), tl.num_programs(0) * tl.num_programs(1) * stride
    rank = _field(POOL, tl.load(PLACES + row), site, part, _RANK)
    relay(PDL)
    for first in range(0, rank, 64):
        r = first + tl.arange(0, 64)
        low = LOW + (row * tl.num_programs(1) + part) * stride + r
        value = tl.load(low, mask=r < rank, other=0.0)
        for split in tl.static_range(1, MOST):
            value += tl.load(low + split * plane, mask=(r < rank) & (split < splits), other=0.0)
        tl.store(low, value, mask=r < rank)


@triton.jit
def _expansion(
    POOL: tl.tensor, place: tl.tensor, site: tl.tensor, part: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The rank, the offset of `b`, the scale, and the offset of the extras."""
    rank, offset = _field(POOL, place, site, part, _RANK), _field(POOL, place, site, part, _B)
    scale = _field(POOL, place, site, part, _SCALE).to(tl.float32, bitcast=True)
    return rank, offset, scale, _field(POOL, place, site, part, _EXTRAS)


@triton.jit(do_not_specialize=["site", "rows", "splits"])
def _expand(
    LOW: tl.tensor,
    POOL: tl.tensor,
    HALVES: tl.tensor,
    PLACES: tl.tensor,
    OWNERS: tl.tensor,
    PAIRS: tl.tensor,
    SCALES: tl.tensor,
    PLANES: tl.tensor,
    site: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    splits: tl.tensor,
    TOP_K: tl.constexpr,
    LOW_SPLITS: tl.constexpr,
    BM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: 64 columns, all of one part. The parts after the first start at `second` and `third`."""
    first, m = tl.program_id(0) * 64, tl.program_id(1) * BM + tl.arange(0, BM)
    part = (first >= second).to(tl.int32) + (first >= third).to(tl.int32)
    start = tl.where(part == 0, 0, tl.where(part == 1, second, third))
    count = tl.where(part == 0, second, tl.where(part == 1, third, columns)) - start
    n = (first - start + tl.arange(0, 64))[:, None]
    m, places, site = _tile(POOL, PLACES, OWNERS, PAIRS, m, site, rows, TOP_K, PDL)
    y = PLANES + m[None, :] * columns + start + n
    place = _place_after(places, tl.zeros((), tl.int32), tl.program_id(2) + 1)
    rank, offset, scale, extras = _expansion(POOL, place, site, part)
    relay(PDL)
    while place != _END:
        mine, b = (places == place)[None, :], HALVES + _halves(place, offset)
        if (rank > 0) | (extras > 0):
            update = tl.zeros((64, BM), tl.float32)
            for at in range(0, rank, 64):
                r = at + tl.arange(0, 64)
                own = tl.load(b + r[None, :] * count + n, mask=(r < rank)[None, :], other=0.0)
                lows = LOW + m[None, :] * width + part * stride + r[:, None]
                # Past the rank, LOW holds anything. Masking the loads there would keep them from being vectors.
                low = tl.where((r < rank)[:, None], total(lows, rows * width, mine, LOW_SPLITS), 0.0)
                update = dot(own, narrow(low, own.dtype), update)
            update *= scale
            if extras > 0:
                whole = update
                for split in range(splits):
                    whole += tl.load(y + split * rows * columns, mask=mine, other=0.0)
                words = POOL + (place + extras).to(tl.int64) * (_UNIT // 4) + n
                update += tl.load(words).to(tl.float32, bitcast=True) * whole
                update += tl.load(words + count).to(tl.float32, bitcast=True)
                tl.debug_barrier()  # every thread has read the first plane before any writes it
            update *= tl.load(SCALES + m[None, :] // TOP_K, mask=mine, other=0.0)
            tl.store(y, tl.load(y, mask=mine, other=0.0) + update, mask=mine)
        place = _place_after(places, place, tl.num_programs(2))
        rank, offset, scale, extras = _expansion(POOL, place, site, part)


def prefill(launch: Launcher, product: Callable[[], Tensor], x: Tensor, site: LoraSite, rows: LoraRows) -> Tensor:
    height, low = 16 if len(x) <= 128 else 64, _scratch(x, len(x), site, rows, _PROMPT_SPLITS)

    def shrink() -> None:
        _fill(launch, low, x, site, rows, _PROMPT_SPLITS, 64, height, 1)
        launch(
            _sum_planes, (len(x), len(site.starts)),
            POOL=rows.pool.view(torch.int32), PLACES=rows.places, LOW=low, site=site.index, splits=len(low),
            stride=rows.rank, MOST=_PROMPT_SPLITS, num_warps=1,
        )  # fmt: skip

    planes = _run_both(launch, product, shrink, x)
    _add_update(launch, planes, low[:1], x.dtype, site, rows, min(height, 32), 1)
    return planes


def decode(launch: Launcher, product: Callable[[], Tensor], x: Tensor, site: LoraSite, rows: LoraRows) -> Tensor:
    """Tiles have 16 rows, since a taller one has more adapters to take in turn, and `_expand` would spill."""
    teams, low = min(len(x), _TEAMS), _scratch(x, len(x), site, rows, _SPLITS)
    planes = _run_both(launch, product, lambda: _fill(launch, low, x, site, rows, _SPLITS, 16, 16, teams), x)
    _add_update(launch, planes, low, x.dtype, site, rows, 16, teams)
    return planes


def on_experts(
    launch: Launcher,
    product: Callable[[], Tensor],
    x: Tensor,
    site: LoraSite,
    rows: LoraRows,
    chosen: Tensor,
    *,
    decodes: bool,
) -> Tensor:
    """A tile has pairs of one expert, which reads that expert's update once. A prompt's tiles fill the card unsplit."""
    height, splits, ranks, teams = (16, _SPLITS, 16, min(len(chosen), _TEAMS)) if decodes else (32, 1, 64, 1)
    tiles, low = PairTiles.allocate(chosen, site.experts, height), _scratch(x, chosen.numel(), site, rows, splits)

    def shrink() -> None:
        tiles.fill(launch, chosen, site.experts, 128 if decodes else 1024)
        _fill(launch, low, x, site, rows, splits, ranks, height, teams, tiles)

    planes = _run_both(launch, product, shrink, x)
    _add_update(launch, planes, low, x.dtype, site, rows, height, teams, tiles)
    return planes


def _run_both(launch: Launcher, product: Callable[[], Tensor], shrink: Callable[[], None], x: Tensor) -> Tensor:
    """Both read only `x`, so in a graph they are two branches. Outside one, the host's cost would outweigh the gain.

    `shrink` must allocate nothing, or the allocator could hand its memory out again while the other stream uses it.
    """
    if not (launch.tuning.shrink_beside and x.is_cuda and torch.cuda.is_current_stream_capturing()):
        planes = product()
        shrink()
        return planes
    main, side = torch.cuda.current_stream(), _side_stream(x.device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            shrink()
        return product()
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch deals out streams from a pool for each priority, so this is never the one that a graph is recorded on."""
    return torch.cuda.Stream(device, priority=-1)


def _share(inputs: int, splits: int) -> int:
    return int(triton.cdiv(inputs, 128 * splits) * 128)


def _scratch(x: Tensor, count: int, site: LoraSite, rows: LoraRows, splits: int) -> Tensor:
    """Room for the planes of x @ a.T, with `count` rows."""
    planes = triton.cdiv(x.shape[1], _share(x.shape[1], splits))
    return torch.empty(planes, count, len(site.starts) * rows.rank, dtype=torch.float32, device=x.device)


def _tiling(count: int, rows: LoraRows, height: int, tiles: PairTiles | None) -> tuple[int, dict[str, object]]:
    """How many tiles `count` rows or pairs make, and the arguments by which a program finds its own."""
    if tiles is None:
        return triton.cdiv(count, height), {"OWNERS": None, "PAIRS": None, "TOP_K": 1, "BM": height}
    top_k = count // len(rows.places)
    return len(tiles.owners), {"OWNERS": tiles.owners, "PAIRS": tiles.pairs, "TOP_K": top_k, "BM": height}


def _fill(
    launch: Launcher,
    low: Tensor,
    x: Tensor,
    site: LoraSite,
    rows: LoraRows,
    splits: int,
    ranks: int,
    height: int,
    teams: int,
    tiles: PairTiles | None = None,
) -> None:
    count, inputs = low.shape[1], x.shape[1]
    programs, tiling = _tiling(count, rows, height, tiles)
    launch(
        _shrink, (64 // ranks * len(site.starts) * len(low), programs, teams),
        X=x, POOL=rows.pool.view(torch.int32), HALVES=rows.pool.view(x.dtype), PLACES=rows.places, LOW=low,
        site=site.index, rows=count, inputs=inputs, share=_share(inputs, splits), width=low.shape[2],
        stride=rows.rank, READERS=count // len(x), BR=ranks, **tiling,
    )  # fmt: skip


def _add_update(
    launch: Launcher,
    planes: Tensor,
    low: Tensor,
    dtype: torch.dtype,
    site: LoraSite,
    rows: LoraRows,
    height: int,
    teams: int,
    tiles: PairTiles | None = None,
) -> None:
    splits, count, columns = planes.shape
    second, third = site.boundaries(columns)
    programs, tiling = _tiling(count, rows, height, tiles)
    launch(
        _expand, (columns // 64, programs, teams),
        LOW=low, POOL=rows.pool.view(torch.int32), HALVES=rows.pool.view(dtype), PLACES=rows.places,
        SCALES=rows.scales, PLANES=planes, site=site.index, rows=count, columns=columns, second=second, third=third,
        width=low.shape[2], stride=rows.rank, splits=splits, LOW_SPLITS=len(low), num_stages=1, **tiling,
    )  # fmt: skip
