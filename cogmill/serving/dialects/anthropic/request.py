"""From the body of a request for a message to chat messages and `Params`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cogmill import limits
from cogmill.errors import InputError, brief, kind_of
from cogmill.serving.dialects.fields import Fields, flag, lora_of
from cogmill.serving.dialects.items import Item, chat_of
from cogmill.serving.dialects.openai.request import PASSED_ON, params_of
from cogmill.serving.http.dialect import ApiRequest
from cogmill.serving.http.keys import bearer_token

MESSAGES = Fields(
    honoured=(
        *("model", "messages", "system", "max_tokens", "stream", "stop_sequences", "tools", "tool_choice", "thinking"),
        *("output_config", "output_format", "metadata", "cache_salt", *PASSED_ON),
    ),
    ignored=(
        "cache_control",
        "service_tier",
        "speed",
        "inference_geo",
        "diagnostics",
        "user_profile_id",
        "workspace_id",
    ),
    lacking={
        "container": (),
        "mcp_servers": ([],),
        "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    },
)
_TOOL = Fields(
    ("name", "description", "input_schema", "strict", "allowed_callers"),
    ("cache_control", "defer_loading", "eager_input_streaming"),
    {"type": ("custom",), "input_examples": ([],)},
)
_TOOL_CHOICE = Fields(("type", "name", "disable_parallel_tool_use"))
_THINKING = Fields(("type", "display"), ("budget_tokens",))  # for Anthropic too, the budget is a target and no limit
_OUTPUT = Fields(("format", "effort"))
_METADATA = Fields(("user_id",))
# The type of a tool that Anthropic runs itself, or has trained its models on. A model here never calls one.
_BUILT_IN = re.compile(r"\w+_\d{8}|tool_search_tool_\w+|mcp_toolset")


@dataclass(frozen=True)
class MessageRequest(ApiRequest):
    shows_thoughts: bool = False


def key_of(headers: Mapping[str, str]) -> str:
    return headers.get("x-api-key") or bearer_token(headers)


def parse_message(body: Any, models: Sequence[str], context: int) -> MessageRequest:
    fields = MESSAGES.read(body)
    lora, messages = lora_of(fields, models), _messages(fields)
    output = _OUTPUT.read(fields.get("output_config", {}), "output_config")
    thinking = _THINKING.read(fields.get("thinking", {"type": "disabled"}), "thinking")
    params = params_of(
        fields | {"user": _METADATA.read(fields.get("metadata", {}), "metadata").get("user_id", "")},
        "max_tokens",
        context,
        _format(output.get("format", fields.get("output_format"))),
        lora=lora,
        stop=fields.get("stop_sequences"),
        continue_final_message=messages[-1]["role"] == "assistant",
        **_tools(fields),
        **_thinking(thinking.get("type"), output.get("effort"), fields.get("chat_template_kwargs", {})),
    )
    shows_thoughts = thinking["type"] != "disabled" and thinking.get("display") != "omitted"
    return MessageRequest(lora or models[0], [messages], params, 1, flag(fields, "stream"), shows_thoughts)


def parse_count(models: Sequence[str], body: Any) -> MessageRequest:
    return parse_message(body, models, 1)  # nothing is generated, so any limit will do


def _format(form: Any) -> dict[str, Any]:
    match form:
        case None:
            return {}
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"json_schema": schema}
    raise InputError("output_config.format should have the type json_schema, and a schema", "output_config")


def _thinking(kind: Any, effort: Any, variables: Any) -> dict[str, Any]:
    """The fields of `Params` that say whether the model thinks, and for how long."""
    if kind not in ("enabled", "disabled", "adaptive", "between_tools"):
        raise InputError(f"thinking.type={brief(kind)}: should be enabled, disabled or adaptive", "thinking")
    if not isinstance(variables, dict):
        raise InputError(f"chat_template_kwargs should be an object, not {kind_of(variables)}", "chat_template_kwargs")
    values: dict[str, Any] = {}
    if kind in ("enabled", "disabled"):
        values["chat_template_kwargs"] = {"enable_thinking": kind == "enabled"} | variables
    if kind != "disabled" and effort != "high":  # which Anthropic defines as the same as none given
        values["reasoning_effort"] = effort
    return values


def _tools(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Params` that concern tools."""
    if not isinstance(tools := fields.get("tools", []), list):
        raise InputError(f"tools should be a list, not {kind_of(tools)}", "tools")
    functions, built_in = [], []
    for n, tool in enumerate(tools):
        if isinstance(tool, dict) and _BUILT_IN.fullmatch(str(tool.get("type"))):
            built_in.append(tool.get("name"))
            continue
        function = _TOOL.read(tool, f"tools[{n}]")
        if "direct" in str(function.pop("allowed_callers", "direct")):  # any other is for a built-in tool to call
            function["parameters"] = function.pop("input_schema", None)
            functions.append(function)

    given = _TOOL_CHOICE.read(fields.get("tool_choice", {"type": "auto"}), "tool_choice")
    choice: Any
    match given:
        case {"type": "auto" | "none" as mode}:
            choice = mode
        case {"type": "any"}:
            choice = "required"
        case {"type": "tool", "name": str(name)} if name in built_in:
            message = f"tool_choice demands {brief(name)}, a built-in tool that this server does not have"
            raise InputError(message, "tool_choice")
        case {"type": "tool", "name": str(name)}:
            choice = {"type": "function", "name": name}
        case _:
            raise InputError("tool_choice should have the type auto, any or none, or tool and a name", "tool_choice")
    parallel = not flag(given, "disable_parallel_tool_use")
    return {"tools": functions, "tool_choice": choice, "parallel_tool_calls": parallel}


