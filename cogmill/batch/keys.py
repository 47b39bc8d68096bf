"""What an answer depends on, as a cache key. A change to the recipe orphans every stored answer."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from cogmill.batch.cache import AnswerCache
from cogmill.formats.locate import ModelFiles
from cogmill.formats.peft import WEIGHT_FILES
from cogmill.options import LoadOptions
from cogmill.request import Params, Prompt

_SIDE_FILES = (
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "quant_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)


class Loaded(Protocol):
    """The part of `LLM` that says what was loaded."""

    options: LoadOptions
    files: ModelFiles
    loras: dict[str, Path]
    runtime: str
    device: torch.device
    context_length: int


def digest_of(value: Any) -> bytes:
    def plain(other: Any) -> Any:
        return dict(other) if isinstance(other, Mapping) else int(other)  # a mapping that is no dict; a NumPy integer

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).digest()


class Keys:
    def __init__(self, llm: Loaded, cache: AnswerCache) -> None:
        def identity(weights: list[Path], folder: Path) -> list[str]:
            beside = [] if weights[0].suffix == ".gguf" else [folder / name for name in _SIDE_FILES]
            return [cache.digest(file) for file in (*weights, *beside) if file.exists()]

        self._adapters: dict[str | None, list[str]] = {
            name: identity([path / file for file in WEIGHT_FILES], path)
            if path.is_dir()
            else identity([path], path.parent)
            for name, path in llm.loras.items()
        }
        options = llm.options.model_dump(
            include={"rope_scale", "rope_alpha", "gpu_layers", "model_type"}, exclude_none=True
        )
        model = identity(llm.files.weights, llm.files.folder)
        self._model = digest_of([model, llm.runtime, llm.device.type, llm.context_length, options]).hex()
        self._unseeded: Counter[bytes] = Counter()

    def next(self, prompt: Prompt, params: Params) -> bytes:
        """Without a seed, a repeated prompt asks for another sample, so it gets a key of its own."""
        key = digest_of([self._model, self._adapters.get(params.lora), prompt, params.model_dump(exclude={"lora"})])
        if params.seed is None and params.temperature > 0:
            self._unseeded[key] += 1
            key = digest_of([key.hex(), self._unseeded[key]])
        return key
