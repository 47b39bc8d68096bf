"""From the body of a request for a response to messages and `Params`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cogmill import limits
from cogmill.errors import InputError, brief, kind_of
from cogmill.serving.dialects.fields import Fields, flag, lora_of
from cogmill.serving.dialects.openai.request import CALLER, HARMLESS, PASSED_ON, params_of, schema_of
from cogmill.serving.http.dialect import ApiRequest

_STATEFUL = ("previous_response_id", "conversation", "prompt")
RESPONSES = Fields(
    honoured=(
        *("model", "input", "instructions", "stream", "max_output_tokens", "text", "reasoning", "include"),
        *("prompt_cache_options", "min_tokens", *(name for name in PASSED_ON if name != "reasoning_effort")),
        *CALLER,
    ),
    # `max_tool_calls` counts only OpenAI's built-in tools, and `image` applies only to images.
    ignored=(*HARMLESS, "stream_options", "storage_routing", "access_programs", "max_tool_calls", "image"),
    lacking={
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "context_management": ([],),
        **dict.fromkeys((*_STATEFUL, "background_options", "moderation", "grammar"), ()),
    },
)
_TEXT = Fields(["format"], lacking={"verbosity": ("medium",)})
_REASONING = Fields(
    ["effort"],
    ["summary", "generate_summary"],  # the thoughts themselves are sent
    {"context": ("auto",), "mode": ("standard",), "experimental": ({},)},
)
_CACHE = Fields(ignored=["mode", "ttl", "comparison_response_id"], lacking={"prewarm": (False,)})
_LOGPROBS = "message.output_text.logprobs"  # all else that `include` can name belongs to what we never send
_METADATA = 16  # entries, as OpenAI allows


@dataclass(frozen=True)
class ResponseRequest(ApiRequest):
    repeated: dict[str, Any] = field(default_factory=dict)  # fields that the reply carries back as they came


def parse_response(body: Any, models: Sequence[str], context: int) -> ResponseRequest:
    for name in _STATEFUL if isinstance(body, dict) else ():
        if body.get(name) is not None:
            raise InputError(f"{name} is not supported: this server stores nothing, so send all of it in input", name)
    fields = RESPONSES.read(body)
    lora = lora_of(fields, models)
    _CACHE.read(fields.get("prompt_cache_options", {}), "prompt_cache_options")
    if not isinstance(include := fields.get("include", []), list) or _LOGPROBS in include:
        raise InputError(f"include={brief(include)} is not supported by this server", "include")
    effort = _REASONING.read(fields.get("reasoning", {}), "reasoning").get("effort")
    schema = _schema(_TEXT.read(fields.get("text", {}), "text").get("format", {"type": "text"}))
    params = params_of(fields, "max_output_tokens", context, schema, lora=lora, reasoning_effort=effort)

    messages = _messages(fields.get("input"))
    if not isinstance(instructions := fields.get("instructions", ""), str):
        raise InputError(f"instructions should be text, not {kind_of(instructions)}", "instructions")
    if instructions:
        messages.insert(0, {"role": "system", "content": instructions})
    if not messages:
        raise InputError("input is empty, so there is nothing to answer", "input")
    repeated = {name: fields.get(name) for name in ("instructions", "max_output_tokens")}
    repeated["metadata"] = _metadata(body.get("metadata") or {})
    stream = flag(fields, "stream")
    return ResponseRequest(lora or models[0], [messages], params, stream=stream, repeated=repeated)


def _schema(form: Any) -> Any:
    if not isinstance(form, dict):
        raise InputError(f"text.format should be a JSON object, not {brief(form)}", "text.format")
    details = {name: value for name, value in form.items() if name != "type" and value is not None}
    return schema_of(form.get("type"), details, "text.format")


def _metadata(given: Any) -> dict[str, str]:
    if not isinstance(given, dict) or not all(isinstance(value, str) for value in given.values()):
        raise InputError(f"metadata should be an object of texts, not {brief(given)}", "metadata")
    limits.check(len(given), _METADATA, "entries", "metadata")
    return given


def _messages(items: Any) -> list[dict[str, Any]]:
    """Here thoughts, text and calls are items of their own. In a chat, those of one turn are one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items := [] if items is None else items, list):
        raise InputError(f"input should be text or a list of items, not {kind_of(items)}", "input")
    limits.check(len(items), limits.MESSAGES, "entries", "input")
    messages: list[dict[str, Any]] = []

    def turn(*unless: str) -> dict[str, Any]:
        """The assistant's message that is being built, or a new one if that has any of these fields."""
        if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(name) for name in unless):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for n, item in enumerate(items):
        where = f"input[{n}]"
        if not isinstance(item, dict):
            raise InputError(f"{where} should be a JSON object, not {kind_of(item)}", "input")
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                turn("content")["content"] = _text(item, "content", where)
            case "message":
                messages.append({"role": _text(item, "role", where), "content": _text(item, "content", where)})
            case "reasoning":
                if item.get("content"):  # a summary or an encrypted text is not the thoughts
                    turn("reasoning", "content", "tool_calls")["reasoning"] = _text(item, "content", where)
            case "function_call":
                function = {name: _text(item, name, where) for name in ("name", "arguments")}
                call = {"id": _text(item, "call_id", where), "type": "function", "function": function}
                turn().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                called, output = _text(item, "call_id", where), _text(item, "output", where)
                messages.append({"role": "tool", "tool_call_id": called, "content": output})
            case kind:
                kinds = "message, reasoning, function_call and function_call_output"
                raise InputError(f"{where} has the type {brief(kind)}; the types are {kinds}", "input")
    return messages


def _text(item: dict[str, Any], name: str, where: str) -> str:
    if isinstance(value := item.get(name), str):
        return value
    if not isinstance(value, list) or name not in ("content", "output"):
        raise InputError(f"{where}.{name} should be text, not {kind_of(value)}", "input")
    texts = []
    for part in value:
        match part:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "text", "text": str(text)}:
                texts.append(text)
            case _:
                kind = brief(part.get("type") if isinstance(part, dict) else None)
                raise InputError(f"{where} has a part of type {kind}; only text parts are supported", "input")
    return "\n".join(texts)
