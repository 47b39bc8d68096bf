"""Bodies and replies, with no server."""

import contextlib
import subprocess
import sys
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import ResponseStreamEvent, response_create_params
from pydantic import TypeAdapter

from cogmill import Chunk, Completion, EngineError, InputError
from cogmill.result import ToolCall, ToolCallDelta
from cogmill.serving.dialects import translate
from cogmill.serving.dialects.anthropic.request import MESSAGES, parse_message
from cogmill.serving.dialects.openai import request as requests
from cogmill.serving.dialects.responses.reply import ResponseReply
from cogmill.serving.dialects.responses.request import RESPONSES
from cogmill.serving.dialects.vllm import tokens
from cogmill.serving.options import ServerOptions

ROUTES = {
    "/v1/completions": (requests.COMPLETIONS, completion_create_params.CompletionCreateParamsStreaming),
    "/v1/chat/completions": (requests.CHAT, chat_create_params.CompletionCreateParamsStreaming),
    "/v1/responses": (RESPONSES, response_create_params.ResponseCreateParamsStreaming),
}
LEAST = dict(
    zip(ROUTES, [{"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}, {"input": "a"}], strict=True)
)
EVENT = TypeAdapter(ResponseStreamEvent)


def parse(route, **fields):
    return translate.parse(route, LEAST[route] | fields, ["base", "lora"], 100)


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_of_the_official_client_is_honoured_ignored_or_refused_by_name(route):
    fields, theirs = ROUTES[route]
    assert not typing.get_type_hints(theirs).keys() - {*fields.honoured, *fields.ignored, *fields.lacking}
    for name in {*fields.lacking, "grammar"}:
        with pytest.raises(InputError, match=f"{name}.*not supported") as failure:
            parse(route, **{name: "something"})
        assert failure.value.param == name


@pytest.mark.parametrize("route", ROUTES)
def test_harmless_fields_change_nothing(route):
    harmless = {
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {"mode": "implicit"},
        "stream_options": {"include_obfuscation": True},
        "service_tier": "flex",
        "store": True,
        "tools": [],
        "tool_choice": "auto",
        "top_k": -1,
        "temperature": None,
    }
    assert parse(route, **harmless) == parse(route)


def test_a_null_prompt_is_an_empty_one():
    assert parse("/v1/completions", prompt=None).prompts == [""]
    with pytest.raises(InputError, match="prompt is missing"):
        translate.parse("/v1/completions", {}, ["base"], 100)


def test_a_response_means_what_the_same_chat_does():
    schema, function = {"type": "integer"}, {"name": "add", "parameters": {"type": "object"}}
    calls = [{"name": "add", "arguments": "{}"}, {"name": "add", "arguments": '{"a":1}'}]
    response = parse(
        "/v1/responses",
        instructions="Be brief.",
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": "Add"}]},
            {"type": "reasoning", "id": "rs", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes"}]},
            *({"type": "function_call", "call_id": str(n), **call} for n, call in enumerate(calls)),
            *({"type": "function_call_output", "call_id": str(n), "output": "2"} for n in range(2)),
        ],
        tools=[{"type": "function", **function, "strict": True}],
        tool_choice={"type": "function", "name": "add"},
        text={"format": {"type": "json_schema", "name": "n", "schema": schema}},
        reasoning={"effort": "none", "summary": "auto"},
        max_output_tokens=7,
        model="lora",
    )
    made = [{"id": str(n), "type": "function", "function": call} for n, call in enumerate(calls)]
    chat = parse(
        "/v1/chat/completions",
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Add"},
            {"role": "assistant", "content": "Yes", "reasoning": "Hm", "tool_calls": made},
            *({"role": "tool", "tool_call_id": str(n), "content": "2"} for n in range(2)),
        ],
        tools=[{"type": "function", "function": function | {"strict": True}}],
        tool_choice={"type": "function", "function": {"name": "add"}},
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
        reasoning_effort="none",
        max_tokens=7,
        model="lora",
    )
    assert (response.prompts, response.params) == (chat.prompts, chat.params)
    assert chat.params.json_schema == schema and chat.params.lora == "lora"


WORDS = ["type", "role", "content", "text", "format", "effort", "schema", "json_schema", "function", "name", "output"]
WORDS += ["call_id", "arguments", "message", "reasoning", "function_call", "function_call_output", "assistant"]
WORDS += ["user", "id", "tools", "namespace", "allowed_tools", "mode", "auto", "tool_use", "tool_result", "input"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from(["", *WORDS]),
    lambda of: st.lists(of, max_size=3) | st.dictionaries(st.sampled_from(WORDS), of, max_size=4),
    max_leaves=6,
)


@given(VALUES)
def test_any_value_of_any_field_is_read_or_refused(value):
    for route, (fields, _) in ROUTES.items():
        for name in (*fields.honoured, *fields.lacking, "metadata"):
            with contextlib.suppress(InputError):
                assert parse(route, **{name: value}).prompts
    for name in (*MESSAGES.honoured, *MESSAGES.lacking):
        with contextlib.suppress(InputError):
            assert parse_message(LEAST["/v1/chat/completions"] | {name: value}, ["base"], 100).prompts
    for name in ("model", "prompt", "messages", "tools", "tokens"):
        for read in (tokens.parse_tokenize, tokens.parse_detokenize):
            with contextlib.suppress(InputError):
                assert read(["base"], {name: value}).prompts


def test_a_responses_items_follow_one_another_when_one_chunk_spans_them():
    request = parse("/v1/responses", stream=True)
    reply, calls = ResponseReply(request), [ToolCall("x", "f", '{"a":1}'), ToolCall("y", "g", '{"b')]
    done = Completion("", [], "length", 0, 1, 1, reasoning="Hm", content="So", tool_calls=calls)
    first = Chunk("", [], reasoning="Hm", tool_calls=[ToolCallDelta(0, '{"a"', "x", "f")])
    second = Chunk("", [], content="So", tool_calls=[ToolCallDelta(0, ":1}"), ToolCallDelta(1, '{"b', "y", "g")])
    events = [*reply.opening(1, 0), *reply.more(0, first), *reply.more(0, second), *reply.ended(0, done)]
    events = [EVENT.validate_python(event) for event in (*events, *reply.closing([done]))]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[-1].type, response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [(item.type, item.status, getattr(item, "arguments", None)) for item in response.output] == [
        ("reasoning", "completed", None),
        ("function_call", "completed", '{"a":1}'),
        ("message", "completed", None),
        ("function_call", "incomplete", '{"b'),
    ]
    failed = [EVENT.validate_python(event) for event in reply.failed(EngineError("Broken"))]
    assert (failed[0].message, failed[1].response.error.message) == ("Broken", "Broken")


def test_origins_are_read_as_people_write_them():
    given = ["HTTPS://Example.com/", "http://localhost:3000, *"]
    assert ServerOptions.parse({"allow_origin": given}).allow_origin == (
        "https://example.com",
        "http://localhost:3000",
        "*",
    )
    for origin in ("example.com", "https://example.com/page", "https://*.example.com"):
        with pytest.raises(InputError, match="a scheme and a host"):
            ServerOptions.parse({"allow_origin": origin})


def test_only_a_server_on_the_loopback_address_minds_its_name():
    for host, minds in {"127.0.0.1": True, "localhost": True, "::1": True, "0.0.0.0": False, "[::]": False}.items():
        assert (ServerOptions().listening_on(host).refusal(None, "example.com") is not None) == minds
        assert ServerOptions().listening_on(host).refusal("https://example.com", None)
    with pytest.raises(InputError, match="a host name with no scheme"):
        ServerOptions.parse({"allow_host": "https://example.com"})


def test_it_needs_no_web_framework_and_no_torch():
    heavy = "{'starlette', 'prometheus_client', 'torch'}"
    modules = (
        "cogmill.serving.http.bodies, cogmill.serving.dialects.translate, cogmill.serving.dialects.vllm.lora_updates"
    )
    code = f"import sys, {modules}; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
