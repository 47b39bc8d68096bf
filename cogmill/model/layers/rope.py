"""RoPE frequencies of every kind, with the meanings that transformers gives them."""

import logging
import math

import torch
from torch import Tensor

from cogmill.formats.config.rope import RopeConfig, Rotary

log = logging.getLogger(__name__)


def natural_length(config: RopeConfig, scale: float | None) -> int:
    """The context that the model was made for, stretched by `scale`."""
    length, factor = config.max_position_embeddings, config.factor or 1
    if config.kind == "dynamic":
        length = int(length * max(factor, 1))
    elif config.kind == "yarn" and config.original_max_position_embeddings:
        length = max(length, int(config.original_length * factor))
    if scale is not None and config.kind != "linear":  # on a linear config, `scale` replaces the factor
        length = int(length * scale)
    return max(2, min(length, 2**24))


def short_context(config: RopeConfig) -> int | None:
    """The length past which all positions take other frequencies, if there is one."""
    return config.original_length if config.kind == "longrope" else None


def warn_if_unscaled(context: int, natural: int, *, scaled: bool) -> None:
    if context > natural and not scaled:
        log.warning(
            "max_seq_len=%d is past the %d tokens that the model was made for, and its text will fall apart there. "
            "Set rope_scale or rope_alpha to stretch it.",
            *(context, natural),
        )


def ntk_base(theta: float, alpha: float, size: int) -> float:
    return float(theta * alpha ** (size / (size - 2)))


def steady_channels(rope: Rotary, head_dim: int) -> Tensor:
    """bool [head_dim]: those that turn by under a radian in the whole context."""
    config, size = rope
    slow = config.rope_theta ** (-2 * torch.arange(size // 2) / size) * config.max_position_embeddings < 1
    return torch.cat([slow, slow, slow.new_ones(head_dim - size)])


class Rope:
    """Dynamic RoPE and longrope change with the length of the sequence, so there are several sets of frequencies.

    A prompt is rotated for its whole length and a drawn token for the length so far. Under dynamic RoPE, cached keys
    keep their rotation. Under longrope the two sets are far apart, so the scheduler computes the cache again.
    """

    def __init__(
        self,
        config: RopeConfig,
        size: int,
        context: int,
        scale: float | None,
        alpha: float | None,
        device: torch.device,
    ) -> None:
        self._config = config
        frequencies, self._amplitude = _frequencies(
            config, size, context, ntk_base(config.rope_theta, alpha or 1, size)
        )
        linear = scale or (config.factor if config.kind == "linear" else None) or 1
        self._frequencies = (frequencies / linear).to(device, torch.float32)

    def frequency_set(self, length: int) -> int:
        if self._config.kind == "dynamic":
            return max(0, length - self._config.max_position_embeddings)
        return int(self._config.kind == "longrope" and length > self._config.original_length)

    def cos_sin(self, positions: Tensor, frequency_sets: Tensor) -> Tensor:
        """float32 [rows, 2, size / 2]: cosines, then sines."""
        table = self._frequencies
        angles = positions[:, None] * (table if len(table) == 1 else table.index_select(0, frequency_sets))
        cos_sin = torch.stack([angles.cos(), angles.sin()], 1)
        return cos_sin if self._amplitude == 1 else cos_sin * self._amplitude

    def query_scales(self, positions: Tensor) -> Tensor | None:
        """float32 [rows], in a model whose queries grow each time that the original length is passed."""
        if not (growth := self._config.llama_4_scaling_beta):
            return None
        return 1 + growth * (positions // self._config.original_length).float().log1p()


def _frequencies(config: RopeConfig, size: int, context: int, theta: float) -> tuple[Tensor, float]:
    """[frequency_sets, size / 2], and the factor on the cosines and sines."""
    pair = torch.arange(size // 2, dtype=torch.float64)[None]
    base, original = theta ** (-2 * pair / size), config.original_length
    if config.divisors:
        base /= torch.tensor(config.divisors, dtype=torch.float64)
    factor = config.factor or config.max_position_embeddings / original

    if config.kind == "dynamic":
        trained = config.max_position_embeddings
        lengths = torch.arange(trained, max(context, trained) + 1, dtype=torch.float64)[:, None]
        return base * (factor * lengths / trained - factor + 1) ** (-2 * pair / (size - 2)), 1.0
    if config.kind == "proportional":
        return torch.where(pair < int(config.turning_share * size // 2), base, 0) / (config.factor or 1), 1.0
    if config.kind == "llama3":
        low, high = config.low_freq_factor or 0, config.high_freq_factor or 0
        kept = ((original * base / math.tau - low) / (high - low)).clamp(0, 1)
        return base * (kept + (1 - kept) / factor), 1.0
    if config.kind == "yarn":
        low, high = (
            size * math.log(original / (math.tau * rotations), theta) / 2
            for rotations in (config.beta_fast, config.beta_slow)
        )
        if config.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        slowed = ((pair - low) / (high - low or 0.001)).clamp(0, 1)
        return base * (1 - slowed + slowed / factor), config.attention_factor or _yarn_amplitude(config, factor)
    if config.kind == "longrope":
        stretch = torch.tensor([config.short_factor, config.long_factor], dtype=torch.float64)
        return base / stretch, config.attention_factor or math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
    return base, 1.0


def _yarn_amplitude(config: RopeConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if config.mscale and config.mscale_all_dim:
        return (1 + growth * config.mscale) / (1 + growth * config.mscale_all_dim)
    return 1 + growth
