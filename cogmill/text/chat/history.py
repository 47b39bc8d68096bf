"""Checked messages, reshaped into what a model's chat template can take."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any

from cogmill.text.answer.families import ID, Family


def with_one_system_message(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """All system messages as one, which comes first."""
    told = [message for message in messages if message["role"] == "system"]
    merged = told[0] | {"content": "\n\n".join(filter(None, (message["content"] for message in told)))}
    return [merged, *(message for message in messages if message["role"] != "system")]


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


def with_one_call_each(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that takes one call in a message. Each of the others gets a message, which its result follows."""
    written, waiting = list[dict[str, Any]](), deque(messages)
    while waiting:
        if not (calls := (message := waiting.popleft()).get("tool_calls")):
            written.append(message)
        for call in calls or ():
            written.append(message | {"tool_calls": [call]})
            if waiting and waiting[0].get("tool_call_id") == call["id"]:  # results are in the order of their calls
                written.append(waiting.popleft())
            message = {"role": "assistant", "content": ""}
    return written


def with_thinking(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For gpt-oss's template, which shows the text before a call as thoughts, and refuses a call that has both."""
    return [
        message | {"content": "", "thinking": "\n\n".join(filter(None, [thoughts, message["content"]]))}
        if "tool_calls" in message and (thoughts := message.get("reasoning_content"))
        else message
        for message in messages
    ]


def with_calls_as_text(messages: list[dict[str, Any]], family: Family) -> list[dict[str, Any]]:
    """For a template that would drop `tool_calls`."""
    written = []
    for message in messages:
        written.append(message := dict(message))
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            calls = family.written((one["name"], json.dumps(one["arguments"], ensure_ascii=False)) for one in functions)
            message["content"] += f"\n{calls}" if family.bare and message["content"] else calls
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


def with_tools_as_text(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], family: Family
) -> list[dict[str, Any]]:
    """For a template that would drop `tools`. They go in the first message, since it may have no `system` role."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    told = f"You can call these functions:\n{listed}\nA call is written {family.written([('NAME', 'ARGUMENTS')])}."
    return [messages[0] | {"content": f"{told}\n\n{messages[0]['content']}"}, *messages[1:]]
