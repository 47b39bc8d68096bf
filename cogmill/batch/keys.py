"""What an answer depends on, as a cache key.

Format 1's recipe is frozen, since any change to it would orphan every stored answer. A later parameter or option
enters a key only when it is set, so a request that does not use it keeps its key.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cogmill.batch.cache import AnswerCache
from cogmill.batch.earlier import Choices, with_earlier
from cogmill.formats.identity import content_files
from cogmill.loaded import LoadedModel
from cogmill.params import Params, Prompt
from cogmill.settings import to_json
from cogmill.text.chat.filled import Filled
from cogmill.text.chat.messages import checked_messages

_FORMAT_1_PARAMS = {  # always in the key, defaults included
    *("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("repetition_range", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop", "lora_scale"),
    *("logprobs", "echo", "token_healing"),
}
_FORMAT_1_FIELDS = ("role", "content", "name")  # of a message
# The load options that can change an answer, besides those that show in the files, runtime, device and context.
KEYED_OPTIONS = {"rope_scale", "rope_alpha", "gpu_layers", "model_type", "cache_bits"}


def _of_format_1(by_role: Mapping[str, Any]) -> list[Any]:
    later = ("quantization_config.json", "additional_chat_templates/tool_use.jinja")
    return [value for role, value in by_role.items() if role not in later]


def digest_of(value: Any) -> bytes:
    def plain(other: Any) -> Any:
        return dict(other) if isinstance(other, Mapping) else int(other)  # a mapping that is no dict; a NumPy integer

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).digest()


def _keyed(prompt: Prompt) -> Any:
    """A past call's arguments are held as text, since a template writes their keys in order and `digest_of` sorts."""
    messages = [one for one in prompt if isinstance(one, Mapping)] if isinstance(prompt, list | tuple) else []
    later = (value for message in messages for key, value in message.items() if key not in _FORMAT_1_FIELDS)
    return checked_messages(messages) if any(value not in (None, []) for value in later) else prompt


class Keys:
    def __init__(self, llm: LoadedModel, cache: AnswerCache) -> None:
        def identity(weights: list[Path], folder: Path) -> list[str]:
            return [cache.digest(file) for file in _of_format_1(content_files(weights, folder))]

        self._llm = llm
        options = llm.options.model_dump(include=KEYED_OPTIONS, exclude_defaults=True)
        self._models = [
            digest_of(
                [identity(llm.files.weights, one.folder), one.runtime, llm.device.type, one.context, options]
            ).hex()
            for one in with_earlier(Choices(llm.files.folder, llm.runtime, llm.context_length), llm.files, llm.options)
        ]
        self._unseeded: Counter[bytes] = Counter()

    def next(self, prompt: Prompt, params: Params) -> list[bytes]:
        """The key to store an answer under, then those that earlier releases would have used.

        Without a seed, a repeated prompt asks for another sample, so it gets keys of its own.
        """
        fields = params.model_dump(include=_FORMAT_1_PARAMS) | params.model_dump(
            exclude={"lora", "cache_salt"}, exclude_defaults=True
        )
        fields |= {n: to_json(fields[n], n) for n in ("json_schema", "tools", "chat_template_kwargs") if n in fields}
        adapter = (files := self._llm.served(params.lora).files) and _of_format_1(files.digests)
        if params.tools is not None and (template := self._llm.served(params.lora).tokenizer.tool_template) is not None:
            fields["tool_template"] = template  # it may have a file of its own, which format 1 does not read
        if isinstance(prompt, Filled):
            ids = self._llm.tokenize(prompt, params.lora)
            if ids != self._llm.tokenize(str(prompt), params.lora):  # a filling spells a token, which stays text
                prompt = ids
        keys = [digest_of([model, adapter, _keyed(prompt), fields]) for model in self._models]
        if params.seed is None and params.temperature > 0:
            self._unseeded[keys[0]] += 1
            return [digest_of([key.hex(), self._unseeded[keys[0]]]) for key in keys]
        return keys
