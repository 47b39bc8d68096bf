"""The answers that commits 332048c and 2d84c82 stored. Their rules for keys and for prompts live here alone.

A key of format 1 holds the prompt as it was formatted then, and the runtime and context that were chosen then. So a
row is sought under each that they can have been. None of this may follow later changes to the rest of cogmill.
"""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from cogmill.batch.cache import AnswerCache, Conditions
from cogmill.batch.keys import Seeds, digest_of, is_unrepeatable
from cogmill.batch.work import Answer, Row
from cogmill.errors import CogmillError
from cogmill.formats import gguf
from cogmill.formats.files import read_json
from cogmill.formats.identity import content_files, stamps_of
from cogmill.loaded import LoadedModel
from cogmill.params import NO_LIMIT, Params, Prompt, without_strict
from cogmill.prepare import Request
from cogmill.result import Completion, TokenLogprob, ToolCall
from cogmill.settings import to_json
from cogmill.text.chat.filled import outline
from cogmill.text.chat.messages import checked_messages
from cogmill.text.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

_UNKEYED_FILES = ("quantization_config.json", "additional_chat_templates/tool_use.jinja")
_OPTIONS = {"rope_scale", "rope_alpha", "gpu_layers", "model_type", "cache_bits"}  # in a key if they were set
_FIRST_PARAMS = {  # always in a key. Any other is there if it was set
    *("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("repetition_range", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop", "lora_scale"),
    *("logprobs", "echo", "token_healing"),
}
_UNKEYED_PARAMS = ("lora", "cache_salt", "lenient_schema")
_AS_JSON_TEXT = ("json_schema", "tools", "chat_template_kwargs")
_FIRST_MESSAGE_FIELDS = ("role", "content", "name")
_DEFAULT_PENALTY = 1.15
_CUES = ("assistant:", "### response:", "[/inst]", "<|assistant|>")
_LENGTH_KEYS = (
    *("max_position_embeddings", "original_max_position_embeddings", "max_sequence_length", "model_max_length"),
    *("max_seq_len", "sliding_window"),
)
_DEFAULT_LENGTHS = (2048, 4096, 8192, 32768, 131072)  # of architectures that declared none, and exllamav2's most


class KeyParts(NamedTuple):
    """All of an answer's key but the model."""

    adapter: list[str] | None
    prompt: Any
    fields: dict[str, Any]
    repeat: int  # counting from 1, for an answer with no seed. Otherwise 0
    is_current: bool  # whether the row's prompt is still formatted so
    penalty_was_left: bool  # to its default


class StoredRow(NamedTuple):
    completion: Completion
    conditions: Conditions
    is_current: bool  # false if it is known to answer another prompt, or to come from other files

    def answers(self, request: Request) -> bool:
        """Its prompt's ids were not stored, so only their count can show that the prompt is now read differently."""
        done = self.completion
        has_its_seed = request.params.seed in (None, done.seed)
        return self.is_current and has_its_seed and done.prompt_tokens == request.prompt_tokens


@dataclass
class _Reading:
    """One rule for formatting prompts, with the seeds and the repeats that follow from it.

    Which special tokens made a prompt count as formatted differed by release, so one reading heeds all, and one none.
    """

    heeds_special_tokens: bool
    seeds: Seeds = field(default_factory=Seeds)
    repeats: Counter[bytes] = field(default_factory=Counter)
    row: tuple[Prompt, Params] | None = None  # the latest one's prompt and parameters


