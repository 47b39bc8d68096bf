"""Stored responses, and the tools that agents send, through the official client."""

import json
import typing

import openai
import pytest
from openai.types.responses import ToolParam
from support import tool_models
from support.openai_server import post, serving

from cogmill import InputError, limits
from cogmill.serving.dialects import translate
from cogmill.serving.dialects.items import Item
from cogmill.serving.dialects.responses.store import ResponseStore
from cogmill.serving.http.errors import NotFoundError

ASK = [{"role": "user", "content": "Is it warm in Oslo?"}]
EMPTY = {"type": "object", "properties": {}}
WEATHER, CLOCK = ({"type": "function", "name": name, "parameters": EMPTY} for name in ("weather", "time"))
MAPS = {"type": "namespace", "name": "maps", "description": "They know places.", "tools": [WEATHER, CLOCK]}


@pytest.fixture(scope="module")
def server(hermes):
    with serving(hermes) as running:
        yield running


def calling(name):
    return f"<think>\nHm.\n</think>\n\n<tool_call>\n{json.dumps({'name': name, 'arguments': {}})}\n</tool_call>"


def parse(**fields):
    return translate.parse("/v1/responses", {"input": "a"} | fields, ["base"], 100)


def offered(**fields):
    return list(parse(**fields).params.callable_tools())


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_goes_on_by_its_id_by_references_or_in_full_alike(server, hermes, prompts, stream):
    responses = server.client.responses
    with tool_models.saying(hermes, calling("maps__weather")):
        first = responses.create(input=ASK, instructions="Only for the first turn.", tools=[MAPS], stream=stream)
        first = list(first)[-1].response if stream else first
    call = first.output[-1]
    assert (call.namespace, call.name) == ("maps", "weather") and prompts[0].count("They know places.") == 1
    assert responses.retrieve(first.id) == first

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "4 C"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    with tool_models.saying(hermes, "No."):
        second = responses.create(previous_response_id=first.id, input=[result], tools=[MAPS])
        responses.create(input=[*ASK, *first.output, result], tools=[MAPS])
        responses.create(input=[*ASK, *references, result], tools=[MAPS])
        assert len(set(prompts[1:])) == 1 and second.previous_response_id == first.id
        assert "Only for" not in prompts[1] and "<think>Hm.</think>" in prompts[1]
        responses.delete(first.id)
        responses.create(previous_response_id=second.id, input="And tomorrow?", tools=[MAPS])
    assert prompts[-1].startswith(prompts[1] + "No.") and "And tomorrow?" in prompts[-1]
    for fields in ({"previous_response_id": first.id, "input": "a"}, {"input": references}):
        with pytest.raises(openai.NotFoundError, match=r"is not stored here.*whole conversation"):
            responses.create(**fields)


def test_a_large_body_can_refer_to_a_response(server, prompts):
    first = server.client.responses.create(input=ASK, max_output_tokens=1)
    body = {"previous_response_id": first.id, "input": "So?", "max_output_tokens": 1, "user": " " * 2**20}
    assert post(server, "/v1/responses", **body).ok and ASK[0]["content"] in prompts[-1]


def test_store_false_keeps_nothing(server):
    reply = post(server, "/v1/responses", input=ASK, store=False, max_output_tokens=9, reasoning={"effort": "none"})
    response = reply.json()
    assert response["store"] is False
    assert post(server, "/v1/responses", previous_response_id=response["id"], input="a").status_code == 404
    assert post(server, "/v1/responses", input=[{"id": response["output"][0]["id"]}]).status_code == 404


def test_references_cannot_multiply_a_text_past_the_limit(server, monkeypatch):
    first = server.client.responses.create(input=ASK, max_output_tokens=9, reasoning={"effort": "none"})
    monkeypatch.setattr(limits, "PROMPT_BYTES", 1000)
    with pytest.raises(openai.BadRequestError, match=r"input has .* characters; the limit is 1,000"):
        server.client.responses.create(input=[{"type": "item_reference", "id": first.output[0].id}] * 1001)


