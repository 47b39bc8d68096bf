"""How `cogmill serve` ends."""

import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import pocket
from support.pocket import POCKET

from bench.cog_client import Server, cancelled_at_once, cog_server, is_running, post, stalled_upload
from cogmill import limits
from cogmill.serving.access import Access
from cogmill.serving.cog.gate import gate
from cogmill.serving.cog.supervisor import _fault

MODEL = ("--model", POCKET / "fp16", "--max-seq-len", 4096, "--threads", 1)


def assert_ended(family):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    pocket.eventually(lambda: not any(map(running, family)))


def last_line(server):
    return server.log.read_text().splitlines()[-1]


@pytest.mark.parametrize("api", ["cog", "openai"])
def test_a_failed_load_ends_the_command_and_says_why(tmp_path, api):
    with contextlib.closing(Server("--api", api, "--model", "/no/such/model", log=tmp_path / "log")) as server:
        assert server.process.wait(120) == 1
    assert last_line(server).startswith("error: ") and "/no/such/model does not exist" in last_line(server)


@pytest.mark.parametrize(("generation", "reason"), [(1, "server ended with SIGKILL"), (2, "worker has died")])
def test_a_killed_server_or_worker_ends_the_command_and_says_why(tmp_path, generation, reason):
    with cog_server(*MODEL, log=tmp_path / "log") as server:
        family = server.family()
        family[generation].kill()
        assert server.process.wait(60) == 1
        assert last_line(server).startswith(f"error: Cog's {reason}")
        assert_ended(family)


def test_sigterm_reaches_the_server_which_finishes_its_request(tmp_path):
    with cog_server(*MODEL, log=tmp_path / "log") as server, ThreadPoolExecutor(1) as pool:
        family = server.family()
        reply = pool.submit(post, server.url, {"min_tokens": 1000, "max_tokens": 1000}, identity="last")
        pocket.eventually(lambda: is_running(server.url, "last"))
        server.process.send_signal(signal.SIGTERM)
        assert reply.result().json()["metrics"]["output_token_count"] == 1000
        assert server.process.wait(60) == 0
        assert_ended(family)


def test_early_cancels_with_a_json_log_and_then_no_orphan_after_sigkill(tmp_path):
    with cog_server(*MODEL, log=tmp_path / "log", environment=os.environ | {"LOG_FORMAT": "json"}) as server:
        for n in range(20):
            reply = cancelled_at_once(server.url, {"min_tokens": 3000, "max_tokens": 3000}, f"early-{n}")
            assert reply["metrics"].get("output_token_count", 0) < 3000
        family = server.family()
        server.process.kill()
        assert_ended(family)


def test_a_failed_engine_is_a_fault_and_a_slow_health_check_is_not():
    def fault(reason):
        return _fault({"status": "UNHEALTHY", "user_healthcheck_error": reason})

    assert "the engine has failed" in str(fault("Healthcheck failed: user-defined healthcheck returned False"))
    assert fault("healthcheck timed out") is None
    assert fault("Healthcheck failed: user-defined healthcheck timed out after 5.0 seconds") is None


def test_the_gate_hangs_up_on_both_sides_of_an_upload_that_stalls(monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        gate("127.0.0.1", port, Access()) as inner,
        socket.create_server(inner) as cog,
        stalled_upload(f"http://127.0.0.1:{port}/predictions", 10) as connection,
        cog.accept()[0] as passed_on,
    ):
        passed_on.settimeout(60)
        assert passed_on.makefile("rb").read().startswith(b"POST /predictions HTTP/1.1\r\nConnection: close\r\n")
        with pytest.raises(ConnectionError):
            connection.getresponse()
