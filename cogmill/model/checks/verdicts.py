"""What follows from a check's findings: the fallbacks that are tried, the warnings, and the record that is kept."""

import contextlib
import hashlib
import importlib.metadata
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import TypeAdapter

from cogmill.kernels.backend import Backend
from cogmill.kernels.card import card_of
from cogmill.kernels.comparison import Verdict
from cogmill.kernels.tuning import Tuning
from cogmill.options import cache_home
from cogmill.version import __version__

log = logging.getLogger(__name__)
T = TypeVar("T")

# The features that can be given up, by their names in `kernel_faults`, and what happens then.
FEATURES = {
    "drafts": "Answers are decoded without drafts",
    "adapter_graphs": "Steps with adapters run without CUDA graphs",
    "prompt_graphs": "Short prompts run without CUDA graphs",
    "decode_graphs": "Decode steps run without CUDA graphs",
    "dependent_launch": "Each kernel waits for the one before it to end",
    "tuning": "Kernels take their plainest launch settings",
    "peer_copies": "Each step crosses between the cards through the host",
}
# These two are launch settings, and may be the cause of any other fault.
_FALLBACKS: dict[str, Callable[[Tuning], Tuning]] = {"dependent_launch": Tuning.without_overlap, "tuning": Tuning.plain}
_VERDICT = TypeAdapter(Verdict)


def with_fallbacks(attempt: Callable[[Tuning], tuple[T, Verdict]], tuning: Tuning) -> tuple[T, Verdict]:
    """The outcome of `attempt`. If it finds anything, each launch setting is given up without which it finds less."""
    (outcome, verdict), blamed = attempt(tuning), Verdict()
    for feature, weaken in _FALLBACKS.items():
        if not verdict.findings or weaken(tuning) == tuning:
            continue
        other_outcome, other = attempt(weaken(tuning))
        if len(other.findings) < len(verdict.findings):
            cured = next(name for name in verdict.findings if name not in other.findings)
            kind = blamed.broken if cured in verdict.broken else blamed.wrong
            kind[feature] = f"with it, {cured} failed: {verdict.findings[cured]}"
            outcome, verdict, tuning = other_outcome, other, weaken(tuning)
    return outcome, blamed | verdict


def weakened(tuning: Tuning, faults: Collection[str]) -> Tuning:
    """The launch settings that are left after these faults."""
    for feature, weaken in _FALLBACKS.items():
        if feature in faults:
            tuning = weaken(tuning)
    return tuning


def warn(faults: Mapping[str, str], unsteady: Mapping[str, str]) -> None:
    for name, how in unsteady.items():
        log.warning("On this card, %s is not steady (%s), so a seed may not replay", name, how)
    for name, fault in faults.items():
        if name in FEATURES:
            log.warning("%s is given up on this card (%s). %s", name, fault, FEATURES[name])
        elif name == "layers":
            log.warning("The kernels fail together on this card (%s). Plain PyTorch takes their place, slowly", fault)
        else:
            log.warning("The kernel for %s fails on this card (%s). Plain PyTorch takes its place, slowly", name, fault)


class Remembered:
    """The verdict of an earlier start with the same card, software, launch settings and `facts`."""

    def __init__(self, backend: Backend, *facts: object) -> None:
        package = Path(__file__).parents[2]
        paths = sorted(path for folder in ("kernels", "model") for path in (package / folder).rglob("*.py"))
        sources = [path.read_text() for path in paths]
        identity = [software(backend), backend.description, backend.tuning, sorted(backend.replaced), facts, sources]
        self._path = cache_home() / "checks" / f"{digest(identity)}.json"

    def read(self) -> Verdict | None:
        try:
            return _VERDICT.validate_json(self._path.read_bytes())
        except (OSError, ValueError):
            return None

    def write(self, verdict: Verdict) -> None:
        """An error is not remembered, since a full disk or a missing compiler may be mended."""
        if not verdict.broken:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_bytes(_VERDICT.dump_json(verdict))


def software(backend: Backend) -> tuple[object, ...]:
    """The card with its driver, and the versions of all that makes code for it."""
    return card_of(backend.device), __version__, torch.__version__, importlib.metadata.version("triton")


def digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