class Format1:
    def __init__(self, llm: LoadedModel, cache: AnswerCache, content: bytes) -> None:
        """`content` is the digest of all the model's files."""
        self._llm, self._cache, self._readings = llm, cache, (_Reading(True), _Reading(False))
        self._has_told_of_penalty = False
        options = llm.options.model_dump(include=_OPTIONS, exclude_defaults=True)
        # The first release read the root's config and tokenizer for weights in a subfolder.
        folders = dict.fromkeys([llm.files.folder, llm.files.root or llm.files.folder])
        digests = {folder: self._digests(folder) for folder in folders}
        self._models = {
            digest_of([digests[folder], *conditions, options]).hex(): conditions
            for folder in folders
            for conditions in _conditions(llm, folder)
        }
        # The old keys miss some files. Their rows stand only for those as they were when the cache was upgraded.
        name = f"the files of format 1's {digest_of(digests[llm.files.folder]).hex()}"
        self._same_files = cache.pinned(name, content.hex()) == content.hex()

    def lookups(self, answer: Answer) -> list[KeyParts]:
        """Every answer of the batch must pass through here, in order."""
        found = []
        for reading in self._readings:
            try:
                lookup = self._lookup(answer, reading)
            except (CogmillError, TypeError, ValueError, RecursionError):  # a row that no release has answered
                continue
            if lookup is not None and lookup not in found:
                found.append(lookup)
        return found

    def rows(self, lookups: list[KeyParts]) -> list[StoredRow]:
        rows = [row for lookup in lookups for row in self._rows(lookup)]
        for lookup in () if rows or self._has_told_of_penalty else lookups:
            as_then = lookup._replace(fields=lookup.fields | {"repetition_penalty": _DEFAULT_PENALTY})
            if lookup.penalty_was_left and next(self._rows(as_then), None):
                self._has_told_of_penalty = True
                log.warning("The cache has answers from when repetition_penalty was 1.15. To use them, pass that.")
                break
        return rows

    def _digests(self, folder: Path) -> list[str]:
        stamps = stamps_of(content_files(self._llm.files.weights, folder))
        return [self._cache.digest(stamp) for role, stamp in stamps.items() if role not in _UNKEYED_FILES]

    def _lookup(self, answer: Answer, reading: _Reading) -> KeyParts | None:
        row = answer.row
        if row.params is None:
            return None
        served = self._llm.served(row.params.lora)
        if answer.index == 0:
            reading.row = None
            if (prompt := _formatted(row, served.tokenizer, reading.heeds_special_tokens)) is not None:
                seeded = reading.seeds.given(prompt, row.params, row.adapter_source) if row.seed_from_prompt else None
                reading.row = prompt, seeded or row.params
        if reading.row is None:
            return None
        prompt, params = reading.row[0], reading.row[1].for_answer(answer.index)
        adapter = None
        if served.files is not None:
            adapter = [digest for role, digest in served.files.digests.items() if role not in _UNKEYED_FILES]
        keyed, fields, repeat = _keyed_prompt(prompt), _fields(params, served.tokenizer), 0
        if is_unrepeatable(params):
            request = digest_of([adapter, keyed, fields])
            reading.repeats[request] += 1
            repeat = reading.repeats[request]
        was_left = "repetition_penalty" not in params.model_fields_set
        return KeyParts(adapter, keyed, fields, repeat, is_current=prompt == row.prompt, penalty_was_left=was_left)

    def _rows(self, lookup: KeyParts) -> Iterator[StoredRow]:
        for model, conditions in self._models.items():
            variants = [lookup.fields]
            if lookup.fields["max_new_tokens"] == NO_LIMIT:  # one of OpenAI's requests, which then got the context
                variants.append(lookup.fields | {"max_new_tokens": conditions.context})
            for fields in variants:
                key = digest_of([model, lookup.adapter, lookup.prompt, fields])
                if lookup.repeat:
                    key = digest_of([key.hex(), lookup.repeat])
                if text := self._cache.format1_row(key):
                    yield StoredRow(_completion(text), conditions, lookup.is_current and self._same_files)


