"""The official `replicate` client against `--api replicate`."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import replicate
import requests
from replicate.exceptions import ModelError, ReplicateError
from support import pocket
from support.openai_server import failing, listening
from support.pocket import ANSWERS, HELLO, ROOT, STORY

from bench.cog_client import Server
from cogmill import limits
from cogmill.serving.dialects.replicate.predictions import Prediction
from cogmill.serving.dialects.replicate.reply import events
from cogmill.serving.dialects.replicate.request import cancel_after, wait_seconds
from cogmill.serving.replicate import create_app

GREEDY = {"prompt": HELLO, "temperature": 0}
ENDLESS = {"prompt": STORY, "min_new_tokens": 60000, "max_new_tokens": 60000}
ANSWER = ANSWERS[HELLO]["base"]
KEY = {"Authorization": "Bearer sesame"}


@contextlib.contextmanager
def connected(llm, **options):
    with listening(create_app(llm, api_key="sesame", **options)) as url:
        client = replicate.Client("sesame", base_url=url)
        client.url, client.poll_interval = url, 0.01
        yield client


@pytest.fixture(scope="module")
def client(llm):
    with connected(llm) as connection:
        yield connection


def post(client, route="/v1/predictions", headers=KEY, **body):
    return requests.post(client.url + route, json=body, headers=headers, timeout=60)


def running(client, **options):
    prediction = client.predictions.create(version="v", input=ENDLESS, **options)
    pocket.eventually(lambda: prediction.reload() or prediction.output)
    return prediction


@pytest.mark.parametrize("name", ["me/mill", "me/mill:abc123"])
def test_run_and_stream_by_model_or_version(client, name):
    assert "".join(client.run(name, input=GREEDY)) == "".join(client.run(name, input=GREEDY, wait=False)) == ANSWER
    pirate = "".join(map(str, client.stream(name, input=GREEDY | {"lora": "lora-pirate"})))
    assert pirate == ANSWERS[HELLO]["lora-pirate"]


def test_a_prediction_has_its_inputs_logs_and_cogs_metrics(client, llm):
    given = {"prompt": STORY, "seed": 3, "max_tokens": 20.0, "stop_sequences": ["never said"]}
    prediction = client.deployments.get("me/live").predictions.create(input=given)
    assert (prediction.status, prediction.output, prediction.model) == ("starting", None, "me/live")
    prediction.wait()
    want = llm.generate(STORY, seed=3, max_new_tokens=20)
    assert (prediction.status, "".join(prediction.output), prediction.input) == ("succeeded", want.text, given)
    assert "".join(map(str, prediction.stream())) == want.text  # it is replayed from the start
    assert prediction.logs.startswith("The prompt went in as it is")
    assert prediction.created_at <= prediction.started_at <= prediction.completed_at
    metrics = client.predictions.get(prediction.id).metrics
    assert (metrics["seed"], metrics["input_token_count"]) == (3, want.prompt_tokens)
    assert (metrics["output_token_count"], metrics["finish_reason"]) == (want.completion_tokens, want.finish_reason)
    assert 0 < metrics["predict_time"] <= metrics["total_time"]


def test_a_model_has_cogs_schema(client):
    model = client.models.get("me/mill")
    (version,) = model.versions.list()
    assert version.id == model.latest_version.id
    assert version.openapi_schema["components"]["schemas"]["Input"]["properties"]["top_p"]["maximum"] == 1
    assert "".join(client.run(model, input=GREEDY)) == ANSWER


def test_a_wait_that_runs_out_gives_no_part_of_the_output(client, llm):
    prediction = client.predictions.create(version="v", input=ENDLESS, wait=1)
    assert (prediction.status, prediction.output) == ("starting", None)
    prediction.cancel()
    prediction.wait()
    assert prediction.status == "canceled"
    assert json.loads(list(prediction.stream())[-1].data) == {"reason": "canceled"}
    pocket.assert_idle(llm)


def test_a_closed_stream_cancels_nothing_but_a_deadline_does(client, llm):
    prediction = running(client)
    with contextlib.closing(prediction.stream()) as stream:
        next(stream)
    late = post(client, headers=KEY | {"Cancel-After": "1s", "Prefer": "wait"}, input=ENDLESS)
    assert (late.json()["status"], client.predictions.get(prediction.id).status) == ("canceled", "processing")
    client.predictions.cancel(prediction.id)
    pocket.assert_idle(llm)


def test_it_queues_in_order_within_its_bounds(monkeypatch):
    with pocket.load("gptq-4bit", max_seq_len=65536, max_batch=1) as llm, connected(llm, max_waiting=2) as client:
        blocker = running(client)
        leaving, waiting = (client.predictions.create(version="v", input=GREEDY) for _ in range(2))
        full = post(client, input=GREEDY)
        assert (full.status_code, full.headers["Retry-After"], full.json()["status"]) == (429, "1", 429)
        leaving.cancel()
        assert (leaving.status, leaving.started_at) == ("canceled", None)
        with monkeypatch.context() as patch:
            patch.setattr(limits, "UPLOAD_BYTES", 1000)
            assert "bytes of inputs" in post(client, input={"prompt": "a" * 1000}).json()["detail"]
        last = client.predictions.create(version="v", input=GREEDY)
        assert client.predictions.get(waiting.id).status == "starting"
        blocker.cancel()
        last.wait()
        waiting.reload()
        assert "".join(waiting.output) == ANSWER and waiting.completed_at <= last.completed_at


def test_a_crowd_gets_the_answers_that_each_would_get_alone(client, llm):
    def answer(seed):
        return "".join(client.run("me/mill", input={"prompt": STORY, "seed": seed, "max_tokens": 12}, wait=60))

    with ThreadPoolExecutor(40) as pool:
        answers = list(pool.map(answer, range(40)))
    assert answers == [done.text for done in llm.batch([STORY], n=40, seed=0, max_new_tokens=12)]


def test_finished_predictions_are_kept_within_bounds(llm, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_BYTES", 10_000)
    with connected(llm) as client:
        ids = [client.predictions.create(version="v", input={"max_tokens": 1}, wait=60).id for _ in range(3)]
        assert client.predictions.get(ids[-1]).status == "succeeded"
        with pytest.raises(ReplicateError, match="there is no prediction") as failure:
            client.predictions.get(ids[0])
    assert failure.value.status == 404


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": {"temprature": 0}}, "'temprature' is not a known name; did you mean 'temperature'"),
        ({"input": {"top_p": 2}}, "top_p=2: should be 1 or less"),
        ({"input": {"max_new_tokens": 0}}, "max_new_tokens=0: should be 1 or more"),
        ({"input": {"seed": "3"}}, "seed should be a whole number, not text"),
        ({"input": {"top_k": True}}, "top_k should be a whole number"),
        ({"input": {"lora": None}}, "lora should be text, not null"),
        ({"input": {"messages": ["Hi"]}}, "each entry is an object"),
        ({"input": {"stop_sequences": [1]}}, "each entry is text, or text"),
        ({"input": {"messages": [{"a": [0] * 2**18}]}}, "JSON values or more; the limit is 262,144"),
        ({"input": {"messages": [{"a": json.loads("[" * 200 + "]" * 200)}]}}, "levels or more; the limit is 128"),
        ({"input": {}, "webhook": "http://127.0.0.1/hook"}, "webhook is not supported"),
        ({"input": {}, "webhook_completed": "http://127.0.0.1/hook"}, "webhook_completed is not supported"),
        ({"prompt": "Hi"}, "'prompt' is not a known name"),
        ({}, "input should be a JSON object"),
    ],
)
def test_what_the_schema_refuses_is_a_422_that_names_it(client, body, message):
    reply = post(client, **body)
    assert (reply.status_code, reply.json()["status"]) == (422, 422) and message in reply.json()["detail"]


def test_what_only_the_predictor_refuses_is_a_failed_prediction_as_on_replicate(client):
    with pytest.raises(ModelError, match="lora='nobody' is not loaded"):
        client.run("me/mill", input={"lora": "nobody"})
    with pytest.raises(RuntimeError, match="lora='nobody' is not loaded"):
        list(client.stream("me/mill", input={"lora": "nobody"}))


def test_the_key_guards_all_but_the_stream_and_the_health_check(client):
    created = post(client, "/predictions", KEY | {"Prefer": "wait"}, input=GREEDY)  # with no /v1
    assert created.status_code == 201
    urls, models = created.json()["urls"], f"{client.url}/v1/models/me/mill"
    for url in (urls["get"], models, f"{models}/versions", f"{models}/versions/1", f"{client.url}/deployments/me/a"):
        assert requests.get(url, timeout=60).json()["status"] == 401
    for url in (urls["cancel"], f"{client.url}/v1/predictions", f"{models}/predictions"):
        assert requests.post(url, timeout=60).status_code == 401
    assert requests.get(f"{client.url}/health-check", timeout=60).json() == {"status": "READY"}
    stream = requests.get(urls["stream"], timeout=60).text
    assert stream.startswith("event: output\nid: 0\n") and stream.endswith("event: done\nid: end\ndata: {}\n\n")
    resumed = requests.get(urls["stream"], headers={"Last-Event-ID": "0"}, timeout=60).text
    assert resumed == stream.partition("\n\n")[2]
    assert post(client, headers=KEY | {"Origin": "https://example.com"}, input={}).json()["status"] == 403


@pytest.mark.parametrize("text", ["https://example.com", "data: 3", " a\n\n b\n"])
def test_awkward_text_reaches_the_client_as_text(client, text):
    given = {"prompt": "Hi", "prompt_template": "{prompt}", "regex": re.escape(text).replace("\\\n", "\\n")}
    assert "".join(client.run("me/mill", input=given)) == text
    assert "".join(map(str, client.stream("me/mill", input=given))) == text


def test_what_would_end_a_line_in_a_client_is_sent_as_a_line_break():
    async def sent():
        prediction = Prediction("me/mill", "v", "{}", output=["a\r", "\nb\u2028c"])
        prediction.end("succeeded")
        return [event async for event in events(prediction, 0)]

    assert [event.split("\n", 2)[2] for event in asyncio.run(sent())[:2]] == [
        "data: a\ndata: \n\n",
        "data: b\ndata: c\n\n",
    ]


def test_the_headers_that_set_times():
    prefers = ("", "wait", "wait=5", "respond-async, wait=600", "waiting")
    assert [wait_seconds({"prefer": text}) for text in prefers] == [0, 60, 5, 60, 0]
    assert [cancel_after({"cancel-after": text}) for text in ("", "90", "5m", "1h30m5s")] == [None, 90, 300, 5405]


def test_a_failed_engine_fails_its_predictions_and_its_health():
    with failing(0) as llm, connected(llm) as client:
        with pytest.raises(ModelError, match="the card is gone"):
            client.run("me/mill", input=GREEDY)
        pocket.eventually(lambda: not llm.healthy)
        assert post(client, input=GREEDY).status_code == 503
        assert requests.get(f"{client.url}/health-check", timeout=60).json() == {"status": "DEFUNCT"}


@pytest.mark.slow
def test_the_examples_in_the_docs_run_against_the_command(tmp_path):
    pages = [(ROOT / name).read_text() for name in ("README.md", "docs/deploying.md", "docs/replicate-api.md")]
    examples = [re.search(r"```python\n(import replicate\n.*?)```", page, re.DOTALL)[1] for page in pages]
    flags = ("--api", "replicate", "--model", pocket.POCKET / "gptq-4bit", "--device", "cpu")
    with contextlib.closing(Server(*flags, log=tmp_path / "log")) as server:
        server.wait_for("/health-check", "READY", 300)
        environment = os.environ | {"REPLICATE_BASE_URL": server.url, "REPLICATE_API_TOKEN": "unused"}
        for example in examples:
            assert subprocess.check_output([sys.executable, "-c", example], env=environment).strip()
        pocket.eventually(lambda: server.log.read_text().count("request id=") == len(examples))
