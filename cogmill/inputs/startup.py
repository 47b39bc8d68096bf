"""How the container and the commands find their model, and its warm-up."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cogmill.errors import ModelError
from cogmill.inputs.ownership import hand_back
from cogmill.inputs.translate import DEFAULT_ADAPTER
from cogmill.llm import LLM
from cogmill.options import LoadOptions, options_from_environment, variable
from cogmill.sources.locate import is_adapter, on_hub

log = logging.getLogger(__name__)


def cog_options(flags: Mapping[str, Any] | None = None, weights: str | None = None) -> dict[str, Any]:
    """`options_from_environment`, except that `COG_WEIGHTS` may turn out to be an adapter."""
    values = options_from_environment(flags, weights or None)
    if not (weights := weights or os.environ.get("COG_WEIGHTS")):
        return values
    has_base = (flags or {}).get("model") or os.environ.get(variable("model"))
    revision = None if has_base or not on_hub(weights) else values.get("revision")  # it goes with the model's name
    if not is_adapter(weights, LoadOptions.parse(values | {"revision": revision})):
        if has_base:
            log.warning("COG_WEIGHTS is not used: it is no adapter, and --model or COGMILL_MODEL names the model.")
        return values
    values = options_from_environment(flags, "")
    if revision is not None:
        weights = f"{weights.partition('@')[0]}@{values.pop('revision')}"
    return values | {"loras": values["loras"] | {DEFAULT_ADAPTER: weights}}


def warmed(options: Mapping[str, Any]) -> LLM:
    """The model, once it has left in the caches all that a later start needs."""
    try:
        llm = LLM(**options)
        if DEFAULT_ADAPTER in llm.lora_errors:  # another may be left out, but this one is what is being served
            llm.close()
            raise ModelError(f"COG_WEIGHTS could not be loaded: {llm.lora_errors[DEFAULT_ADAPTER]}")
        for lora in (None, *llm.loras):
            llm.generate([0], max_new_tokens=2, lora=lora)
    finally:
        hand_back(Path.cwd())
    return llm
