"""Messages as clients send them."""

import json
from datetime import datetime

import pytest
from support.pocket import POCKET

from cogmill import InputError, Params
from cogmill.text.chat.messages import checked_messages
from cogmill.text.chat.prompts import PromptEncoder
from cogmill.text.chat.sandbox import Sandbox
from cogmill.text.tokenizers.folder import load_tokenizer

TOKENIZER = load_tokenizer(POCKET / "fp16")
EVERY_TURN = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"


@pytest.fixture(scope="module")
def prompt_of():
    def render(template, messages, now=None, **params):
        encoder = PromptEncoder(TOKENIZER.with_template(template), sandbox)
        return TOKENIZER.decode(encoder.encode(messages, 640, None, Params.parse(params), now))

    sandbox = Sandbox()
    yield render
    sandbox.close()


def turns(*pairs):
    return [dict(zip(("role", "content"), pair.split("="), strict=True)) for pair in pairs]


def past_arguments(text):
    (message,) = checked_messages(
        [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": text}}]}]
    )
    return json.loads(message["tool_calls"][0]["function"]["arguments"])


def test_a_call_that_was_cut_anywhere_can_be_sent_back():
    whole = {"path": 'a"\\😀\n', "at": [-1.5e-30, {"b": None}], "on": True}
    for text in (json.dumps(whole), json.dumps(whole, ensure_ascii=False, indent=1)):
        for end in range(len(text)):
            assert whole["path"].startswith(past_arguments(text[:end]).get("path", ""))
    assert past_arguments('{"a": 1, "text": "It was') == {"a": 1, "text": "It was"}


@pytest.mark.parametrize("text", ["{'a': 1}", '{"a": 1} x', "[1", "Oslo"])
def test_arguments_that_begin_no_object_are_refused(text):
    with pytest.raises(InputError, match="arguments: should be JSON"):
        past_arguments(text)


def test_fields_that_change_no_answer_are_taken():
    labels = {"id": "m1", "cache_control": {"type": "ephemeral"}, "provider_specific_fields": {"refusal": None}}
    given = [
        {"role": "system", "content": None},
        {"role": "user", "content": [{"type": "text", "text": "a", "cache_control": {}}], **labels},
        {"role": "assistant", "content": None, "refusal": "No.", **labels},
        {"role": "assistant", "content": None, "refusal": None},
        {"role": "tool", "content": []},
    ]
    assert checked_messages(given) == turns("system=", "user=a", "assistant=No.", "assistant=", "tool=")
    for message, named in [({"role": "user"}, "content should be text"), (given[1] | {"images": ["a"]}, "'images'")]:
        with pytest.raises(InputError, match=named):
            checked_messages([message])


@pytest.mark.parametrize(
    "template",
    [
        EVERY_TURN.replace(
            "{{ m.role", "{{ raise_exception('no') if m.role == 'system' and not loop.first }}{{ m.role"
        ),
        EVERY_TURN.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]"),
    ],
    ids=["refuses others", "drops others"],
)
def test_system_messages_are_merged_for_a_template_that_takes_one(prompt_of, template):
    assert prompt_of(template, turns("system=a", "developer=b", "user=c")) == "system=a\n\nb;user=c;"
    chat = turns("user=a", "assistant=b", "developer=c", "user=d")
    assert prompt_of(template, chat) == "system=c;user=a;assistant=b;user=d;"
    assert prompt_of(EVERY_TURN, chat) == "user=a;assistant=b;system=c;user=d;"


def test_the_date_can_be_pinned(prompt_of):
    template, chat, now = "{{ strftime_now('%d %b %Y') }}", turns("user=a"), datetime(2020, 1, 2)
    assert prompt_of(template, chat, now) == "02 Jan 2020"
    assert prompt_of(template, chat, now, chat_template_kwargs={"strftime_now": "2026-05-01"}) == "01 May 2026"
    with pytest.raises(InputError, match="strftime_now='May', which should be a date"):
        prompt_of(template, chat, chat_template_kwargs={"strftime_now": "May"})
