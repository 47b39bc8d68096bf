"""Flash attention for prompts: the flash-attn package if it is installed, else the copy inside PyTorch.

Both are called in their variable-length form. It takes all of a step's prompts at once, aligns the causal mask to the
end of the keys, and never splits the keys among programs, so a row's sums do not depend on the other rows.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.layout import Permutation, permuted
from cogmill.kernels.ops import Span
from cogmill.kernels.transfer import to_device

# torch 2.11 takes grouped KV heads as they come, and later releases want to be told.
_GROUPED_HEADS: dict[str, Any] = dict.fromkeys({"enable_gqa"} & inspect.signature(varlen_attn).parameters.keys(), True)


class Packing(NamedTuple):
    """Where each prompt's queries and keys start, and bounds on their lengths. Both kernels take them in this order."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


# q, k, v, their packing, the scale, and how many earlier tokens a query sees (-1 for all)
Flash: TypeAlias = Callable[[Tensor, Tensor, Tensor, Packing, float, int], Tensor]


def torch_flash(q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float, back: int) -> Tensor:
    out = varlen_attn(q, k, v, *packing, scale=scale, window_size=(back, 0), **_GROUPED_HEADS)
    assert isinstance(out, Tensor)
    return out


def package_flash(q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float, back: int) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    out: Tensor = flash_attn_varlen_func(q, k, v, *packing, softmax_scale=scale, causal=True, window_size=(back, 0))
    return out


@cache
def best_flash() -> tuple[str, Flash]:
    try:
        import flash_attn
    except ImportError:  # also what a build for another torch raises
        return "PyTorch's flash attention", torch_flash
    return f"flash-attn {flash_attn.__version__}", package_flash


class PrefillAttention:
    def __init__(self, spans: Sequence[Span], device: torch.device, flash: Flash | None = None) -> None:
        self._flash = flash or best_flash()[1]
        queries, keys = [span.stop - span.start for span in spans], [span.stop for span in spans]
        starts = [to_device([0, *accumulate(counts)], torch.int32, device) for counts in (queries, keys)]
        # A longest query of 1 would select the decoding kernel, which does split the keys.
        self._packing = Packing(starts[0], starts[1], max(2, *queries), max(2, *keys))
        slots = [(np.array(span.pages)[:, None] * PAGE + np.arange(PAGE)).ravel()[: span.stop] for span in spans]
        self._slots = to_device(np.concatenate(slots), torch.int32, device)

    def __call__(self, queries: Tensor, cache: KVCache, window: int | None, permutation: Permutation | None) -> Tensor:
        size, (keys, values) = cache.head_dim, cache.read(self._slots)
        if size % 8:
            queries, keys, values = (functional.pad(x, (0, -size % 8)) for x in (queries, keys, values))
        # A window that no prompt reaches would select the kernel without one, whose tiles differ on some cards.
        packing = self._packing._replace(most_keys=max(self._packing.most_keys, window or 0))
        out = self._flash(queries, keys, values, packing, size**-0.5, -1 if window is None else window - 1)
        return permuted(out[..., :size].flatten(1), permutation)
