"""The official `anthropic` client against /v1/messages."""

import json
import re
import typing

import anthropic
import pytest
from anthropic.types import message_create_params
from pydantic import BaseModel
from starlette.testclient import TestClient
from support import tool_models
from support.openai_server import failing, post, serving
from support.pocket import ANSWERS, HELLO, STORY

from cogmill.serving.app import create_app
from cogmill.serving.dialects import translate
from cogmill.serving.dialects.anthropic.request import MESSAGES, parse_message

ASK = [{"role": "user", "content": "Hello, who are you?"}]
PLAIN = {"model": "mill", "max_tokens": 200, "messages": ASK, "extra_body": {"temperature": 0}}
ANSWER = ANSWERS[HELLO]["base"][1:]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "Of a city", "input_schema": SCHEMA}
THINKING = "<think>\nHm.\n</think>\n\n"
CALLS = "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': {'city': city}})}\n</tool_call>"
    for city in ("Oslo", "Lima")
)
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


def connected(llm):
    with serving(llm, "sesame", served_model_name="mill") as server:
        settings = {"api_key": "sesame", "max_retries": 0, "_strict_response_validation": True}
        with anthropic.Anthropic(base_url=server.url, timeout=120, **settings) as server.anthropic:
            yield server


@pytest.fixture(scope="module")
def server(llm):
    yield from connected(llm)


@pytest.fixture(scope="module")
def agent(hermes):
    for server in connected(hermes):
        yield server.anthropic


def both(client, **request):
    """The message as it comes whole, and as the client puts it together from a stream."""
    with client.messages.stream(**request) as stream:
        return client.messages.create(**request), stream.get_final_message()


