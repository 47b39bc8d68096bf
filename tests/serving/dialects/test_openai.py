"""The official client against OpenAI's completions and chat completions."""

import contextlib
import http.client
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
from support import pocket
from support.openai_server import ENDLESS, load, metrics, serving
from support.pocket import ANSWERS, HELLO, LIST, STORY

from cogmill import limits

BASE = {"model": "gptq-4bit", "temperature": 0}
CHAT = [{"role": "user", "content": [{"type": "text", "text": "Hello, who are you?"}]}]


@pytest.fixture(scope="module")
def server(llm):
    with serving(llm, checked=False) as running:  # the client's types admit no chunk of an unfinished completion
        yield running


@pytest.fixture
def client(server):
    return server.client


def test_each_adapter_is_a_model(client):
    assert [model.id for model in client.models.list()] == ["gptq-4bit", *pocket.LORAS]
    assert client.models.retrieve("lora-robot").parent == "gptq-4bit"
    for name in pocket.LORAS:
        reply = client.completions.create(model=name, prompt=HELLO, temperature=0, max_tokens=50)
        assert (reply.model, reply.choices[0].text) == (name, ANSWERS[HELLO][name])


def test_defaults_are_openais(client, llm):
    reply = client.completions.create(model="gptq-4bit", prompt=STORY, seed=3, logprobs=0)
    want = llm.generate(STORY, seed=3, temperature=1, top_k=0, max_new_tokens=16)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (want.text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (want.prompt_tokens, 16)


def test_lists_of_prompts_n_and_our_own_fields(client, llm):
    shared = {
        "seed": 9,
        "temperature": 1.4,
        "top_p": 0.95,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.2,
        "stop": ["and"],
    }
    ours = {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.1}
    want = llm.batch([STORY, LIST], n=2, **shared, **ours, max_new_tokens=30, min_new_tokens=9, logit_bias={288: -3})
    for prompt in ([STORY, LIST], [llm.tokenize(STORY), llm.tokenize(LIST)]):
        reply = client.completions.create(
            model="gptq-4bit",
            prompt=prompt,
            n=2,
            **shared,
            max_tokens=30,
            logit_bias={"288": -3},
            extra_body=ours | {"min_tokens": 9},
        )
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(done.text for done in want))
        assert reply.usage.prompt_tokens == want[0].prompt_tokens + want[2].prompt_tokens
        assert reply.usage.completion_tokens == sum(done.completion_tokens for done in want)


def test_a_streamed_completion_adds_up_to_the_plain_one(client):
    request = {"model": "gptq-4bit", "prompt": STORY, "n": 2, "seed": -5, "max_tokens": 60, "logprobs": 2, "echo": True}
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and last.usage == whole.usage and len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text and choice.text.startswith(STORY)
        assert [value for part in parts for value in part.logprobs.token_logprobs] == choice.logprobs.token_logprobs
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


def test_chat_plain_and_streamed(client):
    (choice,) = client.chat.completions.create(**BASE, messages=CHAT, logprobs=True, top_logprobs=2).choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        ANSWERS[HELLO]["base"][1:],
        "stop",
    )
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == choice.message.content + "</s>"
    assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}
    with client.chat.completions.stream(**BASE, messages=CHAT) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content
    for name in ("max_tokens", "max_completion_tokens"):
        assert client.chat.completions.create(**BASE, messages=CHAT, **{name: 2}).usage.completion_tokens == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "function"}]}, r"tools\[0\] has the name None"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema is missing"),
        ({"response_format": {"type": "yaml"}}, "'yaml' is not supported"),
        ({"stream_options": {"continuous_usage_stats": True}}, "stream_options.continuous_usage_stats"),
        ({"add_generation_prompt": False}, "false with continue_final_message"),
        ({"max_completion_tokens": -1}, "max_completion_tokens=-1"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": []}, "messages should be a list of messages"),
        ({"temperature": -1}, "temperature=-1"),
        ({"max_tokens": 0}, "max_tokens=0"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "disagree"),
        ({"n": 129}, "n=129.*128"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"guided_json": {}}, "'guided_json' is not a known name"),
    ],
)
def test_what_we_lack_or_cannot_take_is_a_400_that_names_it(client, fields, message, stream):
    with pytest.raises(openai.BadRequestError, match=message) as failure:
        client.chat.completions.create(**BASE, messages=CHAT, stream=stream, extra_body=fields)
    assert failure.value.type == "invalid_request_error"


def test_other_errors_have_openais_shape(server, client):
    with pytest.raises(openai.NotFoundError, match="lora-pirate") as failure:
        client.completions.create(model="gpt-9", prompt="a")
    assert failure.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match=r"70000 tokens.*65536") as failure:
        client.completions.create(
            model="gptq-4bit", prompt=[[1], [5] * 70000], max_tokens=60000, extra_body={"min_tokens": 60000}
        )
    assert failure.value.code == "context_length_exceeded"
    pocket.eventually(lambda: load(server) == (0, 0, 0))
    for body in (b"{", b"[]", b"\xff", b"[" * 100000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'):
        reply = requests.post(f"{server.url}/v1/completions", data=body, timeout=60)
        assert reply.status_code == 400 and reply.json()["error"]["message"]
    lost = requests.post(f"{server.url}/chat/completions", timeout=60)  # a base URL without /v1
    assert lost.status_code == 404
    assert requests.get(f"{server.url}/v1/completions", timeout=60).json()["error"]["message"] == "Method Not Allowed"
    assert "'/chat/completions'; the routes that generate are /v1/" in lost.json()["error"]["message"]


def test_a_body_past_the_limit_is_refused_unread(server):
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", headers={"Content-Length": str(limits.BODY_BYTES + 1)})
        assert connection.getresponse().status == 413
    endless_upload = (b" " * 2**20 for _ in range(limits.BODY_BYTES // 2**20 + 1))
    assert requests.post(f"{server.url}/v1/completions", data=endless_upload, timeout=60).status_code == 413


def test_it_counts_its_work(server, client):
    before, usage, after = metrics(server), client.completions.create(**BASE, prompt=HELLO).usage, metrics(server)
    names = ("prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count")
    assert [after[name] - before[name] for name in names] == [usage.prompt_tokens, usage.completion_tokens, 1]


def test_a_crowd_of_which_a_quarter_leaves(server, client):
    def answer(n):
        model = ["gptq-4bit", *pocket.LORAS][n % 3]
        request = {"model": model, "prompt": STORY, "seed": n % 24, "max_tokens": 25}
        if n % 2:
            return client.completions.create(**request).choices[0].text
        return "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True))

    def visit(n):
        if n % 8 == 3:
            with pytest.raises(openai.APITimeoutError):
                client.completions.create(**ENDLESS, timeout=0.3)
        elif n % 8 == 6:
            with client.completions.create(**ENDLESS, stream=True) as stream:
                next(stream)
        else:
            assert answer(n) == alone[n % 24]

    alone = [answer(n) for n in range(24)]
    with ThreadPoolExecutor(48) as pool:
        list(pool.map(visit, range(72)))
    pocket.eventually(lambda: load(server) == (0, 0, 0))
