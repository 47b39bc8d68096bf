"""Chat messages, from the shapes in which callers give them to the one that templates expect."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any

from cogmill import limits
from cogmill.errors import InputError, brief, kind_of
from cogmill.params import TOOL_NAME
from cogmill.settings import from_json, to_json
from cogmill.text.answer.families import ID, PLAIN, Family

_FIELDS = {  # besides `role`, `content` and `name`
    "system": (),
    "user": (),
    "assistant": ("tool_calls", "reasoning_content", "reasoning", "parsed"),
    "tool": ("tool_call_id",),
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


def uses_tools(messages: Sequence[Mapping[str, Any]]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def for_template(messages: list[dict[str, Any]], family: Family | None) -> list[dict[str, Any]]:
    """Checked messages, in which arguments are objects, every call has an id, and a result has its tool's name."""

    def fitting(given: str) -> str:
        if family is None or not family.short_ids or re.fullmatch(ID, given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    shaped: list[dict[str, Any]] = []
    calls: list[tuple[str, dict[str, str]]] = []  # the id and the function of each of the latest
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        for message in _paired(list(group), calls, len(shaped)) if are_results else map(dict, group):
            if are_results:
                message["tool_call_id"] = fitting(message["tool_call_id"])
            elif made := message.get("tool_calls"):
                calls = [(call["id"] or f"call_{len(shaped)}_{k}", call["function"]) for k, call in enumerate(made)]
                message["tool_calls"] = [
                    {
                        "id": fitting(given),
                        "type": "function",
                        "function": one | {"arguments": json.loads(one["arguments"])},
                    }
                    for given, one in calls
                ]
            shaped.append(message)
    return shaped


def _paired(
    results: list[dict[str, Any]], calls: list[tuple[str, dict[str, str]]], start: int
) -> Iterator[dict[str, Any]]:
    """In the order of their calls: most templates write no ids, so the model has only that to go by.

    A result with no id answers the first call that no other does. One that answers no call comes last.
    """
    named: defaultdict[str, deque[int]] = defaultdict(deque)
    for n, result in enumerate(results):
        named[result.get("tool_call_id", "")].append(n)
    for given, function in calls:
        if waiting := named[given] or named[""]:
            yield {"name": function["name"], **results[waiting.popleft()], "tool_call_id": given}
    for n in sorted(chain(*named.values())):
        yield results[n] | {"tool_call_id": results[n].get("tool_call_id") or f"call_{start + n}"}


def with_calls_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that would drop `tool_calls`. They are written as the family `PLAIN` writes them."""
    written = []
    for message in messages:
        written.append(message := dict(message))
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
    return written


def with_results_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that has no `tool` role. Results in a row make one turn, since roles may have to alternate."""
    written: list[dict[str, Any]] = []
    for n, message in enumerate(messages):
        if message["role"] != "tool":
            written.append(message)
            continue
        result = f"The result of {message.get('name', 'the call')}: {message['content']}"
        if n and messages[n - 1]["role"] == "tool":
            written[-1]["content"] += f"\n{result}"
        else:
            written.append({"role": "user", "content": result})
    return written


def with_tools_as_text(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that would drop `tools`. They go in the first message, since it may have no `system` role."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    told = f"You can call these functions:\n{listed}\nA call is written {PLAIN.call}."
    return [messages[0] | {"content": f"{told}\n\n{messages[0]['content']}"}, *messages[1:]]


def _fields(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InputError(f"{where} should be an object with a role and content, not {kind_of(message)}", "messages")
    fields = {key: value for key, value in message.items() if not _is_unset(value)}
    if fields.get("role") == "developer":  # OpenAI's newer name
        fields["role"] = "system"
    if not isinstance(role := fields.get("role"), str) or role not in _FIELDS:
        raise InputError(f"{where} has the role {brief(role)}; the roles are {', '.join(_FIELDS)}", "messages")
    if unknown := fields.keys() - {"role", "content", "name", *_FIELDS[role]}:
        name = brief(next(iter(unknown)))
        raise InputError(f"{where} has {name}, which is not supported for the role {role}", "messages")
    fields.pop("parsed", None)  # the official client's own reading of the content
    if "reasoning" in fields:  # vLLM's name
        fields.setdefault("reasoning_content", fields.pop("reasoning"))
    if isinstance(fields.get("content"), list):
        fields["content"] = "\n".join(_text_of(part, where) for part in fields["content"])
    if fields.keys() & {"tool_calls", "reasoning_content"}:
        fields.setdefault("content", "")
    return fields


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def _text_of(part: Any, where: str) -> str:
    if not isinstance(part, Mapping):
        raise InputError(f"{where} has a part that is {kind_of(part)}, and should be an object with a type", "messages")
    if (kind := part.get("type")) != "text" or not isinstance(part.get("text"), str):
        raise InputError(f"{where} has a part of type {brief(kind)}; only text parts are supported", "messages")
    return str(part["text"])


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
        if not isinstance(parsed := {} if arguments in (None, "") else from_json(arguments), Mapping):
            raise ValueError("should be a JSON object")
        text = to_json(parsed, "messages")
    except ValueError as error:
        raise InputError(f"{where}.function.arguments: {error}", "messages") from None
    return {"id": given, "type": "function", "function": {"name": name, "arguments": text}}
