"""A reader for each container of weights. Each gives a `Checkpoint`."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config import read_config
from cogmill.formats.quantizers.settings import read_settings
from cogmill.formats.tensors import Tensors

log = logging.getLogger(__name__)


def open_checkpoint(folder: Path, files: Sequence[Path]) -> Checkpoint:
    """Read safetensors or PyTorch files, whose config is in `folder`."""
    settings, config = read_settings(folder), read_config(folder)
    checkpoint = Checkpoint(config, settings, partial(Tensors, files, config.tensor_name))
    if settings.act_order and not any(name.endswith(".g_idx") for name in checkpoint.tensors):
        log.warning("%s: the config says desc_act, but there is no g_idx; taking the groups as consecutive", folder)
    return checkpoint
