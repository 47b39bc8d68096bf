import contextlib

import openai
import requests
from prometheus_client.parser import text_string_to_metric_families

from bench.cog_client import Server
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


def metrics(server):
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics", timeout=60).text)
    return {sample.name.removeprefix("cogmill_"): sample.value for family in families for sample in family.samples}


def load(server):
    found = metrics(server)
    return found["requests_waiting"], found["requests_running"], found["cache_pages_in_use"]
