"""From the body of a completion or chat request to prompts and `Params`."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cogmill import limits
from cogmill.errors import InputError, brief
from cogmill.params import SEEDS, Params, Prompt
from cogmill.serving.dialects.fields import Fields, flag, lora_of
from cogmill.serving.dialects.openai.tools import tools_of
from cogmill.serving.http.dialect import ApiRequest

_DEFAULTS = {"temperature": 1.0, "top_k": 0}
# Every dialect takes these. `grammar` is not among them, since a caller's Lark could stall the engine.
PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed"),
    *("repetition_penalty", "repetition_range", "min_tokens", "lora_scale", "token_healing", "stop_token_ids"),
    *("ignore_eos", "skip_special_tokens", "chat_template_kwargs", "json_schema", "lenient_schema", "regex", "choices"),
)
_OPENAIS = ("stop", "parallel_tool_calls", "reasoning_effort", "continue_final_message")  # also named as in `Params`
# Requests share cached prefixes only if they agree in all of these.
CALLER = ("cache_salt", "user", "safety_identifier")
# Labels, and hints about speed, billing and what OpenAI keeps.
HARMLESS = ("metadata", "client_metadata", "service_tier", "store", "prompt_cache_key", "prompt_cache_retention")

_COMMON = (
    *("model", "n", "stream", "stream_options", "logprobs", "response_format"),
    *("max_tokens", "max_completion_tokens", "tools", "tool_choice", *_OPENAIS, *PASSED_ON, *CALLER),
)
_IGNORED = (*HARMLESS, "prompt_cache_options", "prediction")
_LACKING: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
    **dict.fromkeys(("audio", "moderation", "web_search_options", "grammar"), ()),
}
CHAT = Fields((*_COMMON, "messages", "top_logprobs", "add_generation_prompt"), _IGNORED, _LACKING)
COMPLETIONS = Fields((*_COMMON, "prompt", "echo", "best_of"), _IGNORED, _LACKING)
_STREAM_OPTIONS = Fields(["include_usage"], ["include_obfuscation"])
_FORMAT = Fields(["type", "json_schema"])
_SCHEMA = Fields(["schema", "strict"], ["name", "description"])


@dataclass(frozen=True)
class CompletionRequest(ApiRequest):
    usage_chunk: bool = False


def parse_completion(body: Any, models: Sequence[str], context: int) -> CompletionRequest:
    fields = COMPLETIONS.read(body)
    return _request(fields, models, _prompts(body), 16, fields.get("logprobs"))


def parse_chat(body: Any, models: Sequence[str], context: int) -> CompletionRequest:
    fields = CHAT.read(body)
    return _request(fields, models, [messages_of(fields)], context, _top_logprobs(fields))


def _request(
    fields: Mapping[str, Any], models: Sequence[str], prompts: list[Prompt], most_tokens: int, logprobs: Any
) -> CompletionRequest:
    lora, n = lora_of(fields, models), fields.get("n", 1)
    if type(n) is not int or not 1 <= n <= limits.ANSWERS:
        raise InputError(f"n={brief(n)}: should be a whole number from 1 to {limits.ANSWERS}", "n")
    if fields.get("best_of", n) != n:
        raise InputError(f"best_of={brief(fields['best_of'])} is not supported, unless it equals n", "best_of")
    limit = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
    if "max_tokens" in fields and fields["max_tokens"] != fields[limit]:
        raise InputError("max_tokens and max_completion_tokens disagree; give one of them", "max_tokens")
    check_generation_prompt(fields)
    tools = tools_of(fields)
    if tools.namespaced:
        raise InputError("tools holds a namespace, which only /v1/responses can name in a call", "tools")
    params = params_of(
        fields,
        limit,
        most_tokens,
        _format(fields),
        lora=lora,
        echo=flag(fields, "echo"),
        logprobs=logprobs,
        tools=tools.functions,
        tool_choice=tools.choice,
    )
    return CompletionRequest(lora or models[0], prompts, params, n, flag(fields, "stream"), _wants_usage(fields))


def params_of(fields: Mapping[str, Any], limit: str, most_tokens: int, form: dict[str, Any], **more: Any) -> Params:
    """The parameters, with OpenAI's defaults. `limit` is the route's name for `max_new_tokens`."""
    values = _DEFAULTS | {name: fields[name] for name in (*PASSED_ON, *_OPENAIS) if name in fields} | more
    values |= {"max_new_tokens": fields.get(limit, most_tokens), "min_new_tokens": values.pop("min_tokens", 0)}
    values["cache_salt"] = _salt(fields)
    if form and "json_schema" in values:
        raise InputError("json_schema and a JSON format cannot be given together", "json_schema")
    values |= form
    if type(seed := values.get("seed")) is int and -SEEDS // 2 <= seed < 0:
        values["seed"] = seed + SEEDS
    try:
        return Params.parse(values)
    except InputError as error:
        names = {"max_new_tokens": limit, "min_new_tokens": "min_tokens"}
        message = re.sub("|".join(names), lambda found: names[found[0]], str(error))
        raise InputError(message, error.param and names.get(error.param, error.param)) from None


def format_of(kind: Any, details: Any, where: str) -> dict[str, Any]:
    """The fields of `Params` that a format's type and details ask for."""
    if kind == "json_schema":
        if "schema" not in (given := _SCHEMA.read(details, where)):
            raise InputError(f"{where}.schema is missing", where)
        return {"json_schema": given["schema"], "lenient_schema": not flag(given, "strict", True)}
    if kind not in ("text", "json_object"):
        message = f"the format {brief(kind)} is not supported; the types are text, json_object and json_schema"
        raise InputError(message, where.removesuffix(".json_schema"))
    if details:
        raise InputError(f"{where} holds {brief(details)}, which needs the type json_schema, not {kind}", where)
    return {"json_schema": {"type": "object"}} if kind == "json_object" else {}


