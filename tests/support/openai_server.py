import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import requests
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from bench.cog_client import Server
from cogmill.serving.app import create_app
from cogmill.serving.options import ServerOptions
from support import pocket

ENDLESS = {"model": "gptq-4bit", "prompt": pocket.STORY, "max_tokens": 60000, "extra_body": {"min_tokens": 60000}}


@contextlib.contextmanager
def openai_server(folder, *flags, api="openai", key="unused"):
    for name in pocket.LORAS:
        pocket.copy(name, folder / "loras")
    model = ["--model", pocket.POCKET / "gptq-4bit", "--max-seq-len", 65536, "--device", "cpu"]
    with contextlib.closing(Server("--api", api, *model, *flags, log=folder / "log")) as server:
        server.wait_for("/health", "ok", 300)
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=120) as server.client:
            yield server


@contextlib.contextmanager
def serving(llm, key=None, **options):
    """A model that is loaded already, on a real socket. The client checks each reply against its own types."""
    app = create_app(llm, api_key=key, options=ServerOptions.parse(options))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        pool.submit(server.run, [listener])
        try:
            settings = {"api_key": key or "unused", "max_retries": 0, "timeout": 120}
            with openai.OpenAI(base_url=f"{url}/v1", **settings, _strict_response_validation=True) as client:
                yield SimpleNamespace(url=url, client=client)
        finally:
            server.should_exit = server.force_exit = True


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
