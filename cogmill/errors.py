"""The errors that cogmill raises on purpose, and the wording that they share."""

import re
import reprlib
from collections.abc import Collection

from pydantic import ValidationError


class CogmillError(Exception):
    """The base of every error whose message is meant for the user."""

    def __str__(self) -> str:
        """A message is one line, since it quotes names from requests and files, and ends up in terminals and logs."""
        return printable(super().__str__())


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


# Control codes, line separators, the marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A URL, whose login, query and fragment are not in the groups; or a query with no scheme before it.
_URL = re.compile(r"(://)(?:[^\s/]*@)?([^\s?#]*)\S*|\?[\w.%-]+=\S*")
_KINDS = {str: "text", bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}


class _Short(reprlib.Repr):
    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(without_secrets(text), level)


_short = _Short()
_short.maxstring = _short.maxother = 80


def printable(text: str) -> str:
    """`text` on one line, with what a terminal would obey spelt as escapes."""
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)


def without_secrets(text: str) -> str:
    """`text`, less the parts of a URL in which a signature or a password would be."""
    return _URL.sub(r"\1\2", text)


def kind_of(value: object) -> str:
    """What a message says in place of a value that may be part of a prompt, since messages are logged."""
    if value is None:
        return "null"
    return "an empty list" if type(value) is list and not value else _KINDS.get(type(value), type(value).__name__)


def brief(value: object) -> str:
    """A value as it appears in a message: its repr, cut short."""
    return _cut(_short.repr(value), 240)  # reprlib bounds each level of a nested value, and they multiply


def first_fault(error: ValidationError, secrets: Collection[str] = ()) -> tuple[str | None, str]:
    """The field that failed validation, and one line naming it, the rule, and its value unless that is a secret."""
    fault = error.errors(include_url=False)[0]
    rule = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not fault["loc"]:
        return None, rule
    names = [_cut(str(name), 80) for name in fault["loc"]]  # a mapping's keys are among them
    field, path = names[0], ".".join(names)
    if fault["type"] == "missing":
        return field, f"{path} is missing"
    if fault["type"] == "extra_forbidden":
        return field, f"{path} is not a known name"
    if field in secrets:
        return field, f"{path}: {rule}"
    return field, f"{path}={brief(fault['input'])}: {rule}"


def _cut(text: str, length: int) -> str:
    return printable(text if len(text) <= length else text[: length - 3] + "...")
