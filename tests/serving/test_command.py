"""`cogmill serve --api openai` in a process of its own. A start takes seconds, so there is only one."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from support import pocket
from support.openai_server import ENDLESS, command, load, metrics
from support.pocket import ANSWERS, HELLO

BASE = {"model": "gptq-4bit", "temperature": 0}


def test_the_command_from_its_start_to_sigterm(tmp_path):
    (broken := tmp_path / "loras/broken").mkdir(parents=True)
    (broken / "adapter_config.json").write_text("{}")
    flags = ("--api-key", "sesame", "--max-batch", 1, "--max-waiting", 1, "--speculation", 4)
    with command(tmp_path, *flags, key="sesame") as server:
        listens_on_loopback_with_a_key(server)
        counts_drafts(server)
        gives_a_damaged_adapter_its_own_error(server)
        bounds_its_queue_and_drains_it_after_sigterm(server)


def listens_on_loopback_with_a_key(server):
    listening = [c.laddr.ip for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def counts_drafts(server):
    server.client.completions.create(**BASE, prompt=HELLO + ANSWERS[HELLO]["base"] + "\n" + HELLO, max_tokens=40)
    found = metrics(server)
    assert 0 < found["accepted_tokens_total"] <= found["drafted_tokens_total"]


def gives_a_damaged_adapter_its_own_error(server):
    assert [model.id for model in server.client.models.list()] == ["gptq-4bit", *pocket.LORAS]
    with pytest.raises(openai.BadRequestError, match=r"'broken' could not be loaded.*holds neither"):
        server.client.completions.create(model="broken", prompt=HELLO)


def bounds_its_queue_and_drains_it_after_sigterm(server):
    client = server.client
    with ThreadPoolExecutor(1) as pool, client.completions.create(**ENDLESS, stream=True) as blocker:
        waiting = pool.submit(client.completions.create, **BASE, prompt=HELLO, max_tokens=50)
        pocket.eventually(lambda: load(server)[:2] == (1, 1))
        with pytest.raises(openai.RateLimitError) as failure:
            client.completions.create(**BASE, prompt=HELLO)
        assert failure.value.response.headers["Retry-After"] == "1"
        server.process.send_signal(signal.SIGTERM)
        pocket.eventually(lambda: "Shutting down" in server.log.read_text())
        blocker.close()
        assert waiting.result().choices[0].text == ANSWERS[HELLO]["base"]
    assert server.process.wait(60) in (0, -signal.SIGTERM) and "Hello" not in server.log.read_text()
