"""What a user sent comes back short and harmless, in errors and in the log."""

import logging

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cogmill import InputError, ModelError, Params
from cogmill.options import LoadOptions
from cogmill.progress import log_to_stderr

CODES = "\x1b[2J\r\n\x00\x9b\u202e"


@given(st.text(st.sampled_from(f"ab{CODES}\ud800"), min_size=1), st.sampled_from([1, 1000]))
@example("k", 100_000)
def test_a_key_or_a_name_is_quoted_short_and_printable(text, times):
    name = "k" + text * times
    for settings, values in [
        (Params, {"logit_bias": {name: 1}}),
        (Params, {name: 1}),
        (Params, {"stop": [[[[[name[:90]] * 6] * 6] * 6] * 6]}),
        (LoadOptions, {"loras": {name: 1}}),
    ]:
        with pytest.raises(InputError) as failure:
            settings.parse(values)
        assert str(failure.value).isprintable() and len(str(failure.value)) < 700


def test_no_message_holds_control_codes_but_other_text_stays():
    assert str(ModelError("Grüße 👩‍🔬 a\\b\x1b[2J\r\nnext")) == "Grüße 👩‍🔬 a\\b\\x1b[2J\\r\\nnext"


@pytest.mark.parametrize(
    "url",
    [
        "https://example.com/a.zip?sig=swordfish",
        "https://example.com/a.zip?" + "padding=0&" * 50 + "sig=swordfish",
        "https://me:swordfish@example.com/a.zip#swordfish",
        "s3://example.com/a.zip?swordfish",
        "example.com/a.zip?X-Amz-Signature=swordfish",
    ],
)
def test_a_url_is_quoted_without_its_secrets(llm, url):
    for params in ({"lora": url}, {"top_k": [url]}, {url: 1}):
        with pytest.raises(InputError, match=r"example\.com/a\.zip'") as failure:
            llm.stream("Hi", **params)
        assert "swordfish" not in str(failure.value)


@pytest.mark.parametrize(
    "second",
    [
        "swordfish",
        {"role": "user", "content": {"text": "swordfish"}},
        {"role": "user", "content": ["swordfish"]},
        {"role": "assistant", "tool_calls": "swordfish"},
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "swordfish"}]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": swordfish}'}}]},
    ],
)
def test_a_malformed_message_is_named_by_its_place_and_is_not_quoted(llm, second):
    with pytest.raises(InputError, match=r"messages\[1\]") as failure:
        llm.stream([{"role": "user", "content": "Hi"}, second])
    assert "swordfish" not in str(failure.value)


def test_a_record_is_one_printable_line_and_its_traceback(capsys, monkeypatch):
    logger = logging.getLogger("cogmill")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    log_to_stderr()
    logger.warning("column %s", CODES, exc_info=ValueError("\x1b"))
    assert capsys.readouterr().err == "warning: column \\x1b[2J\\r\\n\\x00\\x9b\\u202e\nValueError: \\x1b\n"
