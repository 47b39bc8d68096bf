"""A function of fixed buffers, recorded as one CUDA graph for each size of batch."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

# (rows, whether adapters are applied) → (logits, tokens)
Decode: TypeAlias = Callable[[int, bool], tuple[Tensor, Tensor]]


def batch_sizes(max_batch: int) -> list[int]:
    """Padding costs little, since the weights are read once whatever the batch."""
    return [size for size in (1, 4, 8, 16, *range(32, max_batch, 32)) if size < max_batch] + [max_batch]


def padded_size(sizes: Sequence[int], rows: int) -> int:
    return sizes[bisect_left(sizes, rows)]


def capture(decode: Decode, sizes: Sequence[int], *, adapters: bool) -> Decode:
    """`decode`, replayed. The graphs share their memory, so a result lasts only until the next call."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    graphs = {}
    for rows in sorted(sizes, reverse=True):  # the largest first, so that the others fit in what it leaves
        for adapted in (True, False) if adapters else (False,):
            decode(rows, adapted)  # compiles and loads the kernels, which a capture does not allow
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                graphs[rows, adapted] = graph, decode(rows, adapted)

    def replay(rows: int, adapted: bool) -> tuple[Tensor, Tensor]:
        graph, outputs = graphs[rows, adapted]
        graph.replay()
        return outputs

    return replay
