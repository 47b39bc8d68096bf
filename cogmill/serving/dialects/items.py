"""A conversation as a flat list, in which thoughts, texts, calls and results are items of their own.

OpenAI's responses and Anthropic's messages both have that form. In a chat, the items of one turn are one message.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple


class Item(NamedTuple):
    kind: Literal["message", "reasoning", "call", "result"]
    text: str  # of a call, its arguments as JSON
    role: str = "assistant"  # of a message
    call_id: str = ""
    name: str = ""  # of the tool that is called


def chat_of(items: Iterable[Item], *, joins_texts: bool = False) -> list[dict[str, Any]]:
    """The items as chat messages. With `joins_texts`, one role's texts in a row make one message."""
    messages: list[dict[str, Any]] = []
    for item in items:
        if item.kind == "result":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": [item.text]})
            continue
        if not messages or not _belongs_to(messages[-1], item, joins_texts):
            messages.append({"role": item.role, "content": []})
        if item.kind == "message":
            messages[-1]["content"].append(item.text)
        elif item.kind == "reasoning":
            messages[-1]["reasoning"] = item.text
        else:
            call = {"id": item.call_id, "type": "function", "function": {"name": item.name, "arguments": item.text}}
            messages[-1].setdefault("tool_calls", []).append(call)
    return [message | {"content": "\n".join(message["content"])} for message in messages]


def _belongs_to(message: dict[str, Any], item: Item, joins_texts: bool) -> bool:
    if message["role"] != item.role or item.kind == "reasoning":  # thoughts begin a turn
        return False
    if item.kind == "call" or "tool_calls" in message:  # nothing may come between calls and their results
        return True
    return joins_texts or not message["content"]
