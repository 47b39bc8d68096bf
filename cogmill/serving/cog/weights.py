"""Replicate's two ways to name an adapter: `COG_WEIGHTS` for a container, and `replicate_weights` for a prediction."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from cogmill.errors import InputError
from cogmill.options import LoadOptions, options_from_environment, variable
from cogmill.serving.cog.inputs import DEFAULT_ADAPTER
from cogmill.sources.callers.downloads import Downloads
from cogmill.sources.callers.sources import Archive, HubId, parse_source
from cogmill.sources.locate import is_adapter, on_hub

if TYPE_CHECKING:
    from cogmill.llm import LLM

log = logging.getLogger(__name__)

_downloads = weakref.WeakKeyDictionary["LLM", Downloads]()  # users' copies of predict.py hold only the model
_lock = threading.Lock()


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


def callers_source(llm: "LLM", text: str) -> Archive | HubId:
    if llm.runtime != "native":
        message = f"replicate_weights needs the native runtime; {llm.runtime} takes adapters only at start"
        raise InputError(message, "replicate_weights")
    return parse_source(text, llm.options.lora_hosts, "replicate_weights")


def callers_adapter(llm: "LLM", source: Archive | HubId, poll: Callable[[], None]) -> AbstractContextManager[str]:
    """Gives the name by which requests in the block can use it. `poll` raises to leave a download."""
    with _lock:
        if llm not in _downloads:
            _downloads[llm] = Downloads(llm.options)
    return _downloads[llm].opened(source, llm.borrow_lora, poll)
