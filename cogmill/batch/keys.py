"""What a batch's answer depends on: the key that it is stored under, and the seed of a row that has none.

Both recipes are frozen, since any change to one would orphan every stored answer.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from cogmill.options import LoadOptions
from cogmill.params import Params, Prompt
from cogmill.prepare import Request

# The options that can change an answer and that we never choose. See `Conditions` for those that we may.
KEYED_OPTIONS = {"rope_scale", "rope_alpha", "gpu_layers", "model_type", "cache_bits"}
_UNKEYED_PARAMS = ("lora", "cache_salt")  # an adapter counts by its content, and a salt changes no answer


def digest_of(value: Any) -> bytes:
    def plain(other: Any) -> Any:
        return dict(other) if isinstance(other, Mapping) else int(other)  # a mapping that is no dict; a NumPy integer

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).digest()


def is_unrepeatable(params: Params) -> bool:
    """Whether asking again gives another sample, so that each repeat in a batch needs a key of its own."""
    return params.seed is None and params.temperature > 0


class Keys:
    def __init__(self, digests: Mapping[str, str], options: LoadOptions) -> None:
        """`digests` are those of the model's files, by role."""
        self._model = digest_of([digests, options.model_dump(include=KEYED_OPTIONS, exclude_defaults=True)]).hex()
        self._repeats: Counter[bytes] = Counter()

    def next(self, request: Request, *, is_chat: bool) -> bytes:
        """The key of the batch's next answer."""
        files = request.served.files
        parts = [self._model, files and files.digests, list(request.ids), _keyed(request.params)]
        if is_chat and request.constraint is not None:  # a grammar treats a chat's first space and thoughts apart
            parts.append("chat")
        key = digest_of(parts)
        if is_unrepeatable(request.params):
            self._repeats[key] += 1
            return digest_of([key.hex(), self._repeats[key]])
        return key


class Seeds:
    """A seed for each row that has none, from its prompt, so that a resumed or reordered file gets the same answers."""

    def __init__(self) -> None:
        self._repeats: Counter[tuple[bytes, str | None]] = Counter()

    def given(self, prompt: Prompt, params: Params, source: str | None) -> Params:
        """Repeats are counted for each adapter's `source`, so one that fails to load moves no other row's seed."""
        if params.seed is not None:
            return params
        key = digest_of(prompt)
        self._repeats[key, source] += 1
        seed = int.from_bytes(digest_of([key.hex(), self._repeats[key, source]])[:4])
        return params.model_copy(update={"seed": seed})


def _keyed(params: Params) -> dict[str, str]:
    """The parameters that are on, so a new one that is off by default changes no key.

    Each is JSON text, because the order of a schema's or a tool's keys matters and `digest_of` would sort them.
    """
    keyed = {}
    for name, field in type(params).model_fields.items():
        value = getattr(params, name)
        is_off = not value and value == field.default
        if not is_off and name not in _UNKEYED_PARAMS:
            keyed[name] = json.dumps(value, sort_keys=name == "logit_bias")
    return keyed
