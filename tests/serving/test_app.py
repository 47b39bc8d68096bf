"""What an operator sets and sees: names, origins, ids, the log, metrics, tokens and adapter updates."""

import json
import logging
import re

import jinja2
import openai
import pytest
import requests
from support import pocket
from support.openai_server import metrics, post, serving
from support.pocket import ANSWERS, HELLO, LORAS, STORY

CHAT = [{"role": "user", "content": "Hello, who are you?"}]
SITE = "https://example.com"
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def server(llm):
    with serving(llm, "sesame", served_model_name="mill", allow_origin=SITE, allow_lora_updates=True) as running:
        yield running


@pytest.fixture
def logged(caplog):
    """The one line of a request, by field."""
    caplog.set_level(logging.INFO, "cogmill.request_log")

    def line(identity):
        pocket.eventually(lambda: f"id={identity} " in caplog.text)
        (found,) = [message for message in caplog.messages if f"id={identity} " in message]
        return dict(field.split("=") for field in found.split()[1:])

    return line


def hello(server, model):
    return post(server, "/v1/completions", model=model, prompt=HELLO, temperature=0, max_tokens=50).json()


def test_the_served_name_replaces_the_models_own(server):
    models = {model.id: model.parent for model in server.client.models.list()}
    assert models == {"mill": None, **dict.fromkeys(LORAS, "mill")}
    assert hello(server, "mill")["model"] == hello(server, None)["model"] == "mill"
    assert hello(server, "gptq-4bit")["error"]["code"] == "model_not_found"


def test_only_a_listed_origin_is_allowed_and_its_preflight_needs_no_key(server):
    def preflight(origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return requests.options(f"{server.url}/v1/responses", headers={"Origin": origin, **asked}, timeout=60)

    assert preflight(SITE).ok and preflight(SITE).headers["access-control-allow-origin"] == SITE
    assert "access-control-allow-origin" not in preflight("https://example.org").headers
    refused = post(server, "/v1/completions", {"Origin": SITE})
    assert refused.status_code == 401 and refused.headers["access-control-allow-origin"] == SITE
    assert "x-request-id" in refused.headers["access-control-expose-headers"]


def test_a_page_that_was_not_allowed_is_refused_by_its_origin_or_its_host(llm, server):
    def status(server, **headers):
        headers |= {"Content-Type": "text/plain", **server.client.auth_headers}
        return post(server, "/v1/completions", headers, prompt="a", max_tokens=1).status_code

    with serving(llm, allow_host="Mill.example") as local:
        assert status(local, Origin=SITE) == status(local, Origin="null") == status(local, Origin=local.url) == 403
        assert status(local, Host="example.com") == status(local, Host="localhost.example.com:80") == 403
        assert {status(local, Host=name) for name in ("localhost:1", "[::1]:1", "10.0.0.1", "mill.example:1")} == {200}
        reply = requests.get(f"{local.url}/v1/models", headers={"Host": "example.com"}, timeout=60)
        assert "--allow-host" in reply.json()["error"]["message"]
    assert status(server, Origin=SITE, Host="example.com") == 200 and status(server, Origin=f"{SITE}.org") == 403


@pytest.mark.parametrize("route", ["/v1/responses", "/tokenize", "/detokenize", LOAD, UNLOAD])
def test_the_key_guards_each_route(server, route):
    assert post(server, route, {}).json()["error"]["code"] == "invalid_api_key"


def test_the_key_guards_what_can_be_read(server):
    for route in ("/v1/models", "/v1/responses/resp_1", "/tokenizer_info"):
        assert requests.get(server.url + route, timeout=60).status_code == 401


def test_tokenizer_info_is_enough_for_a_client_with_no_files(server, llm):
    info = requests.get(f"{server.url}/tokenizer_info", headers=server.client.auth_headers, timeout=60).json()
    assert (info["bos_token"], info["eos_token"]) == ("<s>", "</s>")
    assert post(server, "/tokenize", prompt=info["eos_token"], add_special_tokens=False).json()["tokens"] == [2]
    text = jinja2.Template(info["chat_template"]).render(messages=CHAT, add_generation_prompt=True, **info)
    assert llm.tokenize(text) == llm.tokenize(CHAT)


def test_every_choice_is_opened_in_order_before_any_text(server):
    request = {"model": "mill", "messages": CHAT, "n": 3, "seed": 4, "temperature": 2, "max_tokens": 12}
    chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(**request, stream=True)]
    assert [(c.index, c.delta.role, c.delta.content) for c in chunks[:3]] == [(n, "assistant", "") for n in range(3)]
    with server.client.chat.completions.stream(**request) as stream:
        streamed = [choice.message.content for choice in stream.until_done().current_completion_snapshot.choices]
    assert streamed == [choice.message.content for choice in server.client.chat.completions.create(**request).choices]


