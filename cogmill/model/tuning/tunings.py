"""The launch settings that `cogmill warm --tune` found, kept by card, driver, versions and the model's shapes."""

import logging
from pathlib import Path

from pydantic import TypeAdapter

from cogmill.formats.checkpoint import Checkpoint
from cogmill.kernels.backend import Backend
from cogmill.kernels.tuning import UNTUNED, Tuning
from cogmill.model.checks.verdicts import digest, software
from cogmill.options import cache_home

log = logging.getLogger(__name__)

_TUNING = TypeAdapter(Tuning)


def path_for(checkpoint: Checkpoint, backend: Backend, cache_bits: int) -> Path:
    shapes = sorted(set(map(repr, [*checkpoint.config.mixers, *checkpoint.outlines.values()])))
    return cache_home() / "tuning" / f"{digest([software(backend), backend.dtype, cache_bits, shapes])}.json"


def read(path: Path) -> Tuning:
    try:
        return _TUNING.validate_json(path.read_bytes())
    except FileNotFoundError:
        return UNTUNED
    except (OSError, ValueError):
        log.warning("%s cannot be read, so the kernels take their default settings", path)
        return UNTUNED


def write(path: Path, tuning: Tuning) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_TUNING.dump_json(tuning, indent=1, exclude_defaults=True))
