import contextlib
import itertools
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import openai
import requests
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from bench.cog_client import Server
from cogmill.runtimes.native import NativeRuntime
from cogmill.serving.app import create_app
from cogmill.serving.options import ServerOptions
from support import pocket

ENDLESS = {"model": "gptq-4bit", "prompt": pocket.STORY, "max_tokens": 60000, "extra_body": {"min_tokens": 60000}}


@contextlib.contextmanager
def command(folder, *flags, api="openai", key="unused", **environment):
    """`cogmill serve` in a process of its own, which takes seconds to start."""
    for name in pocket.LORAS:
        pocket.copy(name, folder / "loras")
    flags = ("--api", api, "--model", pocket.POCKET / "gptq-4bit", "--max-seq-len", 65536, "--device", "cpu", *flags)
    with contextlib.closing(Server(*flags, log=folder / "log", environment=os.environ | environment)) as server:
        server.wait_for("/health", "ok", 300)
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=120) as server.client:
            yield server


@contextlib.contextmanager
def listening(app):
    """The URL of an application on a real socket."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply would wait 40 ms
        pool.submit(server.run, [listener])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True


@contextlib.contextmanager
def serving(llm, key=None, *, checked=True, **options):
    """A server for a model that is loaded already. A `checked` client holds each reply to its own types."""
    with listening(create_app(llm, api_key=key, options=ServerOptions.parse(options))) as url:
        settings = {"api_key": key or "unused", "max_retries": 0, "timeout": 120}
        with openai.OpenAI(base_url=f"{url}/v1", **settings, _strict_response_validation=checked) as client:
            yield SimpleNamespace(url=url, client=client)


@contextlib.contextmanager
def failing(steps):
    """A model whose engine fails after that many steps."""
    launch, taken = NativeRuntime.launch, itertools.count(1)

    def launch_or_fail(runtime, step):
        if next(taken) > steps:
            raise RuntimeError("the card is gone")
        return launch(runtime, step)

    with pocket.load("fp16", loras={}, speculation="off") as llm, patch.object(NativeRuntime, "launch", launch_or_fail):
        yield llm


def post(server, route, headers=None, **body):
    headers = server.client.auth_headers if headers is None else headers
    return requests.post(server.url + route, json=body, headers=headers, timeout=120)


def metrics(server):
    """By name, with each label's value after a dot."""
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics", timeout=60).text)
    samples = [sample for family in families for sample in family.samples]
    return {".".join([one.name.removeprefix("cogmill_"), *one.labels.values()]): one.value for one in samples}


def load(server):
    found = metrics(server)
    return found["requests_waiting"], found["requests_running"], found["cache_pages_in_use"]