def test_a_request_has_an_id_a_line_and_metrics(server, logged, caplog):
    request = {"model": "lora-robot", "messages": [{"role": "user", "content": "A secret. " * 20}], "max_tokens": 5}
    request |= {"n": 2, "extra_body": {"min_tokens": 5}}
    first = server.client.chat.completions.create(**request)
    assert logged(first._request_id)["cached_tokens"] == "0" == str(first.usage.prompt_tokens_details.cached_tokens)
    before = metrics(server)
    again = server.client.chat.completions.create(**request, extra_headers={"x-request-id": "mine-1"})
    line, after, prompt = logged("mine-1"), metrics(server), again.usage.prompt_tokens
    cached = (prompt - 1) // 64 * 64
    assert again._request_id == "mine-1" and again.usage.prompt_tokens_details.cached_tokens == cached > 0
    queued, first_token, rate = (float(line.pop(name).rstrip("/s")) for name in ("queued", "first_token", "rate"))
    assert 0 <= queued <= first_token and rate > 0
    counts = {"prompt_tokens": str(prompt), "cached_tokens": str(cached), "completion_tokens": "10"}
    assert line == {"id": "mine-1", "lora": "lora-robot", **counts, "outcome": "length"}
    grown = {name: after[name] - before[name] for name in after if re.search("_total|_count", name)}
    assert {name: more for name, more in grown.items() if more and not re.match("drafted|accepted", name)} == {
        "requests_total.length": 1,
        "prompt_tokens_total": prompt,
        "cached_tokens_total": cached,
        "generated_tokens_total": 10,
        "queue_time_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "time_between_tokens_seconds_count": 8,
    }
    assert "secret" not in "".join(r.getMessage() for r in caplog.records if r.name.startswith("cogmill"))


@pytest.mark.parametrize(("route", "field"), [("/v1/completions", "prompt"), ("/v1/responses", "input")])
def test_each_name_for_a_caller_keeps_prefixes_apart(server, route, field):
    def cached(**caller):
        usage = post(server, route, **{field: f"The {field} is 42. " * 20}, **caller, stop=["e"]).json()["usage"]
        return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]

    callers = [{name: value} for name in ("cache_salt", "user", "safety_identifier") for value in "ab"]
    callers += [{}, {"cache_salt": "a", "user": "a"}]
    assert [cached(**caller) for caller in callers] == [0] * 8
    assert all(cached(**caller) for caller in callers)


def test_requests_that_get_no_answer_are_logged_too(server, logged):
    before = metrics(server)
    refusals = [
        post(server, "/v1/completions", {}, prompt="a"),
        post(server, "/v1/completions", prompt=[99999]),
        post(server, "/v1/responses", input="a", temperature="secret"),
    ]
    assert [logged(reply.headers["x-request-id"])["outcome"] for reply in refusals] == ["refused"] * 3
    endless = {"max_output_tokens": 60000, "extra_body": {"min_tokens": 60000}, "stream": True}
    forged = {"x-request-id": "a outcome=stop"}
    with server.client.responses.create(input="a", **endless, extra_headers=forged) as stream:
        next(stream)
    assert logged("a%20outcome%3Dstop")["outcome"] == "cancelled"
    after = metrics(server)
    assert [after[name] - before[name] for name in ("requests_total.refused", "requests_total.cancelled")] == [3, 1]


def test_tokenize_and_detokenize(server, llm):
    text, ids = "Hi 🦙", llm.tokenize("Hi 🦙")
    reply = post(server, "/tokenize", model="mill", prompt=text, return_token_strs=True).json()
    spelt = reply.pop("token_strs")
    assert reply == {"count": len(ids), "max_model_len": 65536, "tokens": ids}
    assert (len(spelt), spelt[0], spelt[-1]) == (len(ids), "<s>", r"bytes:\x99")
    assert post(server, "/tokenize", prompt=text, add_special_tokens=False).json()["tokens"] == ids[1:]
    assert post(server, "/tokenize", prompt="<s>", add_special_tokens=False).json()["tokens"] == ids[:1]
    assert post(server, "/tokenize", messages=CHAT).json()["tokens"] == llm.tokenize(CHAT)
    assert post(server, "/detokenize", tokens=[*ids[1:], 2]).json() == {"prompt": text + "</s>"}
    assert post(server, "/detokenize", tokens=[]).json() == {"prompt": ""}
    many = [5] * 200_000  # a body for the separate process
    assert post(server, "/detokenize", tokens=many).json() == {"prompt": llm.detokenize(many, special=True)}
    for route, body, status, message in [
        ("/tokenize", {}, 400, "either prompt or messages"),
        ("/tokenize", {"messages": CHAT, "chat_template": "x"}, 400, "chat_template='x' is not supported"),
        ("/detokenize", {"tokens": [1, 640]}, 400, "tokens holds 640"),
        ("/detokenize", {"tokens": [1], "model": "gpt-9"}, 404, "gpt-9"),
    ]:
        reply = post(server, route, **body)
        assert reply.status_code == status and message in reply.json()["error"]["message"]


