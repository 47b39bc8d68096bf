"""Recording a step's calls and replaying them from C, which does for a CPU what a CUDA graph does for a card.

A recording holds every kernel that the step called through the library, and every PyTorch operation between them. Each
run of kernels is replayed by one team of threads. As in a graph, the step's shapes and Python values must not change.
A step that reads a tensor on the host cannot be recorded, and goes on running as it is.
"""

import logging
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cogmill.kernels.cpu import library

log = logging.getLogger(__name__)

PLAIN_RUNS = 1  # before a step is recorded, in which it makes whatever it keeps

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty.memory_format, _aten.new_empty.default, _aten.empty_like.default}
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}  # which go past PyTorch's dispatcher
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class _Recording(NamedTuple):
    work: list[Callable[[], object]]
    results: Sequence[Tensor]
    kept: list[Tensor]  # the kernels hold their addresses


class Replays:
    """A step, as a function of a buffer and a hashable setting. Its results last until the next call."""

    def __init__(self, step: Callable[[Tensor, Any], Sequence[Tensor]]) -> None:
        self._step, self._memory = step, _SharedMemory()
        self._runs = Counter[Hashable]()
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, fields: Tensor, setting: Hashable) -> Sequence[Tensor]:
        key = fields.data_ptr(), fields.shape, setting
        if (recording := self._recordings.get(key)) is not None:
            for work in recording.work:
                work()
            return recording.results
        self._runs[key] += 1
        if self._runs[key] != PLAIN_RUNS + 1:
            return self._step(fields, setting)

        recorder = _Recorder(self._memory)
        results = recorder.run(partial(self._step, fields, setting))
        if recorder.obstacle is None:
            self._recordings[key] = _Recording(recorder.work, results, recorder.kept)
        else:
            log.debug("A step cannot be replayed, because it calls %s", recorder.obstacle)
        return results


class _SharedMemory:
    """What recorded steps allocate. A block is lent again once its tensor is gone, so that it stays in the caches."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}  # by address
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size

    def lend(self, like: Tensor) -> Tensor:
        size = 1 << max(6, (like.nbytes - 1).bit_length())
        block = self._free[size].pop() if self._free[size] else torch.empty(size, dtype=torch.uint8)
        self._blocks[block.data_ptr()] = block
        loan = block.numpy()  # it lives for as long as any view of the tensor that is made from it
        weakref.finalize(loan, self._free[size].append, block).atexit = False
        return torch.from_numpy(loan).view(like.dtype).as_strided(like.shape, like.stride())

    def owns(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._blocks

    def without_loan(self, value: Any) -> Any:
        """The same tensors, in a form that does not keep their blocks from being lent again."""

        def alias(tensor: Tensor) -> Tensor:
            if not self.owns(tensor):
                return tensor
            block = self._blocks[_address(tensor)].view(tensor.dtype)
            return block.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        return tree_map_only(Tensor, alias, value)


class _Recorder(TorchDispatchMode):
    def __init__(self, memory: _SharedMemory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.work: list[Callable[[], object]] = []
        self.kept: list[Tensor] = []
        self.obstacle: object = None
        self._memory = memory
        self._calls: list[bytes] = []  # since the last PyTorch operation

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch would import its compiler, which takes seconds

    def run(self, step: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        listening = library.listener.set(self._add_call)
        try:
            with _HostReads(self), self:
                results = step()
        finally:
            library.listener.reset(listening)
        self._end_calls()
        return tuple(map(self._memory.without_loan, results))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # an operation that is made of others does not tell what they do
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operation(*args, **kwargs)
        if operation in _ALLOCATIONS:
            return self._memory.lend(result)

        outputs = [leaf for leaf in tree_leaves(result) if leaf is not None]
        from_host = operation is _aten.lift_fresh.default
        if from_host or _UNREPEATABLE & set(operation.tags) or not all(isinstance(leaf, Tensor) for leaf in outputs):
            self.obstacle = operation
            return result
        given = {_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        makes_tensors = any(_address(output) not in given for output in outputs)
        if makes_tensors or operation._schema.is_mutable:  # or else it is a view
            self._end_calls()
            again = partial(operation, *self._memory.without_loan(args), **self._memory.without_loan(kwargs))
            self.work.append(partial(_refill, self._memory.without_loan(result), again) if makes_tensors else again)
        return result

    def _add_call(self, call: library.Call) -> None:
        self._calls.append(call.words)
        self.kept += [tensor for tensor in call.tensors if not self._memory.owns(tensor)]

    def _end_calls(self) -> None:
        if self._calls:
            self.work.append(partial(library.run, b"".join(self._calls)))
            self._calls.clear()


class _HostReads(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HOST_READS:
            self._recorder.obstacle = function
        return function(*args, **(kwargs or {}))


def _refill(results: Tensor | Sequence[Tensor], operation: Callable[[], Any]) -> None:
    if isinstance(results, Tensor):
        results.copy_(operation())
    else:
        for old, new in zip(results, operation(), strict=True):
            old.copy_(new)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
