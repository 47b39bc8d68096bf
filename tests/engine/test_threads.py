import psutil
import torch
from support import pocket

from cogmill import hardware


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_an_idle_model_keeps_no_workers_to_slow_another_down():
    with pocket.load("fp16", threads=3) as llm:
        before = thread_ids()
        first, second = (llm.generate([5, 6, 7], min_new_tokens=8, max_new_tokens=8, seed=1) for _ in range(2))
        pocket.eventually(lambda: thread_ids() <= before, seconds=10)
        assert first == second


def test_a_model_keeps_its_count_of_threads_when_another_loads(monkeypatch):
    counts = []
    with pocket.load("fp16", threads=1) as llm, pocket.load("fp16", threads=3):
        monkeypatch.setattr(hardware, "release_threads", lambda: counts.append(torch.get_num_threads()))
        llm.generate([5, 6, 7], max_new_tokens=2)
        pocket.eventually(lambda: counts)
    assert set(counts) == {1}
