"""`cogmill warm --tune`: find the best launch settings for the model on this card, and say what they gained."""

import logging
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from cogmill import hardware
from cogmill.adapters.startup import StartupAdapters
from cogmill.kernels.comparison import last_line
from cogmill.model.tuning.tuner import Outcome
from cogmill.options import LoadOptions, default_model
from cogmill.runtimes import choose
from cogmill.runtimes.native import NativeRuntime
from cogmill.sources.locate import locate_model

log = logging.getLogger(__name__)


def run(keywords: Mapping[str, Any]) -> None:
    options = LoadOptions.parse(keywords)
    device = hardware.pick_device(options.device)
    files = locate_model(options.model or default_model(device.type), options)
    if (name := choose.choose(files, options, device)) != "native":
        print(f"There is nothing to tune: the {name} runtime has no launch settings.")
        return
    with closing(NativeRuntime(files, StartupAdapters(options), options, device)) as runtime:
        try:
            outcome = runtime.tune()
        except Exception as error:  # the card can fail in any way
            log.warning("Tuning failed, so the settings stay as they were (%s)", last_line(error))
            return
    print(f"There is nothing to tune: {runtime.description}." if outcome is None else summary(outcome))


def summary(outcome: Outcome) -> str:
    lines = [
        f"{str(step).capitalize()}: {1000 * old:.2f} ms, now {1000 * new:.2f} ms ({old / new - 1:.0%} faster)."
        for step, (old, new) in outcome.seconds.items()
    ]
    lines = lines or ["No setting beat the defaults by 3%, so they stay."]
    if not outcome.finished:
        lines.append("The time ran out before all settings were tried. A second run reuses the compiled kernels.")
    return "\n".join(lines)
