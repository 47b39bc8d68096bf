"""Schemas, tools and thoughts, through the official client's helpers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel
from support import tool_models
from support.openai_server import post, serving

from cogmill.grammar.constraints import Compiler

ASK = [{"role": "user", "content": "Is it warm in Oslo or in Lima?"}]
REQUEST = {"model": "mill", "seed": 1}
THINKING = "<think>\nHm.\n</think>\n\n"


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]
    warm: bool


TOOL = openai.pydantic_function_tool(Weather)
CALLS = [Weather(city="Oslo", warm=False), Weather(city="Lima", warm=True)]
CALLING = THINKING + "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'Weather', 'arguments': call.model_dump()})}\n</tool_call>" for call in CALLS
)


@pytest.fixture(scope="module")
def server(hermes):
    with serving(hermes, served_model_name="mill") as running:
        yield running


def test_parse_gives_a_pydantic_model_however_wild_the_sampling(server):
    chat, wild = server.client.chat.completions, REQUEST | {"temperature": 2}
    reply = chat.parse(**wild, messages=ASK, response_format=Weather, n=4, reasoning_effort="none")
    parsed = [choice.message.parsed for choice in reply.choices]
    assert [type(one) for one in parsed] == [Weather] * 4
    with chat.stream(**wild, messages=ASK, response_format=Weather, n=4, reasoning_effort="none") as stream:
        assert [choice.message.parsed for choice in stream.get_final_completion().choices] == parsed
    asked = {"input": ASK, "text_format": Weather, "reasoning": {"effort": "none"}, "extra_body": {"seed": 1}}
    assert server.client.responses.parse(**asked, temperature=2).output_parsed == parsed[0]
    with server.client.responses.stream(**asked, model="mill", temperature=2) as stream:
        assert stream.get_final_response().output_parsed == parsed[0]
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(**wild, messages=ASK, response_format=Weather, max_tokens=3)


def test_a_json_object_and_our_own_constraints(server):
    def text(**fields):
        return post(server, "/v1/completions", prompt="Hi", seed=1, **fields).json()["choices"][0]["text"]

    assert text(response_format={"type": "json_object"}, max_tokens=3).startswith("{")
    assert text(choices=["yes", "no"]) in ("yes", "no") and text(regex="[0-9]{4}").isdecimal()


def test_a_constrained_completion_keeps_its_thoughts_apart(server, hermes):
    asked = REQUEST | {"prompt": "Hi", "max_tokens": 50, "choices": ["yes", "no"]}
    with tool_models.saying(hermes, THINKING + "yes"):
        (whole,) = post(server, "/v1/completions", **asked).json()["choices"]
        events = post(server, "/v1/completions", **asked, stream=True).text.split("\n\n")[:-2]
    parts = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert (whole["reasoning_content"], whole["text"]) == ("Hm.", "yes")
    assert ["".join(part.get(name, "") for part in parts) for name in ("reasoning", "text")] == ["Hm.", "yes"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_enforced_is_a_400(server, stream):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.client.chat.completions.create(**REQUEST, messages=ASK, response_format=form, stream=stream)


def test_plain_requests_are_answered_while_many_schemas_compile(server, monkeypatch):
    compiling, answered, build = threading.Semaphore(0), threading.Event(), Compiler.compile

    def held(*arguments):
        compiling.release()
        assert answered.wait(60)
        return build(*arguments)

    monkeypatch.setattr(Compiler, "compile", held)
    asked = {"json_schema": {"const": 3}, "temperature": 0}
    with ThreadPoolExecutor(33) as pool:  # more than an event loop ever has threads
        replies = [pool.submit(post, server, "/v1/completions", prompt="Hi", **asked) for _ in range(33)]
        assert all(compiling.acquire(timeout=60) for _ in range(8))
        assert post(server, "/v1/completions", prompt="Hi").ok
        answered.set()
        assert {reply.result().json()["choices"][0]["text"] for reply in replies} == {"3"}


def test_a_tool_round_trip_through_the_streaming_helper(server, hermes, prompts):
    chat = server.client.chat.completions
    with tool_models.saying(hermes, CALLING):
        (whole,) = chat.parse(**REQUEST, messages=ASK, tools=[TOOL]).choices
        with chat.stream(**REQUEST, messages=ASK, tools=[TOOL]) as stream:
            events, (choice,) = list(stream), stream.get_final_completion().choices
    done = [event.parsed_arguments for event in events if event.type == "tool_calls.function.arguments.done"]
    assert done == CALLS and '"Weather"' in prompts[0]
    for one in (whole, choice):
        assert (one.finish_reason, one.message.content or "") == ("tool_calls", "")
        assert one.message.reasoning == one.message.reasoning_content == "Hm."
        assert [call.function.parsed_arguments for call in one.message.tool_calls] == CALLS
    assert [call.id for call in whole.message.tool_calls] == [call.id for call in choice.message.tool_calls]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "31 C"} for call in whole.message.tool_calls]
    with tool_models.saying(hermes, "In Lima."):
        for message in (whole.message, choice.message):
            with chat.stream(**REQUEST, messages=[*ASK, message, *results], tools=[TOOL]) as stream:
                (final,) = stream.get_final_completion().choices
            assert (final.finish_reason, final.message.content, final.message.tool_calls) == ("stop", "In Lima.", None)
        body = {"messages": [*ASK, whole.message.to_dict(), *results], "tools": [TOOL]}
        assert post(server, "/v1/chat/completions", **body, user=" " * 2**20).ok  # for the separate process
    assert len(set(prompts[2:])) == 1 and prompts[2].count("31 C") == 2
    assert hermes.detokenize(post(server, "/tokenize", **body).json()["tokens"], special=True) == prompts[2]


def test_a_tool_round_trip_through_responses(server, hermes, prompts):
    responses = server.client.responses
    with tool_models.saying(hermes, CALLING):
        whole = responses.parse(input=ASK, tools=[TOOL])
        with responses.stream(model="mill", input=ASK, tools=[TOOL]) as stream:
            events, streamed = list(stream), stream.get_final_response()
    for response in (whole, streamed):
        thoughts, *calls = response.output
        assert thoughts.content[0].text == "Hm." and [call.parsed_arguments for call in calls] == CALLS
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == "".join(call.arguments for call in calls)

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "31 C"} for call in calls]
    with tool_models.saying(hermes, "In Lima."):
        assert responses.parse(input=[*ASK, *streamed.output, *results], tools=[TOOL]).output_text == "In Lima."
    assert prompts[-1].count("31 C") == 2 and '"warm": true' in prompts[-1]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Weather"}}])
def test_a_call_that_is_asked_for_is_made(server, choice):
    asked = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none", "temperature": 2, "n": 3}
    with server.client.chat.completions.stream(**REQUEST, messages=ASK, tools=[TOOL], **asked) as stream:
        for one in stream.get_final_completion().choices:
            (call,) = one.message.tool_calls
            assert (one.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Weather)


@pytest.mark.parametrize(("reasoning", "want"), [("inline", (None, THINKING + "Yes.")), ("separate", ("Hm.", "Yes."))])
def test_thoughts_are_inline_or_separate_and_every_token_has_its_score(hermes, reasoning, want):
    with (
        serving(hermes, served_model_name="mill", reasoning=reasoning) as server,
        tool_models.saying(hermes, THINKING + "Yes."),
    ):
        whole = server.client.chat.completions.create(**REQUEST, messages=ASK, logprobs=True)
        with server.client.chat.completions.stream(**REQUEST, messages=ASK, logprobs=True) as stream:
            streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        assert (getattr(choice.message, "reasoning_content", None), choice.message.content) == want
        assert len(choice.logprobs.content) == whole.usage.completion_tokens


def test_the_templates_fields_reach_it(server, prompts):
    def ask(messages=ASK, **fields):
        assert post(server, "/v1/chat/completions", messages=messages, max_tokens=1, **fields).ok
        return prompts[-1]

    assert ask() != ask(reasoning_effort="none") == ask(chat_template_kwargs={"enable_thinking": False})
    begun = [*ASK, {"role": "assistant", "content": "In Li"}]
    assert ask(begun, continue_final_message=True, add_generation_prompt=False).endswith("In Li")
