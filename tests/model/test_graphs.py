"""Recording graphs while other models in the process do the same."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from cogmill.model import graphs
from cogmill.model.rows import DecodeInputs


def test_two_engines_never_capture_at_once(monkeypatch):
    both, overlapped = threading.Barrier(2), []

    @contextlib.contextmanager
    def capture(graph, **_):
        with contextlib.suppress(threading.BrokenBarrierError):
            overlapped.append(both.wait(0.1))
        yield

    stand_ins = {"graph": capture, "CUDAGraph": object, "Stream": object, "graph_pool_handle": object}
    stand_ins["current_stream"] = object
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    engines = [graphs.DecodeGraphs(lambda *_: (), DecodeInputs(1, 1, torch.device("cpu")), 1) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda engine: engine.record(None), engines))
    assert not overlapped and all(engine.pads for engine in engines)
