"""From the body of a request for a response to messages and `Params`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cogmill import limits
from cogmill.errors import InputError, brief, kind_of
from cogmill.serving.dialects.fields import Fields, flag, lora_of, optional_text
from cogmill.serving.dialects.items import Item, chat_of
from cogmill.serving.dialects.openai.request import CALLER, HARMLESS, PASSED_ON, format_of, params_of
from cogmill.serving.dialects.openai.tools import qualified, tools_of
from cogmill.serving.dialects.responses.store import ResponseStore
from cogmill.serving.http.dialect import ApiRequest

RESPONSES = Fields(
    honoured=(
        *("model", "input", "instructions", "stream", "max_output_tokens", "text", "reasoning", "include", "store"),
        *("previous_response_id", "prompt_cache_options", "tools", "tool_choice", "parallel_tool_calls", "stop"),
        *("continue_final_message", *PASSED_ON, *CALLER),
    ),
    # `max_tool_calls` counts only OpenAI's built-in tools, and `image` applies only to images.
    ignored=(*HARMLESS, "stream_options", "storage_routing", "access_programs", "max_tool_calls", "image"),
    lacking={
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "context_management": ([],),
        **dict.fromkeys(("conversation", "prompt", "background_options", "moderation", "grammar"), ()),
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


class Reference(NamedTuple):
    """An item of an earlier response, by its id."""

    id: str


@dataclass(frozen=True, kw_only=True)
class ResponseRequest(ApiRequest):
    """`prompts` and `conversation` are empty until `recall` has looked up what the request refers to."""

    instructions: str | None
    previous_id: str | None
    given: list[Item | Reference]
    conversation: Sequence[Item] = ()  # without the instructions, which do not carry over to the next response
    store: bool
    namespaced: dict[str, tuple[str, str]]
    repeated: dict[str, Any]  # fields that the reply carries back as they came


def parse_response(body: Any, models: Sequence[str], context: int) -> ResponseRequest:
    fields = RESPONSES.read(body)
    lora, tools = lora_of(fields, models), tools_of(fields)
    _CACHE.read(fields.get("prompt_cache_options", {}), "prompt_cache_options")
    if not isinstance(include := fields.get("include", []), list) or _LOGPROBS in include:
        raise InputError(f"include={brief(include)} is not supported by this server", "include")
    params = params_of(
        fields,
        "max_output_tokens",
        context,
        _format(_TEXT.read(fields.get("text", {}), "text").get("format", {"type": "text"})),
        lora=lora,
        tools=tools.functions,
        tool_choice=tools.choice,
        reasoning_effort=_REASONING.read(fields.get("reasoning", {}), "reasoning").get("effort"),
    )
    return ResponseRequest(
        model=lora or models[0],
        prompts=[],
        params=params,
        stream=flag(fields, "stream"),
        instructions=optional_text(fields, "instructions"),
        previous_id=optional_text(fields, "previous_response_id"),
        given=_items(fields.get("input", [])),
        store=flag(fields, "store", True),
        namespaced=tools.namespaced,
        repeated={"max_output_tokens": fields.get("max_output_tokens"), "metadata": _metadata(body.get("metadata"))},
    )


def recall(store: ResponseStore | None, request: ResponseRequest) -> ResponseRequest:
    """The request with its prompt, in which what it refers to has been filled in."""

    def stored(name: str, param: str) -> ResponseStore:
        if store is None:
            raise InputError(
                f"{name} is not supported under Ray or in a batch, where no response is stored; "
                "set store=false in the client, so that it sends the whole conversation in input",
                param,
            )
        return store

    items: list[Item] = []
    if request.previous_id:
        param = "previous_response_id"
        items += stored(param, param).response(request.previous_id, param).items
    for item in request.given:
        items.append(stored("item_reference", "input").item(item.id) if isinstance(item, Reference) else item)
    limits.check(len(items), limits.MESSAGES, "items, with those of earlier responses", "input")
    # One long item may be referred to thousands of times, so the size is checked before any texts are joined.
    limits.check(sum(len(item.text) for item in items), limits.PROMPT_BYTES, "characters", "input")
    opening = [Item("message", request.instructions, "system")] if request.instructions else []
    if not (messages := chat_of([*opening, *items])):
        raise InputError("input is empty, so there is nothing to answer", "input")
    return replace(request, prompts=[messages], conversation=items)


def _format(form: Any) -> dict[str, Any]:
    if not isinstance(form, dict):
        raise InputError(f"text.format should be a JSON object, not {brief(form)}", "text.format")
    details = {name: value for name, value in form.items() if name != "type" and value is not None}
    return format_of(form.get("type"), details, "text.format")


def _metadata(given: Any) -> dict[str, str]:
    if not isinstance(given := given or {}, dict) or not all(isinstance(value, str) for value in given.values()):
        raise InputError(f"metadata should be an object of texts, not {brief(given)}", "metadata")
    limits.check(len(given), _METADATA, "entries", "metadata")
    return given


def _items(given: Any) -> list[Item | Reference]:
    if isinstance(given, str):
        return [Item("message", given, "user")]
    if not isinstance(given, list):
        raise InputError(f"input should be text or a list of items, not {kind_of(given)}", "input")
    limits.check(len(given), limits.MESSAGES, "entries", "input")
    items = (_item(item, f"input[{n}]") for n, item in enumerate(given))
    return [item for item in items if item is not None]


def _item(item: Any, where: str) -> Item | Reference | None:
    if not isinstance(item, dict):
        raise InputError(f"{where} should be a JSON object, not {kind_of(item)}", "input")

    def text(name: str) -> str:
        if not isinstance(value := item.get(name), str):
            raise InputError(f"{where}.{name} should be text, not {kind_of(value)}", "input")
        return value

    def content(name: str) -> str:
        if isinstance(parts := item.get(name), list):
            return "\n".join(_text_of(part, where) for part in parts)
        return "" if name in item and parts is None else text(name)

    match item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"):
        case "message":
            return Item("message", content("content"), text("role"))
        case "reasoning":  # a summary or an encrypted text is not the thoughts
            return Item("reasoning", content("content")) if item.get("content") else None
        case "function_call":
            name = qualified(text("namespace") if item.get("namespace") else None, text("name"))
            return Item("call", text("arguments"), call_id=text("call_id"), name=name)
        case "function_call_output":
            return Item("result", content("output"), call_id=text("call_id"))
        case "item_reference":
            return Reference(text("id"))
        case kind:
            kinds = "message, reasoning, function_call, function_call_output and item_reference"
            raise InputError(f"{where} has the type {brief(kind)}; the types are {kinds}", "input")


def _text_of(part: Any, where: str) -> str:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    kind = brief(part.get("type") if isinstance(part, dict) else None)
    raise InputError(f"{where} has a part of type {kind}; only text parts are supported", "input")
