"""Flash attention for prompts: the flash-attn package if it is installed, else the copy inside PyTorch.

Both are called in their variable-length form. It takes all of a step's prompts at once, aligns the causal mask to the
end of the keys, and never splits the keys among programs, so a row's sums do not depend on the other rows.
PyTorch's has no soft cap, no sinks and no heads above 256, so such a layer takes a kernel of our own, which works the
same way.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.layout import Permutation, permuted
from cogmill.kernels.ops import Scoring, Span
from cogmill.kernels.transfer import to_device
from cogmill.kernels.triton.attention import LOG2_E, scored
from cogmill.kernels.triton.common import dot, rounded, wait
from cogmill.kernels.triton.launch import Launcher

# The public `varlen_attn` wraps this in a custom operator, whose first call imports torch._dynamo. That takes 1.5 s,
# and fails for a user with no name. Releases after 2.11 keep a row's sums apart from the batch only with one split.
_FORWARD = torch.ops.aten._flash_attention_forward.default
_ONE_SPLIT = {argument.name: 1 for argument in _FORWARD._schema.arguments if argument.name == "num_splits"}


class Packing(NamedTuple):
    """Where each prompt's queries and keys start, and bounds on their lengths. Both kernels take them in this order."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


# q, k, v, their packing, the scale, and how many earlier tokens a query sees (-1 for all)
Flash: TypeAlias = Callable[[Tensor, Tensor, Tensor, Packing, float, int], Tensor]


def torch_flash(q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float, back: int) -> Tensor:
    out: Tensor = _FORWARD(
        q, k, v, *packing, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale,
        window_size_left=back, window_size_right=0, **_ONE_SPLIT,
    )[0]  # fmt: skip
    return out


def package_flash(q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float, back: int) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    out: Tensor = flash_attn_varlen_func(q, k, v, *packing, softmax_scale=scale, causal=True, window_size=(back, 0))
    return out


@triton.jit
def _flash(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    QUERY_STARTS: tl.tensor,
    KEY_STARTS: tl.tensor,
    SINKS: tl.tensor,
    OUT: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BACK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: one head of BM of a prompt's queries. Keys come in tiles that start at multiples of BN."""
    head, prompt = tl.program_id(1), tl.program_id(2)
    d = tl.arange(0, max(16, triton.next_power_of_2(HEAD_DIM)))[None, :]
    wait(PDL)
    first_query, first_key = tl.load(QUERY_STARTS + prompt), tl.load(KEY_STARTS + prompt)
    queries, keys = tl.load(QUERY_STARTS + prompt + 1) - first_query, tl.load(KEY_STARTS + prompt + 1) - first_key
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM  # those with the most keys go first
    if first < queries:
        m, start = first + tl.arange(0, BM)[:, None], first + keys - queries
        at, live = ((first_query + m) * HEADS + head) * HEAD_DIM + d, (m < queries) & (d < HEAD_DIM)
        q, t = tl.load(Q + at, mask=live, other=0.0), tl.arange(0, BN)
        top = tl.full((BM,), -1e30, tl.float32)  # finite, since a query may see nothing in a tile
        mass, acc = tl.zeros((BM,), tl.float32), tl.zeros(q.shape, tl.float32)
        within = t[:, None] * KEY_STRIDE + head // GROUP * HEAD_DIM + d
        for n in range(0 if BACK < 0 else tl.maximum(start - BACK, 0) // BN * BN, tl.minimum(start + BM, keys), BN):
            tile, held = (first_key + n).to(tl.int64) * KEY_STRIDE, (n + t[:, None] < keys) & (d < HEAD_DIM)
            products = dot(q, tl.trans(tl.load(K + tile + within, held, 0.0)), tl.zeros((BM, BN), tl.float32))
            age = m + keys - queries - n - t[None, :]
            seen = age >= 0 if BACK < 0 else (age >= 0) & (age <= BACK)
            scores = tl.where(seen, scored(products, SCALE, CAP), float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            acc = dot(rounded(weights, q.dtype), tl.load(V + tile + within, held, 0.0), acc * fade[:, None])
            mass, top = mass * fade + tl.sum(weights, 1), new_top
        if SINKS is not None:
            mass += tl.exp2(tl.load(SINKS + head) * LOG2_E - top)
        tl.store(OUT + at, rounded(acc / tl.maximum(mass, 1.0)[:, None], q.dtype), mask=live)


def own_flash(
    launch: Launcher, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float, back: int
) -> Tensor:
    (_, heads, size), out = q.shape, q.new_empty(q.shape)
    height, depth = (PAGE, 32) if size <= 256 else (16, 16)
    launch(
        _flash, (triton.cdiv(packing.most_queries, height), heads, len(packing.key_starts) - 1),
        Q=q, K=k, V=v, QUERY_STARTS=packing.query_starts, KEY_STARTS=packing.key_starts, SINKS=scoring.sinks, OUT=out,
        HEADS=heads, GROUP=heads // k.shape[1], HEAD_DIM=size, KEY_STRIDE=k.stride(0), SCALE=scale, CAP=scoring.cap,
        BACK=back, BM=height, BN=depth, num_warps=4 if size <= 128 else 8, num_stages=2,
    )  # fmt: skip
    return out


@cache
def best_flash() -> tuple[str, Flash]:
    try:
        import flash_attn
    except ImportError:  # also what a build for another torch raises
        return "PyTorch's flash attention", torch_flash
    return f"flash-attn {flash_attn.__version__}", package_flash


class PrefillAttention:
    def __init__(
        self, launch: Launcher, spans: Sequence[Span], device: torch.device, flash: Flash | None = None
    ) -> None:
        self._launch, self._flash = launch, flash or best_flash()[1]
        queries, keys = [span.stop - span.start for span in spans], [span.stop for span in spans]
        starts = [to_device([0, *accumulate(counts)], torch.int32, device) for counts in (queries, keys)]
        # A longest query of 1 would select the decoding kernel, which does split the keys.
        self._packing = Packing(starts[0], starts[1], max(2, *queries), max(2, *keys))
        slots = [(np.array(span.pages)[:, None] * PAGE + np.arange(PAGE)).ravel()[: span.stop] for span in spans]
        self._slots = to_device(np.concatenate(slots), torch.int32, device)

    def __call__(self, queries: Tensor, cache: KVCache, scoring: Scoring, permutation: Permutation | None) -> Tensor:
        size, window, (keys, values) = cache.head_dim, scoring.window, cache.read(self._slots)
        if size % 8:
            queries, keys, values = (functional.pad(x, (0, -size % 8)) for x in (queries, keys, values))
        # A window that no prompt reaches would select the kernel without one, whose tiles differ on some cards.
        packing = self._packing._replace(most_keys=max(self._packing.most_keys, window or 0))
        is_plain = scoring.cap is None and scoring.sinks is None and size <= 256
        flash = self._flash if is_plain else partial(own_flash, self._launch, scoring)
        out = flash(queries, keys, values, packing, scoring.scale, -1 if window is None else window - 1)
        return permuted(out[..., :size].flatten(1), permutation)
