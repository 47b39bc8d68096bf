"""Chat messages, from the shapes in which callers give them to one checked form."""

from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_core

from cogmill import limits
from cogmill.errors import InputError, brief, kind_of
from cogmill.params import TOOL_NAME
from cogmill.settings import from_json, to_json

_FIELDS = {  # besides `role`, `content` and `name`
    "system": (),
    "user": (),
    "assistant": ("tool_calls", "reasoning_content", "reasoning", "refusal"),
    "tool": ("tool_call_id",),
}
# Clients' own labels, and their second readings of the content or the thoughts. No template would show them.
_HARMLESS = {
    *("id", "status", "cache_control", "provider_specific_fields", "provider_metadata", "extra_content"),
    *("parsed", "annotations", "thinking_blocks", "reasoning_details"),
}


def checked_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """The result is as good an input as `messages` was. In it a call's arguments are JSON text."""
    limits.check(len(messages), limits.MESSAGES, "entries", "messages")
    checked, size, calls = list[dict[str, Any]](), 0, 0
    for n, message in enumerate(messages):
        fields = _fields(message, where := f"messages[{n}]")
        if fields["role"] == "tool" and not (checked and checked[-1]["role"] in ("assistant", "tool")):
            raise InputError(f"{where} has the role 'tool', and should follow the assistant's call", "messages")
        for key in ("content", *fields.keys() & {"name", "reasoning_content", "tool_call_id"}):
            if not isinstance(fields.get(key), str):
                raise InputError(f"{where}.{key} should be text, not {kind_of(fields.get(key))}", "messages")
            size += limits.check_text(fields[key], "messages")
        if (given := fields.get("tool_calls")) is not None:
            if not isinstance(given, list | tuple):
                raise InputError(f"{where}.tool_calls should be a list, not {kind_of(given)}", "messages")
            limits.check(calls := calls + len(given), limits.MESSAGES, "tool calls or more", "messages")
            fields["tool_calls"] = [_call(call, f"{where}.tool_calls[{k}]") for k, call in enumerate(given)]
            for call in fields["tool_calls"]:
                size += sum(limits.check_text(text, "messages") for text in (call["id"], *call["function"].values()))
        limits.check(size, limits.PROMPT_BYTES, "bytes or more", "messages")
        checked.append(fields)
    return checked


def _fields(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InputError(f"{where} should be an object with a role and content, not {kind_of(message)}", "messages")
    fields = {key: value for key, value in message.items() if key not in _HARMLESS and not _is_unset(value)}
    if fields.get("role") == "developer":  # OpenAI's newer name
        fields["role"] = "system"
    if not isinstance(role := fields.get("role"), str) or role not in _FIELDS:
        raise InputError(f"{where} has the role {brief(role)}; the roles are {', '.join(_FIELDS)}", "messages")
    if unknown := fields.keys() - {"role", "content", "name", *_FIELDS[role]}:
        name = brief(next(iter(unknown)))
        raise InputError(f"{where} has {name}, which is not supported for the role {role}", "messages")
    if "refusal" in fields:  # which is what the assistant said
        fields.setdefault("content", fields.pop("refusal"))
    if "reasoning" in fields:  # vLLM's name
        fields.setdefault("reasoning_content", fields.pop("reasoning"))
    if isinstance(fields.get("content"), list):
        fields["content"] = "\n".join(_text_of(part, where) for part in fields["content"])
    if "content" in message or role == "assistant":  # null, or a list of no parts
        fields.setdefault("content", "")
    return fields


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def _text_of(part: Any, where: str) -> str:
    if not isinstance(part, Mapping):
        raise InputError(f"{where} has a part that is {kind_of(part)}, and should be an object with a type", "messages")
    if (kind := part.get("type")) not in ("text", "refusal") or not isinstance(part.get(kind), str):
        raise InputError(f"{where} has a part of type {brief(kind)}; only text parts are supported", "messages")
    return str(part[kind])


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or call.get("type") not in ("function", None):
        raise InputError(f"{where} should have a function with a name and arguments", "messages")
    if not isinstance(name := function.get("name"), str) or not TOOL_NAME.fullmatch(name):
        raise InputError(f"{where} has the name {brief(name)}, which no tool can have", "messages")
    if not isinstance(given := call.get("id") or "", str):
        raise InputError(f"{where}.id should be text, not {brief(given)}", "messages")
    arguments = function.get("arguments")
    try:
        if isinstance(arguments, str):
            limits.check_text(arguments, "messages")
        if not isinstance(parsed := {} if arguments in (None, "") else _arguments(arguments), Mapping):
            raise ValueError("should be a JSON object")
        text = to_json(parsed, "messages")
    except ValueError as error:
        raise InputError(f"{where}.function.arguments: {error}", "messages") from None
    return {"id": given, "type": "function", "function": {"name": name, "arguments": text}}


def _arguments(given: Any) -> Any:
    """Arguments that the token limit cut short count for as much of them as was written."""
    try:
        return from_json(given)
    except ValueError as error:
        try:
            pydantic_core.from_json(given)
        except ValueError as fault:
            if str(fault).startswith("EOF") and given.lstrip().startswith("{"):
                return pydantic_core.from_json(given, allow_partial="trailing-strings")
        raise error
