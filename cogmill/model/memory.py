"""How much context and cache fit beside the weights."""

import logging
from collections.abc import Sequence

import torch

from cogmill.engine.pages import pages_for
from cogmill.engine.scheduler import Capacity
from cogmill.errors import InputError, ModelError
from cogmill.formats.config import ModelConfig
from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.model.graphs import ADAPTER_SETS, PROMPT_SIZES, batch_sizes
from cogmill.model.rope import short_context
from cogmill.options import LoadOptions

log = logging.getLogger(__name__)

CHUNKS = {"cuda": (2048, 512), "cpu": (512, 128)}  # prompt tokens in a step: when idle, and while others decode
EXTRA_PAGES = 2  # that no request gets
_CPU_CACHE_BYTES = 2**31  # by default; a CPU's memory is not ours alone


def bytes_per_token(config: ModelConfig, dtype: torch.dtype, bits: int = 16) -> int:
    layer = KVCache.allocate(1, config.kv_heads, config.head_dim, dtype, torch.device("meta"), bits)
    return config.layers * layer.bytes_per_token


def _page_bytes(config: ModelConfig, dtype: torch.dtype, bits: int) -> int:
    """Prompt attention copies one layer's keys and values, and widens them, so a token costs more than it stores."""
    stored = bytes_per_token(config, dtype, bits)
    return PAGE * (stored + (stored + (bytes_per_token(config, dtype) if bits == 8 else 0)) // config.layers)


def working_bytes(config: ModelConfig, options: LoadOptions, device: torch.device) -> int:
    """Room for a step: a chunk's activations, one dequantized matrix, the sampler, logits, graphs and slack."""
    rows, logit_rows = CHUNKS[device.type][0], 24 * options.max_batch + 8 * options.verified_rows + 512
    if device.type == "cuda":  # each set of graphs keeps its own activations, and each graph its own logits
        rows += PROMPT_SIZES[-1] + options.max_batch + options.verified_rows
        logit_rows += (1 + ADAPTER_SETS) * sum(batch_sizes(options.max_batch) + batch_sizes(options.verified_rows))
    inner, routed = config.inner, 0
    if mixture := config.mixture:
        inner = max(mixture.shared_inner, inner if len(mixture.layers) < config.layers else config.hidden)
        routed = mixture.top_k * (10 * mixture.inner + 6 * config.hidden)
    activations = rows * (4 * (4 * inner + 6 * config.hidden + 3 * config.heads * config.head_dim) + routed)
    logits = logit_rows * 4 * config.vocabulary
    return activations + logits + (4 * inner * config.hidden + 2**29 if device.type == "cuda" else 0)


def plan_capacity(
    models: Sequence[tuple[ModelConfig, torch.dtype]],
    natural: int,
    options: LoadOptions,
    free: int,
    device: torch.device,
) -> Capacity:
    """For the model and its draft model, if any. `natural` is its own context, and `free` the bytes left to use."""
    fit, page_bytes = _pages_that_fit(models, options, free, device)
    if fit < 1:
        raise ModelError(
            f"the weights leave {free / 2**30:.1f} GiB free on {device}, which is too little for a KV cache. "
            "Lower max_batch, or use a smaller model or fewer bits"
        )
    for name in ("max_seq_len", "cache_tokens"):
        if pages_for(tokens := getattr(options, name) or 0) > fit:
            raise InputError(f"{name}={tokens} does not fit in the memory of {device}; {fit * PAGE} tokens do", name)

    room = pages_for(options.cache_tokens) if options.cache_tokens else fit
    context = options.max_seq_len or min(natural, room * PAGE)
    if pages_for(context) > room:
        raise InputError(f"cache_tokens={options.cache_tokens} is less than max_seq_len={context}", "cache_tokens")
    if context < natural and not options.max_seq_len:
        log.warning("The context is %d tokens, not the model's %d: the KV cache has room for no more", context, natural)
    if not options.cache_tokens:
        room = min(room, max(options.max_batch, 2) * pages_for(context))
        if device.type == "cpu":
            room = max(pages_for(context), min(room, fit // 2, _CPU_CACHE_BYTES // page_bytes))
    return Capacity(context, options.max_batch, room, *CHUNKS[device.type], short_context(models[0][0].rope))


def spare_bytes(
    models: Sequence[tuple[ModelConfig, torch.dtype]],
    natural: int,
    options: LoadOptions,
    free: int,
    device: torch.device,
) -> int:
    """What `plan_capacity` could do without, and still give the same context."""
    fit, page_bytes = _pages_that_fit(models, options, free, device)
    return max(0, fit - pages_for(max(options.max_seq_len or natural, options.cache_tokens or 0))) * page_bytes


def bytes_for_dense_weights(
    models: Sequence[tuple[ModelConfig, torch.dtype]],
    capacity: Capacity,
    options: LoadOptions,
    free: int,
    device: torch.device,
) -> int:
    """Half of what is left once every request of a full batch has room for the whole context.

    The other half stays free for whatever shares the card. An operator who sets `cache_tokens` is keeping all of it.
    """
    if options.cache_tokens:
        return 0
    fit, page_bytes = _pages_that_fit(models, options, free, device)
    return (fit - capacity.pages) * page_bytes // 2


def _pages_that_fit(
    models: Sequence[tuple[ModelConfig, torch.dtype]], options: LoadOptions, free: int, device: torch.device
) -> tuple[int, int]:
    """Their number, and the bytes of one."""
    page_bytes = sum(_page_bytes(each, dtype, options.cache_bits) for each, dtype in models)
    return (
        free - sum(working_bytes(each, options, device) for each, _ in models)
    ) // page_bytes - EXTRA_PAGES, page_bytes
