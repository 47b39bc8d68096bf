"""Choosing each row's experts, and sorting the choices into tiles. Choice c of row r is pair `r * top_k + c`."""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.experts import Router
from cogmill.kernels.triton.common import relay, total
from cogmill.kernels.triton.launch import Launcher


@triton.jit
def _route(
    LOGITS: tl.tensor,
    CHOSEN: tl.tensor,
    WEIGHTS: tl.tensor,
    SCALES: tl.tensor,
    plane: tl.tensor,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    COUNT: tl.constexpr,
    BINS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, BINS)
    live = expert < COUNT
    relay(PDL)
    logits = tl.where(live, total(LOGITS + row * COLUMNS + expert, plane, live, SPLITS), -float("inf"))
    # Whatever the logits hold, the choices must be real experts: they become addresses.
    keys = tl.where(live, tl.where(logits > -3e38, logits, -3e38), -float("inf"))
    choice = tl.full((BINS,), TOP_K, tl.int32)
    for c in range(TOP_K):
        best = expert == tl.min(tl.where(keys == tl.max(keys), expert, BINS))
        choice, keys = tl.where(best, c, choice), tl.where(best, -float("inf"), keys)
    shares = tl.exp(logits - tl.max(logits))
    shares /= tl.sum(tl.where(choice < TOP_K, shares, 0.0) if NORMALIZE else shares)
    if SCALES is not None:
        shares *= tl.load(SCALES + expert, live, 0.0)
    tl.store(CHOSEN + row * TOP_K + choice, expert, mask=choice < TOP_K)
    tl.store(WEIGHTS + row * TOP_K + choice, shares, mask=choice < TOP_K)


@triton.jit(do_not_specialize=["pairs", "tiles", "height"])
def _group(
    CHOSEN: tl.tensor,
    PAIRS: tl.tensor,
    OWNERS: tl.tensor,
    pairs: tl.tensor,
    tiles: tl.tensor,
    height: tl.tensor,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: one expert's tiles, and its share of those that nobody needs."""
    expert, bins, counts = tl.program_id(0), tl.arange(0, BINS), tl.zeros((BINS,), tl.int32)
    relay(PDL)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(CHOSEN + pair, mask=pair < pairs, other=0), BINS, mask=pair < pairs)
    needed = tl.cdiv(counts, height)
    first, count = tl.sum(tl.where(bins < expert, needed, 0)), tl.sum(tl.where(bins == expert, counts, 0))
    for tile in range(tl.sum(needed) + expert, tiles, tl.num_programs(0)):
        tl.store(OWNERS + tile, -1)
    if count > 0:
        slot, last = first * height, first + tl.cdiv(count, height)
        for tile in range(first, last):
            tl.store(OWNERS + tile, expert)
        spare = slot + count + tl.arange(0, 64)
        tl.store(PAIRS + spare, -1, mask=spare < last * height)
        for start in range(0, pairs, BLOCK):
            pair = start + tl.arange(0, BLOCK)
            own = (tl.load(CHOSEN + pair, mask=pair < pairs, other=-1) == expert).to(tl.int32)
            tl.store(PAIRS + slot + tl.cumsum(own) - 1, pair, mask=own > 0)
            slot += tl.sum(own)


@dataclass(frozen=True)
class PairTiles:
    """A step's pairs by expert. Every shape follows from the number of rows alone, so a graph can hold them."""

    owners: Tensor  # int32 [tiles]: each tile's expert, or -1 for a tile that this step does not need
    pairs: Tensor  # int32 [tiles, height]: those that chose a tile's owner, then -1

    @classmethod
    def allocate(cls, chosen: Tensor, count: int, height: int) -> Self:
        """For choices among `count` experts, with up to 64 pairs in a tile."""
        pairs = chosen.numel()
        tiles = (pairs + min(count, pairs) * (height - 1)) // height  # at worst, each expert's last tile has one pair
        return cls(chosen.new_empty(tiles), chosen.new_empty(tiles, height))

    def fill(self, launch: Launcher, chosen: Tensor, count: int, block: int) -> None:
        """`block` is how many pairs are sorted at once."""
        tiles, height = self.pairs.shape
        launch(
            _group, (count,),
            CHOSEN=chosen, PAIRS=self.pairs, OWNERS=self.owners, pairs=chosen.numel(), tiles=tiles, height=height,
            BINS=_bins(count), BLOCK=block, num_warps=1 if block <= 128 else 4,
        )  # fmt: skip


@dataclass(frozen=True)
class Routes:
    chosen: Tensor  # int32 [rows, top_k]: experts, best first
    weights: Tensor  # float32 [rows, top_k]
    tiles: PairTiles


def route(launch: Launcher, logits: Tensor, router: Router, count: int, height: int, block: int) -> Routes:
    """Among `count` experts, into tiles of that height."""
    splits, rows, columns = logits.shape
    chosen = logits.new_empty(rows, router.top_k, dtype=torch.int32)
    routes = Routes(chosen, logits.new_empty(rows, router.top_k), PairTiles.allocate(chosen, count, height))
    launch(
        _route, (rows,),
        LOGITS=logits, CHOSEN=chosen, WEIGHTS=routes.weights, SCALES=router.scales, plane=rows * columns,
        COLUMNS=columns, SPLITS=splits, COUNT=count, BINS=_bins(count), TOP_K=router.top_k,
        NORMALIZE=router.normalize, num_warps=1,
    )  # fmt: skip
    routes.tiles.fill(launch, chosen, count, block)
    return routes


def _bins(count: int) -> int:
    return int(max(32, triton.next_power_of_2(count)))