def messages_of(fields: Mapping[str, Any]) -> Prompt:
    if not (isinstance(messages := fields.get("messages"), list) and messages and isinstance(messages[0], dict)):
        raise InputError("messages should be a list of messages, each an object with a role and content", "messages")
    return messages


def check_generation_prompt(fields: Mapping[str, Any]) -> None:
    """vLLM's clients must turn it off to continue a message. Here that follows by itself."""
    continues = flag(fields, "continue_final_message")
    if flag(fields, "add_generation_prompt", not continues) == continues:
        message = "add_generation_prompt should be false with continue_final_message, and true without it"
        raise InputError(message, "add_generation_prompt")


def _salt(fields: Mapping[str, Any]) -> str | None:
    caller = {name: fields[name] for name in CALLER if fields.get(name, "") != ""}
    return hashlib.sha256(json.dumps(caller).encode()).hexdigest() if caller else None


def _format(fields: Mapping[str, Any]) -> dict[str, Any]:
    given = _FORMAT.read(fields.get("response_format", {"type": "text"}), "response_format")
    return format_of(given.get("type"), given.get("json_schema", {}), "response_format.json_schema")


def _top_logprobs(fields: Mapping[str, Any]) -> Any:
    if flag(fields, "logprobs"):
        return fields.get("top_logprobs", 0)
    if fields.get("top_logprobs"):
        raise InputError("top_logprobs needs logprobs=true", "top_logprobs")
    return None


def _wants_usage(fields: Mapping[str, Any]) -> bool:
    if isinstance(options := fields.get("stream_options", {}), dict):
        options = {name: value for name, value in options.items() if value}  # one that is off asks for nothing
    return flag(_STREAM_OPTIONS.read(options, "stream_options"), "include_usage")


def _prompts(body: Mapping[str, Any]) -> list[Prompt]:
    if "prompt" not in body:
        raise InputError("prompt is missing", "prompt")
    if isinstance(value := "" if body["prompt"] is None else body["prompt"], str):
        return [value]
    if isinstance(value, list) and value:
        prompts = [value] if isinstance(value[0], int) else value
        if all(isinstance(p, str) or (isinstance(p, list) and p and isinstance(p[0], int)) for p in prompts):
            return prompts
    raise InputError("prompt should be a string, a list of token ids, or a list of either", "prompt")
