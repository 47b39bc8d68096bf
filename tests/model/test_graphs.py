"""Recording graphs while other models in the process do the same."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from cogmill.model import graphs


def test_two_engines_never_capture_at_once(monkeypatch):
    both, overlapped = threading.Barrier(2), []

    @contextlib.contextmanager
    def capture(graph, **_):
        with contextlib.suppress(threading.BrokenBarrierError):
            overlapped.append(both.wait(0.1))
        yield

    stand_ins = {"graph": capture, "CUDAGraph": object, "Stream": object, "graph_pool_handle": object}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    engines = [graphs.DecodeGraphs(lambda rows, adapted: (), [1]) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda engine: engine.record(True), engines))
    assert not overlapped and all(engine.kinds == {True} for engine in engines)