def _formatted(row: Row, tokenizer: Tokenizer, heeds_special_tokens: bool) -> Prompt | None:
    """The prompt that was made of the row."""
    if row.inputs is None or row.inputs.get("messages") or row.inputs.get("prompt_template"):
        return row.prompt if row.error is None else None
    prompt, system = row.inputs.get("prompt") or "", row.inputs.get("system_prompt") or ""
    if heeds_special_tokens and tokenizer.special_pattern.search(outline(prompt)):
        return None if system else prompt
    if outline(prompt).rstrip()[-20:].lower().endswith(_CUES) or tokenizer.chat_template is None:
        return f"{system}\n\n{prompt}" if system else prompt
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, {"role": "user", "content": prompt}]


def _keyed_prompt(prompt: Prompt) -> Any:
    """Messages that have more than the first release took were keyed in their checked form."""
    messages = [one for one in prompt if isinstance(one, Mapping)] if isinstance(prompt, list | tuple) else []
    later = (value for message in messages for key, value in message.items() if key not in _FIRST_MESSAGE_FIELDS)
    keyed = checked_messages(messages) if any(value not in (None, []) for value in later) else prompt
    digest_of(keyed)  # which raises for a prompt that cannot have had a key
    return keyed


def _fields(params: Params, tokenizer: Tokenizer) -> dict[str, Any]:
    fields = {}
    for name, described in type(params).model_fields.items():
        value = getattr(params, name)
        if name == "tools" and value is not None:  # `strict` was dropped as it was read
            value = [tool | {"function": without_strict(tool["function"])} for tool in value]
        if name in _FIRST_PARAMS or (value != described.default and name not in _UNKEYED_PARAMS):
            fields[name] = to_json(value, name) if name in _AS_JSON_TEXT else value
    if params.tools is not None and tokenizer.tool_template is not None:
        fields["tool_template"] = tokenizer.tool_template
    return fields


def _conditions(llm: LoadedModel, folder: Path) -> list[Conditions]:
    """Today's, and then whatever else may have been chosen for these files and options."""
    options, runtimes, contexts = llm.options, [llm.runtime], [llm.context_length]
    if options.runtime == "auto" and llm.files.kind == "gguf":
        runtimes.append("llamacpp")
    elif options.runtime == "auto" and llm.files.kind == "safetensors" and llm.device.type == "cuda":
        runtimes += ["native", "exllamav2"]
    if options.max_seq_len is None:
        lengths = _gguf_lengths(llm.files.weights[0]) if llm.files.kind == "gguf" else _config_lengths(folder)
        contexts += [int(length * scale) for length in lengths for scale in (1, options.rope_scale or 1)]
    pairs = dict.fromkeys(product(runtimes, contexts))
    return [Conditions(runtime, llm.device.type, context) for runtime, context in pairs]


def _gguf_lengths(path: Path) -> list[int]:
    """On a GPU, llama.cpp's context was halved until it fitted."""
    length = gguf.read_header(path).number("context_length") or 0
    return [length >> halvings for halvings in range(11)]


def _config_lengths(folder: Path) -> list[float]:
    """Each length that the config names or that was a default, as it is and stretched by the config's RoPE."""
    lengths, factors = list[Any](_DEFAULT_LENGTHS), list[Any]([1])
    sections: list[Any] = [read_json(folder / "config.json", optional=True)]
    while sections:
        if isinstance(section := sections.pop(), dict):
            lengths += [section.get(key) for key in _LENGTH_KEYS]
            factors.append(section.get("factor"))
            sections += [section.get(key) for key in ("text_config", "rope_scaling", "rope_parameters")]
    pairs = product(lengths, factors)
    return [length * factor for length, factor in pairs if type(length) is int and type(factor) in (int, float)]


def _completion(text: str) -> Completion:
    fields = json.loads(text)
    logprobs, fields["tool_calls"] = fields.pop("logprobs"), [ToolCall(**one) for one in fields.get("tool_calls", ())]
    return Completion(**fields, logprobs=None if logprobs is None else [_logprob(entry) for entry in logprobs])


def _logprob(entry: dict[str, Any]) -> TokenLogprob:
    entry.update(piece=bytes.fromhex(entry["piece"]), top=tuple(map(_logprob, entry["top"])))
    return TokenLogprob(**entry)
