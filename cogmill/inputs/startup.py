"""How the container and the commands find their model, and its warm-up."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cogmill.errors import InputError, ModelError, brief
from cogmill.inputs.ownership import hand_back
from cogmill.inputs.translate import DEFAULT_ADAPTER
from cogmill.llm import LLM
from cogmill.options import PROJECT_VARIABLE, LoadOptions, options_from_environment, variable
from cogmill.sources.locate import base_of, is_adapter, locate_adapter, name_of, on_hub
from cogmill.sources.signed_urls import shown

log = logging.getLogger(__name__)


def cog_options(flags: Mapping[str, Any] | None = None, weights: str | None = None) -> dict[str, Any]:
    """`options_from_environment`, except that `COG_WEIGHTS` or the model may turn out to be the default adapter."""
    values = options_from_environment(flags, weights or None)
    if not (weights := weights or os.environ.get("COG_WEIGHTS")):
        return with_base(values)
    has_base = (flags or {}).get("model") or os.environ.get(variable("model"))
    revision = None if has_base or not on_hub(weights) else values.get("revision")  # it goes with the model's name
    if is_adapter(weights, LoadOptions.parse(values | {"revision": revision})):
        values = options_from_environment(flags, "")
        if revision is not None:
            weights = f"{weights.partition('@')[0]}@{values.pop('revision')}"
        return values | {"loras": values["loras"] | {DEFAULT_ADAPTER: weights}}
    if not has_base:
        return values
    log.warning("COG_WEIGHTS is not used: it is no adapter, and --model or COGMILL_MODEL names the model.")
    return with_base(values)


def with_base(values: Mapping[str, Any]) -> dict[str, Any]:
    """If the model is an adapter, its base takes its place, and it becomes the default adapter."""
    options = LoadOptions.parse(values)
    if options.model is None or not is_adapter(options.model, options):
        return dict(values)
    adapter, rest = options.model, dict(values)
    if rest.pop("revision", None) is not None:  # it goes with the name that was given
        if not on_hub(adapter):
            raise InputError(f"revision={options.revision!r} applies only to a Hub id", "revision")
        adapter = f"{adapter.partition('@')[0]}@{options.revision}"
    base = _base(adapter, options)
    log.info("%s is an adapter of %s.", shown(adapter), base)
    return rest | {"model": base, "loras": options.loras | {DEFAULT_ADAPTER: adapter}}


def with_named_adapter(values: Mapping[str, Any], name: str | None = None) -> tuple[dict[str, Any], str | None]:
    """The options with the default adapter renamed to `name`, or else to its own name, and the name that it got.

    With no default adapter, both come back as they are.
    """
    loras = dict(values["loras"])
    if (source := loras.pop(DEFAULT_ADAPTER, None)) is None:
        return dict(values), name
    name = name or name_of(source)
    return {**values, "loras": loras | {name: source}}, name


def _base(adapter: str, options: LoadOptions) -> str:
    """A folder here or a Hub id. A trainer often records a path of its own machine."""
    if (base := base_of(locate_adapter(adapter, options))) is not None:
        if os.path.isdir(folder := Path(os.environ.get(PROJECT_VARIABLE, ""), base)):  # noqa: PTH112 - never raises
            return str(folder)
        if on_hub(base):
            return base
    cause = "names no base" if base is None else f"its base {brief(shown(base))} is neither a folder here nor a Hub id"
    raise ModelError(f"{shown(adapter)} is an adapter, and {cause}. Name the base in --model, and put this in loras/")


def warmed(options: Mapping[str, Any]) -> LLM:
    """The model, once it has left in the caches all that a later start needs."""
    try:
        llm = LLM(**options)
        if DEFAULT_ADAPTER in llm.lora_errors:  # another may be left out, but this one is what is being served
            llm.close()
            raise ModelError(f"the adapter to be served could not be loaded: {llm.lora_errors[DEFAULT_ADAPTER]}")
        for lora in (None, *llm.loras):
            llm.generate([0], max_new_tokens=2, lora=lora)
    finally:
        hand_back(Path.cwd())
    return llm
