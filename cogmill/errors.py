"""The errors that cogmill raises on purpose, and the wording that they share."""

import reprlib

from pydantic import ValidationError


class CogmillError(Exception):
    """The base of every error whose message is meant for the user."""


class InputError(CogmillError, ValueError):
    """A prompt, parameter or option is not acceptable. Nothing was generated."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InputError):
    """The prompt does not fit in the context."""


class CacheMissError(InputError):
    """`cache_only` was on, and the cache lacks some answers."""

    def __init__(self, missing: list[str]) -> None:
        shown = ", ".join(missing[:20]) + (", ..." if len(missing) > 20 else "")
        super().__init__(f"the cache lacks {len(missing):,} answers: {shown}", "cache_only")
        self.missing = missing


class ModelError(CogmillError):
    """A model or adapter is missing, damaged or unsupported."""


class EngineError(CogmillError):
    """Generation broke off. If `LLM.healthy` is still true, only this request was affected."""


class BusyError(CogmillError):
    """Too many requests are waiting. The same request may succeed later."""


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def brief(value: object) -> str:
    """A value as it appears in a message: its repr, cut short."""
    return _short.repr(value)


def first_fault(error: ValidationError) -> tuple[str | None, str]:
    """The field that failed validation, and one line naming it, its value and the rule."""
    fault = error.errors(include_url=False)[0]
    rule = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not fault["loc"]:
        return None, rule
    field, path = str(fault["loc"][0]), ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return field, f"{path} is missing"
    if fault["type"] == "extra_forbidden":
        return field, f"{path} is not a known name"
    return field, f"{path}={brief(fault['input'])}: {rule}"