def test_an_adapter_is_loaded_replaced_and_unloaded_under_a_running_stream(server, llm):
    def names():
        return [model.id for model in server.client.models.list()]

    pirate, robot = ({"lora_name": "new", "lora_path": str(path)} for path in LORAS.values())
    assert post(server, LOAD, **pirate).text == "Success: LoRA adapter 'new' added successfully."
    assert "new" in names() and metrics(server)["loras"] == 3
    assert hello(server, "new")["choices"][0]["text"] == ANSWERS[HELLO]["lora-pirate"]
    assert "load_inplace" in post(server, LOAD, **robot).json()["error"]["message"]

    body = {"model": "new", "prompt": STORY, "seed": 1, "min_tokens": 150, "max_tokens": 150, "stream": True}
    url, key = f"{server.url}/v1/completions", server.client.auth_headers
    with requests.post(url, json=body, headers=key, stream=True, timeout=120) as running:
        assert post(server, LOAD, **robot, load_inplace=True).ok
        assert hello(server, "new")["choices"][0]["text"] == ANSWERS[HELLO]["lora-robot"]
        assert post(server, UNLOAD, lora_name="new").text == "Success: LoRA adapter 'new' removed successfully."
        text = "".join(json.loads(line[6:])["choices"][0]["text"] for line in running.text.split("\n\n")[:-2])
    assert (
        text
        == post(server, "/v1/completions", **body | {"model": "lora-pirate", "stream": False}).json()["choices"][0][
            "text"
        ]
    )
    assert "new" not in names() and hello(server, "new")["error"]["code"] == "model_not_found"


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        (LOAD, {"lora_name": "a"}, 400, "lora_path should be"),
        (LOAD, {"lora_name": "a\nb", "lora_path": "a"}, 400, "lora_name should be one line"),
        (LOAD, {"lora_name": "mill", "lora_path": str(LORAS["lora-robot"])}, 400, "the model itself"),
        (LOAD, {"lora_name": "lora-robot", "lora_path": "/no/such/folder", "load_inplace": True}, 400, "not exist"),
        (LOAD, {"lora_name": "a", "lora_path": str(pocket.POCKET / "fp16")}, 400, "adapter_"),
        (UNLOAD, {"lora_name": "a"}, 404, "'a' is not loaded"),
    ],
)
def test_a_bad_update_is_refused_and_changes_nothing(server, llm, route, body, status, message):
    reply = post(server, route, **body)
    assert reply.status_code == status and message in reply.json()["error"]["message"]
    assert llm.loras == LORAS


def test_updates_need_the_flag_and_from_a_web_page_a_key(llm):
    with serving(llm) as fixed:
        reply = post(fixed, UNLOAD, lora_name="lora-robot")
        assert reply.status_code == 404 and "--allow-lora-updates" in reply.text
        assert "access-control-allow-origin" not in post(fixed, "/tokenize", {"Origin": SITE}, prompt="a").headers
    with serving(llm, allow_lora_updates=True, allow_origin=SITE) as keyless:
        assert post(keyless, UNLOAD, {"Origin": SITE}, lora_name="lora-robot").status_code == 403
    assert llm.loras == LORAS


def test_a_response_plain_streamed_and_cut_short(server):
    responses, request = server.client.responses, {"model": "mill", "input": CHAT[0]["content"], "temperature": 0}
    whole = responses.create(**request, metadata={"job": "7"})
    assert (whole.output_text, whole.status, whole.metadata) == (ANSWERS[HELLO]["base"][1:], "completed", {"job": "7"})
    with responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert (streamed.output_text, streamed.usage) == (whole.output_text, whole.usage)
    assert "".join(event.delta for event in events if event.type.endswith("text.delta")) == whole.output_text
    assert [kind.removeprefix("response.") for kind in dict.fromkeys(event.type for event in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    cut = responses.create(**request, max_output_tokens=2)
    assert (cut.status, cut.output[0].status, cut.usage.output_tokens) == ("incomplete", "incomplete", 2)
    for fields, message in [
        ({"conversation": "a"}, "conversation='a' is not supported"),
        ({"input": [{"type": "compaction"}]}, r"input\[0\] has the type 'compaction'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"max_output_tokens": 0}, "max_output_tokens=0"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            responses.create(**request | fields, stream=True)