def _messages(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    if not isinstance(messages := fields.get("messages"), list) or not messages:
        raise InputError("messages should be a list of messages, each an object with a role and content", "messages")
    limits.check(len(messages), limits.MESSAGES, "entries", "messages")
    system = _text(fields.get("system", ""), "system")
    items = [Item("message", system, "system")] if system else []
    for n, message in enumerate(messages):
        match message:
            case {"role": "user" | "assistant" | "system" as role, "content": str(text)}:
                items.append(Item("message", text, role))
            case {"role": "user" | "assistant" | "system" as role, "content": list(blocks)}:
                items += _items(blocks or [{"type": "text", "text": ""}], role, f"messages[{n}]")
            case _:
                rule = "should have the role user, assistant or system, and content that is text or a list of blocks"
                raise InputError(f"messages[{n}] {rule}", "messages")
    if not items:
        raise InputError("messages holds no text, so there is nothing to answer", "messages")
    return chat_of(items, joins_texts=True)


def _items(blocks: list[Any], role: str, where: str) -> Iterator[Item]:
    for block in blocks:
        match role, block:
            case _, {"type": "text", "text": str(text)}:
                yield Item("message", text, role)
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                yield Item("reasoning", text)
            case "assistant", {"type": "redacted_thinking"}:  # only Anthropic can read it
                pass
            case "assistant", {"type": "tool_use", "id": str(identity), "name": str(name), "input": dict(arguments)}:
                yield Item("call", _json(arguments, where), call_id=identity, name=name)
            case "user", {"type": "tool_result", "tool_use_id": str(identity)}:
                text = _text(block.get("content") or "", where)
                yield Item("result", f"Error: {text}" if block.get("is_error") else text, call_id=identity)
            case _:
                kinds = "text, the assistant's thinking and tool_use, and the user's tool_result"
                message = f"{where} has a block of type {_type_of(block)} that is incomplete or not supported"
                raise InputError(f"{message}; the blocks are {kinds}", "messages")


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"{where} should hold text or a list of text blocks, not {kind_of(content)}", where)
    for block in content:
        if not (isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)):
            raise InputError(f"{where} has a block of type {_type_of(block)}; only text is supported there", where)
    return "\n".join(block["text"] for block in content)


def _json(arguments: dict[str, Any], where: str) -> str:
    try:
        return json.dumps(arguments, ensure_ascii=False)
    except RecursionError:
        raise InputError(f"{where} has a call whose input is nested too deeply", "messages") from None


def _type_of(block: Any) -> str:
    return brief(block.get("type") if isinstance(block, dict) else None)
