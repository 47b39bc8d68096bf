"""Functions of fixed buffers, recorded as CUDA graphs for each size of batch.

A step with adapters has graphs of its own, for the kinds of site that they change. The base's are under None.
"""

import contextlib
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.layout import Permutation
from cogmill.kernels.ops import Attention, Scoring, SiteKinds, Span
from cogmill.model.rows import DecodeInputs, Row, fields_on, padding

T = TypeVar("T")

# From a step's fields to its results
Decode: TypeAlias = Callable[[Tensor, SiteKinds | None], Sequence[Tensor]]
# From a step's fields and its attention to its hidden states
Prefill: TypeAlias = Callable[[Tensor, Attention, SiteKinds | None], Tensor]
MakeAttention: TypeAlias = Callable[[Sequence[Row], Sequence[Span]], Attention]

# Each size takes a graph for every layer, so there are few. A longer prompt gives each launch enough work to hide it.
PROMPT_SIZES: Sequence[int] = (32, 64, 128, 192, 320)
ADAPTER_SETS = 4  # the most sets of graphs beside the base's

# A capture begins by synchronizing the device, which fails during another engine's capture and spoils that one too.
_RECORDING = threading.Lock()


def batch_sizes(max_batch: int) -> list[int]:
    """Padding costs little, since the weights are read once whatever the batch."""
    return [size for size in (1, 4, 8, 16, *range(32, max_batch, 32)) if size < max_batch] + [max_batch]


def padded_size(sizes: Sequence[int], rows: int) -> int:
    return sizes[bisect_left(sizes, rows)]


class DecodeGraphs:
    """Runs `decode`, from a graph if one is recorded. Graphs share memory, so a result lasts until the next call."""

    def __init__(self, decode: Decode, inputs: DecodeInputs, most_rows: int) -> None:
        self.sizes = batch_sizes(most_rows)
        self._decode, self._inputs, self._padding, self._recorder = decode, inputs, padding(), _Recorder()
        self._recordings: dict[SiteKinds | None, dict[int, tuple[list[Any], Sequence[Tensor]]]] = {}

    def __call__(self, rows: list[Row], kinds: SiteKinds | None) -> Sequence[Tensor]:
        if (recordings := self._recordings.get(kinds)) is None:
            self._inputs.upload(rows)
            return self._launch(len(rows), kinds)
        size = padded_size(self.sizes, len(rows))
        self._inputs.upload(rows + [self._padding] * (size - len(rows)))
        (graph,), outputs = recordings[size]
        graph.replay()
        return outputs

    @property
    def pads(self) -> bool:
        """Whether a step of the base costs as much as one of the next of `sizes`."""
        return None in self._recordings

    def record(self, kinds: SiteKinds | None, sizes: Sequence[int] = ()) -> None:
        """The largest goes first, so that the others fit in the memory that it leaves."""
        self._inputs.upload([self._padding] * self.sizes[-1])
        recordings = {}
        for size in sorted(sizes or self.sizes, reverse=True):
            self._launch(size, kinds)  # compiles and loads the kernels, which a capture does not allow
            recordings[size] = self._recorder.record(partial(self._launch, size, kinds))
        self._recordings[kinds] = recordings

    def forget(self, *, keep_base: bool = False) -> None:
        self._recordings = {kinds: each for kinds, each in self._recordings.items() if keep_base and kinds is None}

    def _launch(self, size: int, kinds: SiteKinds | None) -> Sequence[Tensor]:
        return self._decode(self._inputs.fields[:, :size], kinds)


class _Gap(NamedTuple):
    """An attention call between two graphs: its arguments, and where the next graph reads its result."""

    queries: Tensor
    cache: KVCache
    scoring: Scoring
    permutation: Permutation | None
    result: Tensor


class PromptGraphs:
    """Runs `prefill`, from graphs if they are recorded and the step is short.

    Attention's shapes change with every prompt, so it runs in gaps between the graphs.
    """

    def __init__(self, prefill: Prefill, make_attention: MakeAttention, device: torch.device) -> None:
        self.sizes, self._device, self._make_attention = PROMPT_SIZES, device, make_attention
        self._prefill, self._padding, self._recorder = prefill, padding(), _Recorder()
        self._fields = fields_on(self._device, [self._padding] * self.sizes[-1])
        self._recordings: dict[SiteKinds | None, dict[int, tuple[list[Any], list[_Gap], Tensor]]] = {}
        self._buffers: dict[tuple[int, ...], Tensor] = {}  # all layers and sizes share them

    def __call__(self, rows: list[Row], spans: Sequence[Span], kinds: SiteKinds | None) -> Tensor:
        """Attention does not see the padding, which gets whatever the last call left. Nothing reads it."""
        attention = self._make_attention(rows, spans)
        count, recordings = len(rows), self._recordings.get(kinds)
        if recordings is None or count > self.sizes[-1]:
            return self._prefill(fields_on(self._device, rows), attention, kinds)
        size = padded_size(self.sizes, count)
        self._fields[:, :size] = fields_on(self._device, rows + [self._padding] * (size - count))
        graphs, gaps, hidden = recordings[size]
        for graph, (queries, cache, scoring, permutation, result) in zip(graphs, gaps, strict=False):
            graph.replay()
            result[:count].copy_(attention(queries[:count], cache, scoring, permutation))
        graphs[-1].replay()
        return hidden[:count]

    def record(self, kinds: SiteKinds | None, sizes: Sequence[int] = ()) -> None:
        # Recording runs the step, and the last prompt's rows would write to pages that are no longer theirs.
        self._fields[:] = fields_on(self._device, [self._padding] * self.sizes[-1])
        recordings = {}
        for size in sorted(sizes or self.sizes, reverse=True):
            fields, gaps = self._fields[:, :size], list[_Gap]()
            self._prefill(fields, partial(self._leave_gap, []), kinds)  # loads the kernels, and makes the buffers
            graphs, hidden = self._recorder.record(
                partial(self._prefill, fields, partial(self._leave_gap, gaps), kinds)
            )
            recordings[size] = graphs, gaps, hidden
        self._recordings[kinds] = recordings

    def forget(self, *, keep_base: bool = False) -> None:
        self._recordings = {kinds: each for kinds, each in self._recordings.items() if keep_base and kinds is None}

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
    """Makes graphs that share one pool of memory. After a failure, or once they are all gone, it must make no more."""

    def __init__(self) -> None:
        self._capture = contextlib.ExitStack()
        self._graphs: list[Any] | None = None

    def record(self, function: Callable[[], T]) -> tuple[list[Any], T]:
        """The graphs to replay in turn, and the result that they fill."""
        self._graphs, stream = [], torch.cuda.current_stream()
        try:
            with _RECORDING, self._capture:
                self.cut()
                return self._graphs, function()
        except Exception:
            # When it fails to end a capture, PyTorch stays on the capture's stream and keeps allocating for it.
            torch.cuda.set_stream(stream)
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(stream.device_index, self._pool)
            raise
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

    @cached_property
    def _pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()
