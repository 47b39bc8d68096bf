"""A reader for each container of weights. Each gives a `Checkpoint`."""

import logging
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cogmill.formats import gguf
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config.model import ModelConfig, parse_config, read_config
from cogmill.formats.files import kind_of
from cogmill.formats.gguf.config import transformers_config
from cogmill.formats.gguf.tensors import model_tensors
from cogmill.formats.quantizers.settings import QuantizationConfig, read_settings
from cogmill.formats.tensors import Tensors

log = logging.getLogger(__name__)

# What a `kv_cache_scheme` leaves in a checkpoint. Our cache finds scales of its own, or needs none.
_CACHE_SCALES = re.compile(
    r"\.self_attn\.(?:(?:[qkv]|kv)_(?:scale|zero_point|global_scale)"
    r"|[kv]_proj\.(?:[kv]_scale|[kv]_bias|output_scale|output_zero_point))$"
)


def open_checkpoint(folder: Path, files: Sequence[Path], *, headers_only: bool = False) -> Checkpoint:
    """With `headers_only` the rest of the files may be missing, and the checkpoint can be described but not run."""
    return _open_gguf(files, headers_only) if kind_of(files[0]) == "gguf" else _open_folder(folder, files)


def _open_folder(folder: Path, files: Sequence[Path]) -> Checkpoint:
    """Read safetensors or PyTorch files, whose config is in `folder`."""
    settings, config = read_settings(folder), read_config(folder)
    checkpoint = Checkpoint(config, settings, partial(Tensors, files, partial(_name_in, config)))
    if settings.act_order and not any(name.endswith(".g_idx") for name in checkpoint.tensors):
        log.warning("%s: the config says desc_act, but there is no g_idx; taking the groups as consecutive", folder)
    return checkpoint


def _name_in(config: ModelConfig, stored: str) -> str | None:
    return None if _CACHE_SCALES.search(stored) else config.tensor_name(stored)


def _open_gguf(shards: Sequence[Path], headers_only: bool) -> Checkpoint:
    config = parse_config(transformers_config(gguf.read_model(shards), headers_only=headers_only), shards[0])
    return Checkpoint(config, QuantizationConfig(), partial(model_tensors, shards, config))