def test_the_store_drops_what_was_least_recently_used_and_what_is_old(monkeypatch):
    monkeypatch.setattr(limits, "KEPT_BYTES", 35_000)
    store, long = ResponseStore(), [Item("message", "a" * 10_000, "user")]
    for identity in "abc":
        store.keep(identity, "{}", long, {})
    store.response("a")
    store.keep("d", "{}", long, {})
    assert all(store.response(identity).items == tuple(long) for identity in "acd")
    with pytest.raises(NotFoundError):
        store.response("b")
    monkeypatch.setattr(limits, "KEPT_SECONDS", 0)
    (store := ResponseStore()).keep("a", "{}", long, {})
    with pytest.raises(NotFoundError):
        store.response("a")


@pytest.mark.parametrize("fields", [{"previous_response_id": "a"}, {"input": [{"type": "item_reference", "id": "a"}]}])
def test_with_no_store_a_reference_is_refused_with_the_remedy(fields):
    with pytest.raises(InputError, match=r"under Ray or in a batch.*store=false"):
        parse(**fields)


def test_a_built_in_tool_is_never_called_unless_it_is_demanded():
    kinds = {
        kind
        for tool in typing.get_args(ToolParam)
        for kind in typing.get_args(typing.get_type_hints(tool)["type"])
        if kind not in ("function", "custom", "namespace")
    }
    assert "web_search" in kinds
    for kind in kinds:
        assert parse(tools=[{"type": kind}, WEATHER]).params == parse(tools=[WEATHER]).params
        with pytest.raises(InputError, match=f"demands '{kind}'"):
            parse(tools=[{"type": kind}, WEATHER], tool_choice={"type": kind})
    with pytest.raises(InputError, match="leaves no tool to call"):
        parse(tools=[{"type": "web_search"}], tool_choice="required")
    for kind in ("custom", "fuction"):
        with pytest.raises(InputError, match=kind):
            parse(tools=[{"type": kind, "name": "a"}])


def test_what_the_model_would_not_see_of_a_tool_changes_nothing():
    extras = {"defer_loading": True, "output_schema": EMPTY, "allowed_callers": ["direct"]}
    assert parse(tools=[WEATHER | extras], client_metadata={"a": "b"}) == parse(tools=[WEATHER])
    nested = {"type": "function", "function": {"name": "weather", "parameters": EMPTY, **extras}, "cache_control": {}}
    assert parse(tools=[nested]) == parse(tools=[WEATHER])
    assert offered(tools=[WEATHER, CLOCK | {"allowed_callers": ["programmatic"]}]) == ["weather"]


def test_allowed_tools_and_namespaces_narrow_the_choice():
    def allowing(*tools, mode="auto"):
        return {
            "tools": [WEATHER, CLOCK, MAPS],
            "tool_choice": {"type": "allowed_tools", "mode": mode, "tools": [*tools]},
        }

    assert offered(tools=[WEATHER, MAPS]) == ["weather", "maps__weather", "maps__time"]
    assert offered(tools=[MAPS], tool_choice={"type": "function", "namespace": "maps", "name": "time"}) == [
        "maps__time"
    ]
    assert offered(**allowing(CLOCK, {"type": "web_search"})) == ["time"]
    assert offered(**allowing({"type": "namespace", "name": "maps"})) == ["maps__weather", "maps__time"]
    assert parse(**allowing(CLOCK, mode="required")).params.tool_choice == "required"
    with pytest.raises(InputError, match="allowed_tools names 'date'"):
        parse(**allowing({"type": "function", "name": "date"}))

    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "time"}}]}
    chat = {
        "messages": ASK,
        "tools": [WEATHER, CLOCK],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
    }
    params = translate.parse("/v1/chat/completions", chat, ["base"], 100).params
    assert (list(params.callable_tools()), params.tool_choice) == (["time"], "required")


def test_namespaces_are_within_the_limits_of_tools():
    with pytest.raises(InputError, match="a name such as a tool has"):
        parse(tools=[MAPS | {"name": "a" * 129}])
    many = MAPS | {"tools": [CLOCK | {"name": f"f{n}"} for n in range(129)]}
    with pytest.raises(InputError, match="129 entries; the limit is 128"):
        parse(tools=[many], tool_choice={"type": "allowed_tools", "mode": "auto", "tools": []})
