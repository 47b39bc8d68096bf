"""CUDA graphs for a CPU: a capture notes each operation with its tensors, and a replay runs those and no Python.

So, as on a card, a value that the host computed stays as it was captured. Memory pools and streams are not modelled.
"""

import contextlib
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

_READ_BY_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not _READ_BY_HOST & set(operation.tags), f"a graph cannot hold {operation}"
        call = partial(operation, *args, **(kwargs or {}))
        if operation._schema.is_mutable:
            self.work.append(call)
            return args[0]
        result = call()
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        if not any(leaf.untyped_storage().data_ptr() in given for leaf in tree_leaves(result)):  # not a view
            self.work.append(partial(_fill, result, call, blank="empty" in operation.__name__))
        return result

    def replay(self):
        for call in self.work:
            call()


def _fill(result, call, blank):
    for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
        old.fill_(torch.nan if old.is_floating_point() else -1) if blank else old.copy_(new)


def install(monkeypatch):
    launch = InterpretedFunction.run

    @contextlib.contextmanager
    def capture(graph, **_):
        def note(*args, **kwargs):
            graph.work.append(partial(launch, *args, **kwargs))

        assert InterpretedFunction.run is launch, "captures cannot nest"
        with monkeypatch.context() as patch, graph:
            patch.setattr(InterpretedFunction, "run", note)
            yield
        assert graph.work, "an empty graph"

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "Stream": object, "graph_pool_handle": object}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
