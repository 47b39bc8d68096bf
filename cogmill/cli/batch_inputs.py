"""From a batch file's rows and `-i` to prompts and `Params`."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from cogmill.batch.columns import BARE, PARAMETERS, PROMPTS
from cogmill.batch.rows import FileRow
from cogmill.batch.work import Row
from cogmill.errors import CogmillError, InputError, ModelError, brief, kind_of
from cogmill.inputs.files import from_file, named_file
from cogmill.inputs.translate import ALIASES, Translation, params_of, translate
from cogmill.llm import LLM
from cogmill.params import Params
from cogmill.settings import assignments

log = logging.getLogger(__name__)

_FLAG = TypeAdapter(bool)
_TEXTS = ("prompt", "system_prompt", "prompt_template", "lora", "replicate_weights")
_WORDS = ("lora", "replicate_weights", "tool_choice", "reasoning_effort")  # a space around one means nothing
_AS_WRITTEN = ("regex", "grammar", "json_schema", "choices", "tools", "chat_template_kwargs", "stop_token_ids")
_LIKE_A_LIST = re.compile(r"""\[\s*['"]""")  # as pandas saves one
_NO_LIST = 'A stop string looks like a list, but is taken as text. Write a list as ["a", "b"].'


class Translator:
    """Makes a batch's rows. It holds the adapters that they name in `replicate_weights` until it is closed."""

    def __init__(self, llm: LLM, defaults: Mapping[str, Any]) -> None:
        self._llm, self._defaults, self._notes = llm, defaults, set[str]()
        self._borrowed = ExitStack()
        # Each source is resolved once, so that all its rows get one version, and a dead link is tried once.
        self._adapters: dict[str, str | CogmillError] = {}

    def row(self, file_row: FileRow) -> Row:
        """Raises `BusyError` if other rows' adapters leave no memory for this one's."""
        row = Row(f"line {file_row.line}", seed_from_prompt=True)
        try:
            inputs = inputs_of(file_row, self._defaults)
            if source := inputs.get("replicate_weights") or None:
                params_of(inputs, [])  # a mistake should not wait for a download
                inputs["lora"] = self._adapter(inputs.pop("replicate_weights"))
            params = params_of(inputs, [*self._llm.loras, *self._llm.lora_errors])
            is_list = isinstance(inputs.get("prompt"), list)
            row = replace(row, params=params, adapter_source=source, inputs=None if is_list else inputs)
            translation = self._translated(inputs)
        except (InputError, ModelError) as error:
            return replace(row, error=error)
        self._once(logging.INFO, row.place, translation.note)
        if any(map(_LIKE_A_LIST.match, params.stop)):
            self._once(logging.WARNING, row.place, _NO_LIST)
        return replace(row, prompt=translation.prompt, params=translation.params)

    def close(self) -> None:
        self._borrowed.close()

    def _once(self, level: int, place: str, note: str) -> None:
        if note and note not in self._notes:
            self._notes.add(note)
            log.log(level, "From %s: %s", place, note)

    def _adapter(self, source: str) -> str:
        if source not in self._adapters:
            try:
                self._adapters[source] = self._borrowed.enter_context(self._llm.borrow_lora(source))
            except (InputError, ModelError) as error:
                self._adapters[source] = error.with_traceback(None)
        if isinstance(name := self._adapters[source], CogmillError):
            raise InputError(f"replicate_weights could not be loaded: {name}", "replicate_weights")
        return name

    def _translated(self, inputs: dict[str, Any]) -> Translation:
        if isinstance(inputs.get("prompt"), list):
            if inputs.keys() & {"messages", "system_prompt", "prompt_template"}:
                raise InputError("a prompt that is a list cannot have messages, a system_prompt or a prompt_template")
            return replace(translate(self._llm, inputs | {"prompt": ""}), prompt=inputs["prompt"], note="")
        return translate(self._llm, inputs)


def defaults_of(pairs: Sequence[str]) -> dict[str, Any]:
    texts = assignments(pairs, (*PROMPTS, *PARAMETERS))
    for name in PROMPTS:
        if name in texts:
            raise InputError(f"-i {name} cannot be given to a batch: each row of the file brings its own", name)
    return {name: _typed(name, _default_text(name, text)) for name, text in texts.items()}


def _default_text(name: str, text: str) -> str:
    """The `BARE` names took `@file` as text in the first release, and users' stored answers are keyed by that."""
    if name not in BARE:
        return from_file(name, text)
    if named_file(text):
        log.warning(
            '-i %s takes %s as text. For the file\'s content, write -i %s="$(cat FILE)".', name, brief(text), name
        )
    return text


def inputs_of(row: FileRow, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The row's own values, over the defaults."""
    if row.error:
        raise InputError(row.error)
    fields = {name: _typed(name, value) for name, value in row.fields.items()}
    _check_kinds(fields)
    overridden = {ALIASES.get(name, name) for name in fields}
    return {name: value for name, value in defaults.items() if ALIASES.get(name, name) not in overridden} | fields


def _typed(name: str, value: Any) -> Any:
    """A cell's text as the value it stands for. `Params` reads plain numbers itself."""
    if name in ("use_lora", "enable_thinking"):
        try:
            return _FLAG.validate_python(value.strip() if isinstance(value, str) else value)
        except ValueError:
            raise InputError(f"{name}={brief(value)}: should be true or false") from None
    if not isinstance(value, str):
        return value
    if name in (*_TEXTS, *_WORDS, *_AS_WRITTEN):
        return value.strip() if name in _WORDS else value
    if name in ("messages", "logit_bias") or (name in ("stop", "stop_sequences") and value.startswith('["')):
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} should be JSON ({error})") from None
    if name in ("stop", "stop_sequences"):
        return value
    text = value.strip().replace("\N{MINUS SIGN}", "-")
    if Params.model_fields[ALIASES.get(name, name)].annotation is float:
        return text.replace(",", ".")  # none of these reaches a thousand, so a comma is a decimal one
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise InputError(f"{name}={brief(value)} could have a decimal mark or a thousands mark; write digits alone")
    return int(text) if re.fullmatch(r"-?\d{1,20}", text) else text


def _check_kinds(fields: Mapping[str, Any]) -> None:
    """Cog's inputs take any empty value for one that is not set, which would let 0, false and [] pass."""
    for name in _TEXTS:
        value = fields.get(name, "")
        if not isinstance(value, str) and not (name == "prompt" and isinstance(value, list) and value):
            raise InputError(f"{name} should be text, not {kind_of(value)}", name)
    messages = fields.get("messages", [])
    if not isinstance(messages, list) or not (messages or "prompt" in fields):
        raise InputError(f"messages should be a list of one or more objects, not {kind_of(messages)}", "messages")
