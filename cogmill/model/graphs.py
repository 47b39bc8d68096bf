"""Functions of fixed buffers, recorded as CUDA graphs for each size of batch."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Attention, Scoring

T = TypeVar("T")

# (rows, whether adapters are applied) → the step's results
Decode: TypeAlias = Callable[[int, bool], Sequence[Tensor]]
# (rows, attention) → hidden states
Prefill: TypeAlias = Callable[[int, Attention], Tensor]

# Each size takes a graph for every layer, so there are few. A longer prompt gives each launch enough work to hide it.
PROMPT_SIZES: Sequence[int] = (32, 64, 128, 192, 320)

# A capture begins by synchronizing the device, which fails during another engine's capture and spoils that one too.
_RECORDING = threading.Lock()


def batch_sizes(max_batch: int) -> list[int]:
    """Padding costs little, since the weights are read once whatever the batch."""
    return [size for size in (1, 4, 8, 16, *range(32, max_batch, 32)) if size < max_batch] + [max_batch]


def padded_size(sizes: Sequence[int], rows: int) -> int:
    return sizes[bisect_left(sizes, rows)]


class DecodeGraphs:
    """`decode`, replayed. The graphs share their memory, so a result lasts only until the next call."""

    def __init__(self, decode: Decode, sizes: Sequence[int]) -> None:
        self._decode, self.sizes, self.kinds = decode, sizes, set[bool]()
        self._recorder: _Recorder | None = None
        self._recordings: dict[tuple[int, bool], tuple[list[Any], Sequence[Tensor]]] = {}

    def record(self, adapted: bool) -> None:
        """The largest first, so that the others fit in the memory that it leaves."""
        self._recorder = self._recorder or _Recorder()
        for rows in sorted(self.sizes, reverse=True):
            self._decode(rows, adapted)  # compiles and loads the kernels, which a capture does not allow
            self._recordings[rows, adapted] = self._recorder.record(partial(self._decode, rows, adapted))
        self.kinds.add(adapted)

    def __call__(self, rows: int, adapted: bool) -> Sequence[Tensor]:
        (graph,), outputs = self._recordings[rows, adapted]
        graph.replay()
        return outputs


class _Gap(NamedTuple):
    """An attention call between two graphs: its arguments, and where the next graph reads its result."""

    queries: Tensor
    cache: KVCache
    scoring: Scoring
    permutation: Permutation | None
    result: Tensor


class PromptGraphs:
    """`prefill`, replayed. Attention's shapes change with every prompt, so it runs in gaps between the graphs."""

    def __init__(self, prefill: Prefill, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self._recorder, self._recordings = _Recorder(), {}
        self._buffers: dict[tuple[int, ...], Tensor] = {}  # all layers and sizes share them
        for rows in sorted(sizes, reverse=True):
            gaps: list[_Gap] = []
            prefill(rows, partial(self._leave_gap, []))  # loads the kernels, and makes the buffers
            graphs, hidden = self._recorder.record(partial(prefill, rows, partial(self._leave_gap, gaps)))
            self._recordings[rows] = graphs, gaps, hidden

    def __call__(self, rows: int, attention: Attention) -> Tensor:
        """Attention sees the first `rows` alone. The padding gets whatever the last call left, and nothing reads it."""
        graphs, gaps, hidden = self._recordings[padded_size(self.sizes, rows)]
        for graph, (queries, cache, scoring, permutation, result) in zip(graphs, gaps, strict=False):
            graph.replay()
            result[:rows].copy_(attention(queries[:rows], cache, scoring, permutation))
        graphs[-1].replay()
        return hidden[:rows]

    def _leave_gap(
        self, gaps: list[_Gap], queries: Tensor, cache: KVCache, scoring: Scoring, permutation: Permutation | None
    ) -> Tensor:
        _, heads, size = queries.shape
        kept = self._buffer(queries, heads, size).copy_(queries)
        result = self._buffer(queries, heads * size if permutation is None else permutation.width)
        gaps.append(_Gap(kept, cache, scoring, permutation, result))
        self._recorder.cut()
        return result

    def _buffer(self, like: Tensor, *shape: int) -> Tensor:
        if shape not in self._buffers:
            self._buffers[shape] = like.new_zeros(self.sizes[-1], *shape)
        return self._buffers[shape][: len(like)]


class _Recorder:
    """Graphs that share one pool of memory."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._capture = ExitStack()
        self._graphs: list[Any] | None = None

    def record(self, function: Callable[[], T]) -> tuple[list[Any], T]:
        """The graphs to replay in turn, and the result that they fill."""
        self._graphs = []
        try:
            with _RECORDING, self._capture:
                self.cut()
                return self._graphs, function()
        finally:
            self._graphs = None

    def cut(self) -> None:
        """While recording, end this graph and begin the next."""
        if self._graphs is not None:
            self._capture.close()
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            self._capture.enter_context(
                torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
            )
