"""Large bodies, large replies, clients that stop reading, and an engine that fails."""

import asyncio
import contextlib
import http.client
import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import uvicorn
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient
from support import pocket
from support.openai_server import failing, post, serving
from support.pocket import HELLO, STORY

from bench.cog_client import stalled_upload, unread
from cogmill import EngineError, limits
from cogmill.serving.app import create_app, run
from cogmill.serving.dialects.openai import reply as replies
from cogmill.serving.http import bodies, exchange, json_text
from cogmill.serving.http.server import Connection

CHAT = [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}, {"role": "user", "content": "Who? 🦙"}]
SCORED = {"prompt": [5] * 200, "echo": True, "logprobs": 20, "max_tokens": 3, "n": 2, "seed": 0}


@pytest.fixture(scope="module")
def web(llm):
    with TestClient(create_app(llm)) as client:
        yield client


def ask(web, body, padding=0):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    reply = web.post(route, content=json.dumps(body) + " " * padding)
    return reply.status_code, {key: value for key, value in reply.json().items() if key not in ("id", "created")}


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [HELLO, [1, 5, 9]], "n": 2, "echo": True, "logit_bias": {"9": 3}, "stop": "llama"},
        {"messages": CHAT, "model": "lora-pirate", "max_tokens": 9},
        {"messages": [{"role": "user", "content": "Hi", "junk": [[]]}]},
        {"prompt": [1, 700]},
        {"prompt": "Hi", "model": "gpt-9"},
    ],
)
def test_a_large_body_means_what_a_small_one_does(web, body):
    assert ask(web, body | {"seed": 1}, padding=2**20) == ask(web, body | {"seed": 1})


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([[1]] * 200_000, "200,000 answers; the limit is 1,056"), ([1, *[[]] * 200_000], "prompt holds []")],
)
def test_a_large_body_is_not_parsed_in_the_servers_process(web, monkeypatch, prompt, message):
    monkeypatch.delattr(bodies, "json")
    status, reply = ask(web, {"prompt": prompt})
    assert status == 400 and message in reply["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_health_answers_while_a_large_reply_is_built(web, monkeypatch, stream):
    building, answered, build = threading.Event(), threading.Event(), replies.openai_choice

    def held(*arguments):
        if not building.is_set():
            building.set()
            assert answered.wait(30)
        return build(*arguments)

    monkeypatch.setattr(replies, "openai_choice", held)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(web.post, "/v1/completions", json=SCORED | {"stream": stream})
        assert building.wait(60) and web.get("/health").status_code == 200
        answered.set()
        assert reply.result().status_code == 200


def test_a_reply_built_in_pieces_is_the_python_answer(web, llm):
    reply = web.post("/v1/completions", json=SCORED | {"temperature": 0})
    assert reply.text == json.dumps(reply.json()) and len(reply.content) > 2 * exchange.BLOCK_BYTES
    want = llm.generate([5] * 200, echo=True, logprobs=20, max_new_tokens=3, **pocket.GREEDY).to_openai()
    assert type(want) is dict and list(reply.json()) == list(want)
    assert reply.json()["choices"] == [want["choices"][0] | {"index": index} for index in range(2)]


LEAVES = st.none() | st.floats() | st.text()


@given(st.recursive(LEAVES, lambda of: st.lists(of) | st.dictionaries(st.text(), of), max_leaves=8))
def test_json_in_pieces_is_json(value):
    for whole in (value, [value] * 129):
        assert "".join(json_text.json_pieces(whole)) == json.dumps(whole)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_hung_up_on(llm, monkeypatch, stream):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.5)
    tokens = 60000 if stream else 300
    body = {"prompt": STORY, "logprobs": 20, "min_tokens": tokens, "max_tokens": tokens, "n": 2, "stream": stream}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
        server = uvicorn.Server(uvicorn.Config(create_app(llm, max_waiting=0), http=Connection, log_config=None))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(server.run, [listener])
            try:
                with unread(url, body) as connection:
                    reply = connection.getresponse()
                    pocket.eventually(lambda: not server.server_state.connections and not server.server_state.tasks)
                    pocket.assert_idle(llm)
                    assert requests.post(url, json={"prompt": "a", "n": llm.max_batch}, timeout=60).ok
                    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                        reply.read()
            finally:
                server.should_exit = server.force_exit = True


def test_an_upload_that_stalls_is_given_up_and_its_memory_is_free_again(llm, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.5)
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 2**20)
    with serving(llm) as server:
        for size in (10, 2**20, 2**20):
            with stalled_upload(f"{server.url}/v1/completions", size) as connection:
                reply = connection.getresponse()
                assert (reply.status, reply.will_close) == (408, True) and b"limit of 0.5 seconds" in reply.read()


def test_stalled_uploads_share_a_bound_that_small_requests_pass(llm, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 3 * 2**19)
    with serving(llm) as server, contextlib.ExitStack() as stack:
        both = [stack.enter_context(stalled_upload(f"{server.url}/tokenize", 2**20)) for _ in range(2)]
        (refused,), _, _ = select.select([connection.sock for connection in both], [], [], 60)
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert post(server, "/tokenize", prompt="Hi").ok


def test_under_another_server_an_unread_stream_gives_up_its_place(llm, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.1)
    body = json.dumps({"prompt": STORY, "min_tokens": 60000, "max_tokens": 60000, "stream": True}).encode()
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}

    async def visit(app):
        received, sent = asyncio.Queue(), asyncio.Queue(2)
        received.put_nowait({"type": "http.request", "body": body})
        await asyncio.wait_for(app(scope, received.get, sent.put), 60)
        return sent.get_nowait()["status"]

    assert asyncio.run(visit(create_app(llm))) == 200
    pocket.assert_idle(llm)


def test_an_engine_that_fails_midway_gives_an_error_event_and_bad_health():
    with failing(300) as llm, TestClient(create_app(llm)) as web:
        body = {"prompt": STORY, "stream": True, "min_tokens": 400, "max_tokens": 400}
        lines = web.post("/v1/completions", json=body).text.split("\n\n")
        assert '"text"' in lines[0] and '"server_error"' in lines[-2] and "data: [DONE]" not in lines
        assert web.get("/health").status_code == web.post("/v1/completions", json=body).status_code == 503


def test_the_server_ends_with_the_reason_when_its_engine_fails():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def status():
        with contextlib.suppress(requests.ConnectionError):
            return requests.post(
                f"http://127.0.0.1:{port}/v1/completions", json={"prompt": "a"}, timeout=60
            ).status_code

    with failing(0) as llm, ThreadPoolExecutor(1) as pool:
        server = pool.submit(run, llm, "127.0.0.1", port, None, 0)
        pocket.eventually(lambda: status() == 500)
        with pytest.raises(EngineError, match="the engine failed: RuntimeError"):
            server.result(60)
