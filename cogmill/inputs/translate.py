"""From Cog's inputs to a prompt and `Params`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cogmill import limits
from cogmill.errors import InputError, brief, kind_of
from cogmill.params import Params, Prompt
from cogmill.text.chat.cues import ends_in_cue
from cogmill.text.chat.filled import filling, joined, outline

if TYPE_CHECKING:
    from cogmill.llm import LLM

DEFAULT_PROMPT = "USER: Hello, who are you?\nASSISTANT:"
ALIASES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "stop_sequences": "stop"}
DEFAULT_ADAPTER = "COG_WEIGHTS"  # the name of that variable's adapter, which applies where no other is named

_OFF_AT_MINUS_ONE = ("seed", "min_tokens", "min_new_tokens")  # as in Replicate's own models
_OFF_IF_EMPTY = ("json_schema", "regex", "choices", "tools", "tool_choice", "stop")
_PLACEHOLDER = re.compile(r"\{(prompt|system_prompt)\}")


@dataclass(frozen=True)
class Translation:
    prompt: Prompt
    params: Params
    note: str  # how the prompt was formatted, for the prediction's log


def translate(llm: "LLM", inputs: Mapping[str, Any]) -> Translation:
    """`inputs` are those of `Predictor.predict`, or fields of `Params`. Forms send "" for one that is not set."""
    params = params_of(inputs, [*llm.loras, *llm.lora_errors])
    prompt, note = _prompt(llm, inputs, params.lora)
    return Translation(prompt, params, note)


def params_of(inputs: Mapping[str, Any], adapters: list[str]) -> Params:
    inputs = {name: value for name, value in inputs.items() if not (name in _OFF_AT_MINUS_ONE and value == -1)}
    values = {name: inputs[name] for name in Params.model_fields if name in inputs}
    values = {name: value for name, value in values.items() if not (name in _OFF_IF_EMPTY and value == "")}
    if values.get("stop") == []:
        del values["stop"]
    if (thinking := inputs.get("enable_thinking")) is not None:
        values["chat_template_kwargs"] = _with_thinking(values.get("chat_template_kwargs"), thinking)
    if isinstance(stops := inputs.get("stop_sequences"), str):
        stops = stops.split(",", limits.STOP_STRINGS) if stops else None
    aliased = {**inputs, "stop_sequences": stops}
    for alias, ours in ALIASES.items():
        if (value := aliased.get(alias)) is not None:
            if ours in values and values[ours] not in (value, Params.model_fields[ours].default):
                raise InputError(f"{ours}={brief(values[ours])} and {alias}={brief(value)} disagree; give one", alias)
            values[ours] = value
    return Params.parse(values | {"lora": _adapter(inputs, adapters)})


def _with_thinking(given: Any, thinking: Any) -> dict[str, Any]:
    if not isinstance(thinking, bool):
        raise InputError(f"enable_thinking={brief(thinking)}: should be true or false", "enable_thinking")
    variables = dict(Params.parse({"chat_template_kwargs": given}).chat_template_kwargs or {})
    if variables.setdefault("enable_thinking", thinking) != thinking:
        raise InputError("enable_thinking and chat_template_kwargs disagree; give one", "enable_thinking")
    return variables


def _adapter(inputs: Mapping[str, Any], adapters: list[str]) -> Any:
    if inputs.get("replicate_weights"):
        if other := next((name for name in ("lora", "use_lora") if inputs.get(name)), None):
            raise InputError(f"replicate_weights and {other} each choose an adapter; give one", "replicate_weights")
        return "replicate_weights"  # it has no name until it is loaded, and the other inputs are checked before that
    if inputs.get("lora"):
        return inputs["lora"]
    if not inputs.get("use_lora"):
        return DEFAULT_ADAPTER if DEFAULT_ADAPTER in adapters else None
    adapters = [name for name in adapters if name != DEFAULT_ADAPTER] or adapters
    if len(adapters) != 1:
        found = f"{', '.join(adapters)}: name one in lora" if adapters else "none: put one in loras/"
        raise InputError(f"use_lora=true needs exactly one adapter, and there are {found}", "use_lora")
    return adapters[0]


def _prompt(llm: "LLM", inputs: Mapping[str, Any], lora: str | None) -> tuple[Prompt, str]:
    prompt, system, template = (inputs.get(name) or "" for name in ("prompt", "system_prompt", "prompt_template"))
    for name, text in (("prompt", prompt), ("system_prompt", system), ("prompt_template", template)):
        if not isinstance(text, str):
            raise InputError(f"{name} should be text, not {kind_of(text)}", name)
        limits.check_text(text, name)
    opening = [{"role": "system", "content": system}] if system else []

    if inputs.get("messages"):
        if not isinstance(inputs["messages"], list) or not isinstance(inputs["messages"][0], dict):
            raise InputError("messages should be a list of objects, each with a role and content", "messages")
        if template or prompt not in ("", DEFAULT_PROMPT):
            raise InputError(
                f"messages and {'prompt_template' if template else 'prompt'} cannot both be given", "messages"
            )
        return [*opening, *inputs["messages"]], "The model's chat template was applied to the messages."
    if template:
        return _filled(template, {"prompt": prompt, "system_prompt": system}), "prompt_template was applied."

    if llm.is_formatted(outline(prompt), lora):  # what a batch's cells hold has no say in this
        if system:
            message = "system_prompt has no place in a prompt that has the chat template's tokens already; write it in"
            raise InputError(message, "system_prompt")
        reason = "it has the chat template's tokens already"
    elif ends_in_cue(outline(prompt)):
        reason = "it ends in a cue for the answer"
    elif not llm.has_chat_template(lora):
        reason = "the model has no chat template"
    else:
        return [*opening, {"role": "user", "content": prompt}], "The model's chat template was applied to the prompt."
    if system:
        return joined([filling(system), "\n\n", prompt]), f"The prompt went in as it is, after system_prompt: {reason}."
    return prompt, f"The prompt went in as it is: {reason}."


def _filled(template: str, texts: dict[str, str]) -> str:
    used = _PLACEHOLDER.findall(template)
    for name, text in texts.items():
        if name not in used and (text or name == "prompt"):
            raise InputError(f"prompt_template has no {{{name}}}, so {name} would be lost", "prompt_template")
    limits.check(
        sum(len(texts[name]) for name in used), limits.PROMPT_BYTES, "characters once filled", "prompt_template"
    )
    if template == "{prompt}":  # the way to ask for a prompt as it is
        return texts["prompt"]
    fillings = {name: filling(text) for name, text in texts.items()}
    return joined(fillings[part] if n % 2 else part for n, part in enumerate(_PLACEHOLDER.split(template)))
