"""A fault in one request ends that request. A fault in the engine ends them all, and nothing hangs."""

import gc
import signal
import threading
import weakref

import pytest
import torch
from support import pocket
from support.pocket import ANSWERS, GREEDY, HELLO, STORY

from cogmill import LLM, BusyError, EngineError, InputError, ModelError, hardware, limits
from cogmill.engine import loop

ENDLESS = {"min_new_tokens": 60000, "max_new_tokens": 60000}


@pytest.fixture
def roomy():
    with pocket.load("fp16", max_seq_len=65536, max_batch=2) as llm:
        yield llm


def test_nan_ends_its_own_request_and_poisons_no_later_one(tmp_path, device):
    folder = pocket.copy("fp16", tmp_path)
    pocket.edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.nan) is None)
    with LLM(folder, device=device, max_seq_len=256, cache_tokens=256) as llm:
        good, bad = llm.stream(HELLO, **GREEDY), llm.stream([9] * 120)
        with pytest.raises(EngineError, match="NaN"):
            bad.result()
        assert good.result().text == ANSWERS[HELLO]["base"]
        with pytest.raises(EngineError, match="NaN"):
            llm.generate([9] * 255)  # every page now holds NaN
        assert llm.healthy and llm.generate(HELLO, **GREEDY).text == ANSWERS[HELLO]["base"]
        pocket.assert_idle(llm)


def test_a_reader_that_stalls_or_leaves_holds_up_nobody(roomy):
    stalled = roomy.stream(STORY, min_new_tokens=50, max_new_tokens=50)
    next(dropped := roomy.stream(STORY, **ENDLESS))
    del dropped
    pocket.assert_idle(roomy)
    assert roomy.generate(HELLO, **GREEDY).text == ANSWERS[HELLO]["base"]
    assert stalled.result().completion_tokens == 50


@pytest.mark.parametrize("during", ["prefill", "decode"])
def test_a_cancel_leaves_no_trace(roomy, during):
    stream = roomy.stream([5] * 60000 if during == "prefill" else STORY, lora="lora-pirate", min_new_tokens=1000)
    if during == "prefill":
        pocket.eventually(lambda: roomy.stats.running)
    else:
        next(stream), next(stream)
    stream.close()
    assert list(stream) == [] and stream.completion is None
    pocket.assert_idle(roomy)
    assert roomy.generate(HELLO, **GREEDY).text == ANSWERS[HELLO]["base"]


def test_an_engine_failure_reaches_every_request(roomy):
    streams = [roomy.stream(STORY, **ENDLESS) for _ in range(5)]

    def fail(step):
        raise torch.OutOfMemoryError("CUDA out of memory")

    roomy._runtime.launch = fail
    for stream in streams:
        with pytest.raises(EngineError, match=r"engine failed.*out of memory"):
            stream.result()
    assert not roomy.healthy
    with pytest.raises(EngineError, match="engine failed"):
        roomy.batch([HELLO])


def test_a_hung_step_turns_health_bad_and_releases_the_readers(roomy, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(loop, "STALL_SECONDS", 0.05)
    monkeypatch.setattr("cogmill.stream._PATIENCE", 0.02)
    roomy._runtime.launch = lambda step: release.wait() and None
    try:
        with pytest.raises(EngineError, match="a step has run for more than"):
            roomy.generate(HELLO)
        assert not roomy.healthy
        roomy.close()
    finally:
        release.set()


def test_close_ends_requests_and_frees_the_model(roomy):
    stream, model = roomy.stream(STORY, **ENDLESS), weakref.ref(roomy._runtime.runner.forward.stages[0].stage)
    roomy.close()
    assert model() is None and not roomy.healthy
    with pytest.raises(EngineError, match="closed"):
        stream.result()


def test_a_forgotten_model_lives_as_long_as_its_stream():
    stream = pocket.load("fp16").stream(HELLO, **GREEDY)
    thread = stream._engine._thread
    gc.collect()
    assert stream.result().text == ANSWERS[HELLO]["base"]
    del stream
    gc.collect()
    pocket.eventually(lambda: not thread.is_alive())


@pytest.mark.parametrize("method", ["generate", "batch"])
def test_ctrl_c_cancels(roomy, method):
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps the traceback, and so the frames
        getattr(roomy, method)(STORY if method == "generate" else [STORY] * 9, **ENDLESS)
    pocket.assert_idle(roomy)
    assert kept.traceback and roomy.healthy


def test_the_queue_has_a_limit(roomy, monkeypatch):
    monkeypatch.setattr(limits, "WAITING_REQUESTS", 3)
    streams = [roomy.stream(STORY, **ENDLESS) for _ in range(5)]
    with pytest.raises(BusyError, match="3 requests are waiting"):
        roomy.stream(HELLO)
    streams.clear()
    pocket.assert_idle(roomy)


def test_a_context_that_does_not_fit(tmp_path, monkeypatch, caplog):
    pocket.edit_json((folder := pocket.copy("fp16", tmp_path)) / "config.json", max_position_embeddings=131072)
    monkeypatch.setattr(hardware, "free_memory", lambda device: 64 * 2**20)
    with LLM(folder, device="cpu") as llm:
        assert (
            1000 < llm.context_length < 131072 and f"{llm.context_length} tokens, not the model's 131072" in caplog.text
        )
    with pytest.raises(InputError, match=f"max_seq_len=131072 does not fit.*{llm.context_length} tokens do"):
        LLM(folder, device="cpu", max_seq_len=131072)
    monkeypatch.setattr(hardware, "free_memory", lambda device: 2**20)
    with pytest.raises(ModelError, match="too little for a KV cache"):
        LLM(folder, device="cpu")


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_the_containers_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda pid: range(128), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert hardware.cpu_threads(tmp_path) == threads
