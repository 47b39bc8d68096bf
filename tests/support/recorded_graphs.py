"""CUDA graphs for a CPU: a capture notes each operation with its tensors, and a replay runs those and no Python.

So, as on a card, a value that the host computed stays as it was captured. Memory pools and streams are not modelled.
"""

import contextlib
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from cogmill.kernels.backend import reference_backend
from cogmill.kernels.variants import ATTENTION, operations_of, with_operations

_READ_BY_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Graph(TorchDispatchMode):
    capturing = None

    def __init__(self):
        super().__init__()
        self.work, self.opaque = [], False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if self.opaque:
            return operation(*args, **(kwargs or {}))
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
            patch.setattr(Graph, "capturing", graph)
            patch.setattr(InterpretedFunction, "run", note)
            yield
        assert graph.work, "an empty graph"

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "Stream": object, "graph_pool_handle": object}
    stand_ins |= {"current_stream": lambda: SimpleNamespace(device_index=0), "set_stream": lambda stream: None}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)


def _as_a_kernel(operation):
    """A graph holds the whole call, so it may read tensors on the host as a kernel reads them on the card."""

    def launch(*arguments):
        if (graph := Graph.capturing) is None:
            return operation(*arguments)
        graph.opaque = True
        result = operation(*arguments)
        graph.opaque = False
        call = partial(operation, *arguments)
        graph.work.append(call if result is None else partial(_fill, result, call, blank=False))
        return result

    return launch


def capturable_references(device, dtype):
    """A backend that these graphs can record, and that is far quicker than Triton's interpreter."""
    plain = reference_backend(device, dtype, "")
    kernels = {name: _as_a_kernel(op) for name, op in operations_of(plain).items() if name not in ATTENTION}
    attend = _as_a_kernel(lambda positions, table, *rest: plain.decode_attention(positions, table)(*rest))
    update = _as_a_kernel(lambda planes, *rest: plain.decode.add_lora(planes.clone, *rest))
    kernels["decode_attention"] = partial(partial, attend)
    kernels |= {name: lambda product, *rest: update(product(), *rest) for name in kernels if "add_lora" in name}
    return replace(with_operations(plain, kernels), capturable=True)
