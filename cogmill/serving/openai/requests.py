"""From the body of an OpenAI request to prompts and `Params`."""

from dataclasses import dataclass
from typing import Any

from cogmill import limits
from cogmill.errors import InputError, brief
from cogmill.request import SEEDS, Params, Prompt
from cogmill.settings import unknown_name

_DEFAULTS = {"temperature": 1.0, "top_k": 0, "repetition_penalty": 1.0}
_RENAMED = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_PASSED_ON = (
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop"),
    *("top_k", "min_p", "repetition_penalty", "repetition_range", "lora_scale", "token_healing"),
)
_COMMON = ("model", "n", "stream", "stream_options", "logprobs", *_RENAMED, *_PASSED_ON)
_OF_ROUTE = {True: ("messages", "top_logprobs"), False: ("prompt", "echo", "best_of")}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # by definition, no part of the answer
# Features that we lack, with the values that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "audio": (),
    "prediction": (),
    "reasoning_effort": (),
    "verbosity": (),
    "web_search_options": (),
}


class UnknownModelError(InputError):
    pass


@dataclass(frozen=True)
class CompletionRequest:
    chat: bool
    model: str
    prompts: list[Prompt]
    params: Params
    n: int
    stream: bool
    usage_chunk: bool

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


def parse(body: Any, models: list[str], context: int, *, chat: bool) -> CompletionRequest:
    """`models` is the base's name, then the adapters'."""
    if not isinstance(body, dict):
        raise InputError(f"the body should be a JSON object, not {brief(body)}")
    fields = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
    for name, value in fields.items():
        if name in _LACKING:
            if value not in _LACKING[name]:
                raise InputError(f"{name}={brief(value)} is not supported by this server", name)
        elif name not in (*_COMMON, *_OF_ROUTE[chat]):
            raise unknown_name(name, [*_COMMON, *_OF_ROUTE[chat]])

    model = fields.get("model", models[0])
    if model not in models:
        raise UnknownModelError(f"model={brief(model)} is not served here; the models are {', '.join(models)}", "model")
    n, stream, options = fields.get("n", 1), _flag(fields, "stream"), fields.get("stream_options", {})
    if type(n) is not int or not 1 <= n <= limits.ANSWERS:
        raise InputError(f"n={brief(n)}: should be a whole number from 1 to {limits.ANSWERS}", "n")
    if fields.get("best_of", n) != n:
        raise InputError(f"best_of={brief(fields['best_of'])} is not supported, unless it equals n", "best_of")
    if not isinstance(options, dict) or any(value for key, value in options.items() if key != "include_usage"):
        raise InputError(f"stream_options={brief(options)}: only include_usage is supported", "stream_options")
    params = _params(fields, None if model == models[0] else model, context if chat else 16, chat=chat)
    return CompletionRequest(
        chat, model, _prompts(fields, chat=chat), params, n, stream, _flag(options, "include_usage")
    )


def _params(fields: dict[str, Any], lora: str | None, most_tokens: int, *, chat: bool) -> Params:
    if fields.get("max_tokens", (newer := fields.get("max_completion_tokens"))) != newer and newer is not None:
        raise InputError("max_tokens and max_completion_tokens disagree; give one of them", "max_tokens")
    values: dict[str, Any] = {**_DEFAULTS, "max_new_tokens": most_tokens, "lora": lora, "echo": _flag(fields, "echo")}
    values |= {_RENAMED.get(name, name): value for name, value in fields.items() if name in (*_PASSED_ON, *_RENAMED)}
    if values["top_k"] == -1:  # vLLM's way to turn it off
        values["top_k"] = 0
    if type(seed := values.get("seed")) is int and -SEEDS // 2 <= seed < 0:
        values["seed"] = seed + SEEDS
    if not chat:
        values["logprobs"] = fields.get("logprobs")
    elif _flag(fields, "logprobs"):
        values["logprobs"] = fields.get("top_logprobs", 0)
    elif fields.get("top_logprobs"):
        raise InputError("top_logprobs needs logprobs=true", "top_logprobs")
    try:
        return Params.parse(values)
    except InputError as error:
        raise InputError(
            str(error).replace("_new_tokens", "_tokens"), error.param and error.param.replace("_new_", "_")
        ) from None


def _prompts(fields: dict[str, Any], *, chat: bool) -> list[Prompt]:
    name = "messages" if chat else "prompt"
    value = fields.get(name)
    if chat and isinstance(value, list) and value and isinstance(value[0], dict):
        return [value]
    if not chat and isinstance(value, str):
        return [value]
    if not chat and isinstance(value, list) and value:
        prompts = [value] if isinstance(value[0], int) else value
        if all(isinstance(p, str) or (isinstance(p, list) and p and isinstance(p[0], int)) for p in prompts):
            return prompts
    wanted = "a list of messages" if chat else "a string, a list of token ids, or a list of either"
    raise InputError(f"{name} should be {wanted}, not {brief(value)}", name)


def _flag(fields: dict[str, Any], name: str) -> bool:
    if not isinstance(value := fields.get(name) or False, bool):
        raise InputError(f"{name}={brief(value)}: should be true or false", name)
    return value
