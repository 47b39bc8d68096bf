"""Replicate's two ways to name an adapter: `COG_WEIGHTS` for a container, and `replicate_weights` for a prediction."""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cogmill.formats.sources.locate import is_adapter, on_hub
from cogmill.options import LoadOptions, options_from_environment, variable
from cogmill.serving.cog.inputs import DEFAULT_ADAPTER

if TYPE_CHECKING:
    pass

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