def test_a_message_plain_and_streamed(server, llm):
    for message in both(server.anthropic, **PLAIN):
        assert [(block.type, block.text) for block in message.content] == [("text", ANSWER)]
        assert (message.model, message.stop_reason, message.stop_sequence) == ("mill", "end_turn", None)
        want = llm.generate(ASK, temperature=0)
        assert (message.usage.input_tokens, message.usage.output_tokens) == (want.prompt_tokens, want.completion_tokens)
    events = list(server.anthropic.messages.create(**PLAIN, stream=True))
    assert list(dict.fromkeys(event.type for event in events)) == [
        *("message_start", "content_block_start", "content_block_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    assert events[0].message.usage.input_tokens == want.prompt_tokens
    pirate = server.anthropic.messages.create(**PLAIN | {"model": "lora-pirate"})
    assert pirate.content[0].text == ANSWERS[HELLO]["lora-pirate"][1:]


def test_each_way_to_end_has_its_reason(server, agent):
    word = ANSWER.split()[3]
    for message in both(server.anthropic, **PLAIN, stop_sequences=["never said", word]):
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", word)
        assert message.content[0].text == ANSWER.partition(word)[0]
    for message in both(server.anthropic, **PLAIN | {"max_tokens": 2}):
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 2)
    used = agent.messages.count_tokens(model="mill", messages=[{"role": "user", "content": "🦙"}]).input_tokens
    full = [{"role": "user", "content": "🦙" * ((2048 - used) // 4)}]
    message = agent.messages.create(**PLAIN | {"messages": full, "extra_body": {"ignore_eos": True}})
    assert message.stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistant_is_continued(server):
    begun = " ".join(ANSWER.split()[:2])
    message = server.anthropic.messages.create(**PLAIN | {"messages": [*ASK, {"role": "assistant", "content": begun}]})
    assert begun + message.content[0].text == ANSWER


def test_tokens_are_counted_and_cached_ones_are_reported_apart(server):
    request = {"model": "mill", "system": [{"type": "text", "text": "A long preamble. " * 20}], "messages": ASK}
    count = server.anthropic.messages.count_tokens(**request).input_tokens
    first, again, other = (
        server.anthropic.messages.create(**request, max_tokens=1, metadata={"user_id": user}).usage for user in "aab"
    )
    assert first.input_tokens == other.input_tokens == count == again.input_tokens + again.cache_read_input_tokens
    assert again.cache_read_input_tokens == (count - 1) // 64 * 64 > 0
    assert post(server, "/v1/messages/count_tokens", **request, workspace_id=" " * 2**20).json() == {
        "input_tokens": count
    }


def test_a_streamed_tool_round_trip(agent, hermes, prompts):
    request = PLAIN | THINKS | {"tools": [TOOL]}
    with tool_models.saying(hermes, f"{THINKING}Let me look.\n{CALLS}"):
        messages = both(agent, **request)
    for message in messages:
        thoughts, text, *calls = message.content
        assert (message.stop_reason, thoughts.thinking, text.text) == ("tool_use", "Hm.", "Let me look.")
        assert [(call.name, call.input) for call in calls] == [("weather", {"city": one}) for one in ("Oslo", "Lima")]
        assert thoughts.signature
    oslo, lima = ({"type": "tool_result", "tool_use_id": call.id} for call in calls)
    results = [lima | {"content": [{"type": "text", "text": "31 C"}]}, oslo | {"content": "no data", "is_error": True}]
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    with tool_models.saying(hermes, "In Lima."):
        for final in both(agent, **request | {"messages": [*ASK, *turns]}):
            assert (final.stop_reason, [block.text for block in final.content]) == ("end_turn", ["In Lima."])
    assert "<think>Hm.</think>Let me look.<tool_call>" in prompts[-1]
    assert prompts[-1].index("<tool_response>Error: no data<") < prompts[-1].index("<tool_response>31 C<")


def test_a_call_that_is_asked_for_is_made_and_one_that_is_cut_has_no_input(agent):
    request = PLAIN | {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "weather"}}
    message = agent.messages.create(**request)
    (call,) = message.content
    assert call.input["city"] in ("Oslo", "Lima")
    cut = agent.messages.create(**request | {"max_tokens": message.usage.output_tokens - 7})
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_the_model_thinks_only_if_it_is_asked_to(agent, hermes, prompts):
    with tool_models.saying(hermes, THINKING + "Yes."):
        shown = agent.messages.create(**PLAIN, thinking={"type": "adaptive"})
        hidden = agent.messages.create(**PLAIN, thinking={"type": "adaptive", "display": "omitted"})
    assert [[block.type for block in one.content] for one in (shown, hidden)] == [["thinking", "text"], ["text"]]
    agent.messages.create(**PLAIN | {"max_tokens": 1})
    assert prompts[-1] == prompts[0] + "<think>\n\n</think>\n\n"


def test_parse_gives_a_pydantic_model(agent):
    class Place(BaseModel):
        warm: bool

    assert type(agent.messages.parse(**PLAIN, output_format=Place).parsed_output) is Place


def test_a_message_means_what_the_same_chat_does():
    cached = {"cache_control": {"type": "ephemeral"}}
    body = {
        "system": [{"type": "text", "text": "Be brief.", **cached}, {"type": "text", "text": "Be kind."}],
        "messages": [
            {"role": "user", "content": "Oslo?"},
            {"role": "user", "content": [{"type": "text", "text": "Now.", **cached}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "redacted_thinking", "data": "x"},
                    {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}, {"type": "text", "text": "So?"}]},
        ],
        "tools": [TOOL | cached | {"type": "custom"}, {"type": "web_search_20250305", "name": "web_search"}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low"},
        "stop_sequences": ["a, b"],
        "metadata": {"user_id": "me"},
    }
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "Oslo?\nNow."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": ""},
            {"role": "user", "content": "So?"},
        ],
        "tools": [{"name": "weather", "description": "Of a city", "parameters": SCHEMA}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "stop": ["a, b"],
        "user": "me",
    }
    shared = {"max_tokens": 7, "top_k": 5, "top_p": 0.5, "seed": 1}
    ours = parse_message(body | shared, ["base"], 100)
    theirs = translate.parse("/v1/chat/completions", chat | shared, ["base"], 100)
    assert (ours.prompts, ours.params) == (theirs.prompts, theirs.params)


def test_every_field_of_the_official_client_is_known():
    theirs = typing.get_type_hints(message_create_params.MessageCreateParamsStreaming)
    assert not theirs.keys() - {*MESSAGES.honoured, *MESSAGES.ignored, *MESSAGES.lacking}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            r"messages\[0\] has a block of type 'image'",
        ),
        ({"messages": [{"role": "tool", "content": "a"}]}, "should have the role"),
        ({"container": "c"}, "container='c' is not supported"),
        ({"tools": [TOOL | {"input_examples": [{}]}]}, r"tools\[0\].input_examples"),
        (
            {"tools": [{"type": "bash_20250124", "name": "bash"}], "tool_choice": {"type": "tool", "name": "bash"}},
            "demands 'bash'",
        ),
        (THINKS, "chat template has none"),
        ({"max_tokens": -1}, "max_tokens=-1"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(server, fields, message):
    with pytest.raises(anthropic.BadRequestError) as failure:
        server.anthropic.messages.create(**PLAIN | {"extra_body": fields}, stream=True)
    assert (failure.value.body["type"], failure.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert re.search(message, failure.value.body["error"]["message"])


def test_keys_models_and_other_errors(server):
    def kind(reply):
        return reply.status_code, reply.json()["error"]["type"]

    assert [model.id for model in server.anthropic.models.list()] == ["mill", "lora-pirate", "lora-robot"]
    assert server.anthropic.models.retrieve("mill").max_input_tokens == 65536
    for route in ("/v1/messages", "/v1/messages/count_tokens"):
        assert kind(post(server, route, {"x-api-key": "wrong"})) == (401, "authentication_error")
        assert post(server, route, {"Authorization": "Bearer sesame"}, messages=ASK, max_tokens=1).ok
    assert kind(post(server, "/v1/messages", model="claude", messages=ASK)) == (404, "not_found_error")
    assert kind(post(server, "/v1/messages", {"Origin": "https://example.com"})) == (403, "permission_error")


def test_an_engine_that_fails_midway_gives_an_error_event():
    with failing(300) as llm, TestClient(create_app(llm)) as web:
        body = {"messages": [{"role": "user", "content": STORY}], "stream": True, "min_tokens": 400, "max_tokens": 400}
        *_, last, _ = web.post("/v1/messages", json=body).text.split("\n\n")
    assert last.startswith('event: error\ndata: {"type": "error", "error": {"type": "api_error"')
