"""A mixture of experts, with no value read on the host.

A program of a product takes a tile of pairs that chose one expert, so only the chosen experts' weights are read. Its
loop is that of an ordinary product, in which a row's sums depend neither on its place in a tile nor on the tile's
height. Each pair has a row of its own in the result, and a last kernel adds a row's pairs in the order of its choices.
"""

from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from cogmill.kernels.experts import Experts, Product, Router, Stack
from cogmill.kernels.ops import ExpertAdapters
from cogmill.kernels.tiles import TILE, Tiles
from cogmill.kernels.triton.activation import gated
from cogmill.kernels.triton.blocks import input_lanes
from cogmill.kernels.triton.common import narrow, relay, row_tile, total, wait
from cogmill.kernels.triton.launch import Launcher
from cogmill.kernels.triton.matmul import (
    blocks_per_program,
    packed_arguments,
    packed_sums,
    plain_sums,
    resources,
    tallest_tile,
)
from cogmill.kernels.triton.routing import Routes, route
from cogmill.kernels.tuning import Tile


@triton.jit
def _feed(
    SOURCE: tl.tensor,
    CHOSEN: tl.tensor,
    PLACES: tl.tensor,
    GATHER: tl.tensor,
    BIAS: tl.tensor,
    X: tl.tensor,
    plane: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    READERS: tl.constexpr,
    SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each pair's input, in its expert's order: its row of SOURCE or, from SPLITS planes, activation(gate) * up."""
    pair, k = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, live = k, k < WIDTH
    relay(PDL)
    if GATHER is not None:
        place = tl.maximum(tl.load(PLACES + tl.load(CHOSEN + pair)), 0)  # nothing reads the pairs of another stack
        at = tl.load(GATHER + place * WIDTH + k, mask=live, other=0)
    if SPLITS == 0:
        x = tl.load(SOURCE + pair // READERS * COLUMNS + at, mask=live)
    else:
        gates = total(SOURCE + pair * COLUMNS + at, plane, live, SPLITS)
        ups = total(SOURCE + pair * COLUMNS + COLUMNS // 2 + at, plane, live, SPLITS)
        if BIAS is not None:
            bias = BIAS + tl.load(CHOSEN + pair) * COLUMNS + at
            gates, ups = gates + tl.load(bias, live, 0.0), ups + tl.load(bias + COLUMNS // 2, live, 0.0)
        if LIMIT is None:
            x = narrow(gated(gates, ups, ACTIVATION), X.dtype.element_ty)
        else:
            gates, ups = tl.minimum(gates, LIMIT), tl.minimum(tl.maximum(ups, -LIMIT), LIMIT)
            x = narrow(gates * (ups + 1) / (1 + tl.exp(-SLOPE * gates)), X.dtype.element_ty)
    tl.store(X + pair * WIDTH + k, x, mask=live)


@triton.jit
def _tile(OWNERS: tl.tensor, PLACES: tl.tensor, PAIRS: tl.tensor, BM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The place in the stack of this program's expert, or -1 if it has no work, and its pairs."""
    owner, pair = tl.load(OWNERS + tl.program_id(0)), tl.load(PAIRS + tl.program_id(0) * BM + tl.arange(0, BM))
    return tl.load(PLACES + owner, mask=owner >= 0, other=-1), pair


@triton.jit
def _store_pairs(acc: tl.tensor, Y: tl.tensor, pair: tl.tensor, plane: tl.tensor, columns: tl.tensor) -> None:
    n = tl.program_id(1) * acc.shape[0] + tl.arange(0, acc.shape[0])
    tl.store(Y + tl.program_id(2) * plane + pair[None, :] * columns + n[:, None], acc, mask=pair[None, :] >= 0)


@triton.jit(do_not_specialize=["blocks", "share", "readers"])
def _packed_experts(
    X: tl.tensor,
    WORDS: tl.tensor,
    LANES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    RUNS: tl.tensor,
    OWNERS: tl.tensor,
    PLACES: tl.tensor,
    PAIRS: tl.tensor,
    Y: tl.tensor,
    plane: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    share: tl.tensor,
    readers: tl.tensor,
    BITS: tl.constexpr,
    UNITS: tl.constexpr,
    FORM: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    BM: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: BM pairs, one tile of outputs, `share` blocks of inputs. A row of X serves `readers` pairs."""
    wait(PDL)
    place, pair = _tile(OWNERS, PLACES, PAIRS, BM)
    if place >= 0:
        tile, first = place * tl.num_programs(1) + tl.program_id(1), tl.program_id(2) * share
        x = X + (pair // readers)[None, :] * (blocks * 128) + tl.arange(0, input_lanes(FORM, BM))[:, None]
        acc = packed_sums(
            tl.zeros((128, BM), tl.float32), x, pair[None, :] >= 0, WORDS, LANES, SCALES, STEPS, RUNS, tile, blocks,
            tl.arange(0, 128), first, tl.minimum(first + share, blocks), BITS, UNITS, FORM, SCALE_SUMS, PTX, False,
        )  # fmt: skip
        _store_pairs(acc, Y, pair, plane, columns)


@triton.jit(do_not_specialize=["readers"])
def _plain_experts(
    X: tl.tensor,
    W: tl.tensor,
    OWNERS: tl.tensor,
    PLACES: tl.tensor,
    PAIRS: tl.tensor,
    Y: tl.tensor,
    plane: tl.tensor,
    columns: tl.tensor,
    inputs: tl.tensor,
    share: tl.tensor,
    readers: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    RAGGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: BM pairs, BN outputs, `share` inputs. A row of X serves `readers` pairs."""
    wait(PDL)
    place, pair = _tile(OWNERS, PLACES, PAIRS, BM)
    if place >= 0:
        n = (place * tl.num_programs(1) + tl.program_id(1)) * BN + tl.arange(0, BN)
        k, first = tl.arange(0, BK), tl.program_id(2) * share
        w = W + n[:, None].to(tl.int64) * inputs + k[None, :]
        x = X + (tl.maximum(pair, 0) // readers)[None, :] * inputs + k[:, None]  # spare pairs are not stored
        acc = plain_sums(tl.zeros((BN, BM), tl.float32), w, x, first, first + share, inputs, BK, RAGGED)
        _store_pairs(acc, Y, pair, plane, columns)


@triton.jit
def _combine(
    PLANES: tl.tensor,
    WEIGHTS: tl.tensor,
    CHOSEN: tl.tensor,
    BIAS: tl.tensor,
    SHARED: tl.tensor,
    LOGITS: tl.tensor,
    Y: tl.tensor,
    COLUMNS: tl.constexpr,
    TOP_K: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARED_SPLITS: tl.constexpr,
    SHARED_COLUMN: tl.constexpr,
    LOGIT_COLUMNS: tl.constexpr,
    LOGIT_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, rows, n = tl.program_id(0), tl.num_programs(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y, live = tl.zeros((BLOCK,), tl.float32), n < COLUMNS
    relay(PDL)
    for choice in tl.static_range(TOP_K):
        pair = row * TOP_K + choice
        y += tl.load(WEIGHTS + pair) * total(PLANES + pair * COLUMNS + n, rows * TOP_K * COLUMNS, live, SPLITS)
        if BIAS is not None:
            y += tl.load(WEIGHTS + pair) * tl.load(BIAS + tl.load(CHOSEN + pair) * COLUMNS + n, live, 0.0)
    if SHARED is not None:
        logit = total(LOGITS + row * LOGIT_COLUMNS + SHARED_COLUMN, rows * LOGIT_COLUMNS, row < rows, LOGIT_SPLITS)
        y += total(SHARED + row * COLUMNS + n, rows * COLUMNS, live, SHARED_SPLITS) / (1 + tl.exp(-logit))
    tl.store(Y + row * COLUMNS + n, y, mask=live)


@dataclass(frozen=True)
class Mix:
    launch: Launcher
    decodes: bool  # and so splits its products' inputs, and scales sums, as `matmul.decode` does
    block: int  # what one program of the small kernels takes
    tallest: int  # pairs in a tile. Scaled sums take a second accumulator, which at 64 spills on cards before Hopper.

    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        router: Router,
        experts: Experts,
        shared: Tensor | None,
        adapters: ExpertAdapters | None = None,
    ) -> Tensor:
        card, rows, columns = self.launch.card, len(x), experts.down.columns
        # Room for twice an even share: a second tile would read and unpack its expert's weights again.
        busy = (
            rows
            if rows >= self.launch.tuning.dense_rows
            else min(rows, triton.cdiv(2 * rows * router.top_k, experts.count))
        )
        limits = [tallest_tile(card, stack.weight) for stack in (*experts.gate_up.stacks, *experts.down.stacks)]
        height = min(self.tallest, row_tile(card, busy), *limits)
        routes = route(self.launch, logits, router, experts.count, height, self.block)
        product = partial(self._product, experts=experts, routes=routes, dtype=x.dtype)
        if adapters is None:
            planes = product(product(x, experts.gate_up), experts.down)
        else:
            both = adapters.add(partial(product, x, experts.gate_up), x, adapters.gate_up, adapters.rows, routes.chosen)
            inner = self._inputs(both, None, experts.down.inputs, experts, routes, x.dtype)
            down = partial(product, inner, experts.down)
            planes = adapters.add(down, inner, adapters.down, adapters.rows, routes.chosen)
        y = logits.new_empty(1, rows, columns)
        shared = None if router.shared_column is None else shared
        self.launch(
            _combine, (rows, triton.cdiv(columns, self.block)),
            PLANES=planes, WEIGHTS=routes.weights, SHARED=shared, LOGITS=logits, Y=y, COLUMNS=columns,
            TOP_K=router.top_k, SPLITS=len(planes), SHARED_SPLITS=0 if shared is None else len(shared),
            SHARED_COLUMN=router.shared_column, LOGIT_COLUMNS=logits.shape[2], LOGIT_SPLITS=len(logits),
            BIAS=experts.down.bias, CHOSEN=None if experts.down.bias is None else routes.chosen, BLOCK=self.block,
        )  # fmt: skip
        return y

    def _product(
        self, source: Tensor, product: Product, experts: Experts, routes: Routes, dtype: torch.dtype
    ) -> Tensor:
        """Planes [splits, pairs, columns]. `source` has a row for each row or pair, or is the planes of gate and up."""
        card, top_k, (tiles, height) = self.launch.card, routes.chosen.shape[1], routes.tiles.pairs.shape
        blocks, splits = triton.cdiv(product.inputs, TILE), 1
        if self.decodes:  # as suits one row, whose experts together are one wide matrix
            splits = triton.cdiv(blocks, blocks_per_program(card, top_k * product.columns // TILE, blocks))
        y = source.new_empty(splits, routes.chosen.numel(), product.columns, dtype=torch.float32)
        for stack in product.stacks:
            x = self._inputs(source, stack, product.inputs, experts, routes, dtype)
            share = triton.cdiv(triton.cdiv(x.shape[1], TILE), splits)
            common = {
                "X": x, "OWNERS": routes.tiles.owners, "PLACES": stack.places, "PAIRS": routes.tiles.pairs,
                "Y": y[..., stack.first :], "plane": y.stride(0), "columns": product.columns,
                "readers": routes.chosen.numel() // len(x), "BM": height,
                **resources(card, stack.weight, Tile(height, TILE)),
            }  # fmt: skip
            if isinstance(stack.weight, Tiles):
                packed = packed_arguments(card, stack.weight, scale_sums=self.decodes)
                self.launch(_packed_experts, (tiles, stack.columns // TILE, splits), share=share, **packed, **common)
            else:
                width, depth = (64, 128) if self.decodes else (128, 64)
                self.launch(
                    _plain_experts, (tiles, stack.columns // width, splits),
                    W=stack.weight, inputs=product.inputs, share=share * TILE, BN=width, BK=depth,
                    RAGGED=product.inputs % depth != 0, **common,
                )  # fmt: skip
        return y

    def _inputs(
        self, source: Tensor, stack: Stack | None, inputs: int, experts: Experts, routes: Routes, dtype: torch.dtype
    ) -> Tensor:
        """In the order that the stack's matrices want, or with no stack in natural order."""
        activates, (places, gather) = source.dim() == 3, (None, None) if stack is None else (stack.places, stack.gather)
        if gather is None and not activates:
            return source
        width = inputs if gather is None else gather.shape[1]
        x = source.new_empty(routes.chosen.numel(), width, dtype=dtype)
        limit, slope = experts.clamp or (None, None)
        self.launch(
            _feed, (len(x), triton.cdiv(width, self.block)),
            SOURCE=source, CHOSEN=routes.chosen, PLACES=places, GATHER=gather, X=x,
            plane=source.stride(0), COLUMNS=source.shape[-1], WIDTH=width, READERS=len(x) // source.shape[-2],
            SPLITS=len(source) if activates else 0, BIAS=experts.gate_up.bias if activates else None,
            ACTIVATION=experts.activation, LIMIT=limit, SLOPE=slope, BLOCK=self.block,
        )  # fmt: skip
        return x


prefill = partial(Mix, decodes=False, block=1024, tallest=64)
decode = partial(Mix, decodes=True, block=128, tallest=32)
