"""What a request adds to a chat template's variables: `chat_template_kwargs` and `reasoning_effort`."""

import re
from datetime import datetime
from typing import Any

from cogmill.errors import InputError, brief
from cogmill.params import Params

DATE = "strftime_now"  # the function with which templates read the clock. As a variable, it holds the time to tell them
_PARAM = "chat_template_kwargs"
_SWITCHES = ("enable_thinking", "thinking")  # Qwen's name for it, and DeepSeek's
_RESERVED = re.compile(
    r"messages|tools|custom_tools|chat_template|add_generation_prompt|continue_final_message|\w+_token"
    r"|raise_exception|namespace|range|dict"
)


def wants_thoughts(params: Params) -> bool | None:
    """None, if the request leaves that to the model."""
    given = params.chat_template_kwargs or {}
    wishes = {name: given[name] for name in _SWITCHES if given.get(name) is not None}
    for name, wish in wishes.items():
        if not isinstance(wish, bool):
            raise InputError(f"{_PARAM} has {name}={brief(wish)}, which should be true or false", _PARAM)
    if params.reasoning_effort is not None:
        wishes[f"reasoning_effort={params.reasoning_effort!r}"] = params.reasoning_effort != "none"
    if len(set(wishes.values())) > 1:
        raise InputError(f"{' and '.join(wishes)} disagree on whether the model is to think", _PARAM)
    return next(iter(wishes.values()), None)


def variables(params: Params, source: str, *, thinks: bool) -> dict[str, Any]:
    """`thinks` is whether the template, `source`, has markers for thoughts."""
    given, wish = params.chat_template_kwargs or {}, wants_thoughts(params)
    if not given and wish is None:
        return {}
    words = set(re.findall(r"\w+", source))
    for name in given:
        if _RESERVED.fullmatch(name):
            raise InputError(f"{_PARAM} cannot set {brief(name)}", _PARAM)
        if name == DATE:
            _check_date(given[name])
        elif name not in words and name not in _SWITCHES:
            raise InputError(f"{_PARAM} has {brief(name)}, which this model's chat template does not use", _PARAM)
    if wish and not thinks and not words & {*_SWITCHES, "reasoning_effort"}:
        param = _PARAM if params.reasoning_effort is None else "reasoning_effort"
        raise InputError(f"{param} asks for thinking, and this model's chat template has none", param)
    implied: dict[str, Any] = {} if wish is None else dict.fromkeys(_SWITCHES, wish)
    if params.reasoning_effort is not None:
        implied["reasoning_effort"] = params.reasoning_effort
        if given.get("reasoning_effort", params.reasoning_effort) != params.reasoning_effort:
            raise InputError(f"reasoning_effort is given twice, once in {_PARAM}, and the two disagree", _PARAM)
    return dict(given) | implied


def _check_date(value: Any) -> None:
    try:
        datetime.fromisoformat(value)
    except (TypeError, ValueError):
        message = f"{_PARAM} has {DATE}={brief(value)}, which should be a date such as '2026-05-01', or one with a time"
        raise InputError(message, _PARAM) from None
