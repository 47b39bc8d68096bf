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
    assert str(ModelError("Grüße 👩‍🔬 a\\b\x1b[2J\r\nnext")) == "Grüße 👩‍🔬 a\\b\\x1b[2J\\r\nnext"


def test_a_record_is_one_printable_line_and_its_traceback(capsys, monkeypatch):
    logger = logging.getLogger("cogmill")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    log_to_stderr()
    logger.warning("column %s", CODES, exc_info=ValueError("\x1b"))
    assert capsys.readouterr().err == "warning: column \\x1b[2J\\r\\n\\x00\\x9b\\u202e\nValueError: \\x1b\n"
