"""What a chat template does with tools, calls and results, and how to make up for what it does not."""

import secrets
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from cogmill.text.answer.families import FAMILIES, PLAIN, Family, recognise
from cogmill.text.chat import history


class ToolSupport(NamedTuple):
    """Whether the template writes the tools, past calls and results that it is given."""

    family: Family | None
    tools: bool = False
    calls: bool = False
    results: bool = False
    can_ban: bool = False  # calls begin with a token, or have no marker at all
    reads_thinking: bool = False  # it takes past thoughts under that name

    def fitted(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], *, may_call: bool
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The messages and the tools to give the template. What it would drop becomes the text of messages."""
        support = self
        # The model must not be shown a format that we cannot read, or a marker that it cannot be kept from copying.
        if (self.family is None and tools) or (self.family is not None and not may_call and not self.can_ban):
            support = ToolSupport(None)
        family = support.family or PLAIN
        if support.calls and family.between is None:
            messages = history.with_one_call_each(messages)
        if support.reads_thinking:
            messages = history.with_thinking(messages)
        if not support.calls:
            messages = history.with_calls_as_text(messages, family)
        if not support.results:
            messages = history.with_results_as_text(messages)
        if tools and not support.tools:
            return history.with_tools_as_text(messages, tools, family), []
        return messages, tools


def probed_tool_support(probe: Callable[..., str], source: str, tokens: Collection[str]) -> ToolSupport:
    """`probe` renders messages, or gives nothing if the template refuses them. `tokens` are those that it can write."""
    name, key, told, value, result = (f"x{secrets.token_hex(4)}" for _ in range(5))  # as long as Mistral's ids
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": "d"}}, "required": [key]}
    tools = [{"type": "function", "function": {"name": name, "description": told, "parameters": parameters}}]
    call = {"id": "a" * 9, "type": "function", "function": {"name": name, "arguments": {key: value}}}
    asked, said = {"role": "user", "content": "a"}, {"role": "assistant", "content": ""}
    answered = {"role": "tool", "content": result, "name": name, "tool_call_id": call["id"]}
    text = probe([asked, said | {"tool_calls": [call]}, answered], tools=tools) or probe([asked], tools=tools)

    if value in text:
        family, results = recognise(text, name, key), result in text
    else:  # a template that knows nothing of tools may still print a result, as the words of the assistant
        family = next((one for one in FAMILIES if one.hints and all(hint in source for hint in one.hints)), None)
        results = family is not None and result in probe([asked, said | {"content": "b"}, answered])
    if family is not None:
        # DeepSeek's template came along to models that have none of its tokens, and were never taught its calls.
        needed = family.triggers[0] if family.hints else family.quote
        if (needed and needed not in tokens) or not (told in text or family.hints):
            family, results = None, results and value in text
    can_ban = family is not None and (family.bare or family.triggers[0] in tokens)
    reads_thinking = ".thinking" in source and "reasoning_content" not in source
    return ToolSupport(family, told in text, value in text, results, can_ban, reads_thinking)
