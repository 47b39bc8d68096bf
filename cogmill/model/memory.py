"""How much context and cache fit beside the weights."""

import logging
from collections.abc import Sequence
from typing import TypeAlias

import torch

from cogmill.engine.pages import RESERVED_PAGES, pages_for
from cogmill.engine.scheduler import Capacity
from cogmill.engine.windows import pages_while_decoding
from cogmill.errors import InputError, ModelError
from cogmill.formats.config import ModelConfig
from cogmill.formats.mixers import AttentionConfig, DeltaNetConfig
from cogmill.kernels.kv_cache import PAGE
from cogmill.model.graphs import ADAPTER_SETS, PROMPT_SIZES, batch_sizes
from cogmill.model.rope import short_context
from cogmill.model.state import Footprint, footprint
from cogmill.options import MAX_DRAFTS, LoadOptions

log = logging.getLogger(__name__)

# The model and then its draft model, if any, each with the type that it computes in
Models: TypeAlias = Sequence[tuple[ModelConfig, torch.dtype]]

CHUNKS = {"cuda": (2048, 512), "cpu": (512, 128)}  # prompt tokens in a step: when idle, and while others decode
SNAPSHOTS = 8  # of a recurrent model's state, where memory allows
_RECURRENT_DRAFTS = 7  # under `auto`, since every slot needs room for each
_CPU_CACHE_BYTES = 2**31  # by default; a CPU's memory is not ours alone


def working_bytes(config: ModelConfig, options: LoadOptions, device: torch.device) -> int:
    """Room for a step: a chunk's activations, one dequantized matrix, the sampler, logits, graphs and slack."""
    rows, logit_rows = CHUNKS[device.type][0], 24 * options.max_batch + 8 * options.verified_rows + 512
    if device.type == "cuda":  # each set of graphs keeps its own activations, and each graph its own logits
        rows += PROMPT_SIZES[-1] + options.max_batch + options.verified_rows
        logit_rows += (1 + ADAPTER_SETS) * sum(batch_sizes(options.max_batch) + batch_sizes(options.verified_rows))
    inner, routed = max(config.mlp_width(n) or config.hidden for n in range(config.layers)), 0
    if mixture := config.mixture:
        inner = max(mixture.shared_inner, inner)
        routed = mixture.top_k * (10 * mixture.inner + 6 * config.hidden)
    mixed = max(mixer.widest for mixer in config.mixers) + 4 * config.layers * config.layer_embedding
    activations = rows * (4 * (4 * inner + 6 * config.hidden + mixed) + routed)
    logits = logit_rows * 4 * config.vocabulary
    return activations + logits + (4 * inner * config.hidden + 2**29 if device.type == "cuda" else 0)


def most_drafts(configs: Sequence[ModelConfig], options: LoadOptions) -> int:
    """Those that one sequence may have in a step."""
    if not options.verified_rows:
        return 0
    if isinstance(options.speculation, int):
        return options.speculation
    is_recurrent = any(isinstance(mixer, DeltaNetConfig) for config in configs for mixer in config.mixers)
    return _RECURRENT_DRAFTS if is_recurrent else MAX_DRAFTS


def state_bytes(
    config: ModelConfig, dtype: torch.dtype, options: LoadOptions, context: int, device: torch.device
) -> tuple[int, int]:
    """The pages of one full context, and the slots of a full batch with the snapshots."""
    own = footprint(config.mixers, dtype, options.cache_bits, most_drafts([config], options))
    window_pages = min(pages_for(context), _window_pages(config.window or context, 1, options, device))
    pages = pages_for(context) * own.page + window_pages * own.window_page
    return pages, (options.max_batch + 1 + SNAPSHOTS) * own.slot


class MemoryPlan:
    """Shares out `free` bytes among the layers' states. `natural` is the model's own context."""

    def __init__(self, models: Models, natural: int, options: LoadOptions, free: int, device: torch.device) -> None:
        self._config, self._natural, self._options = models[0][0], natural, options
        self._free, self._device = free, device
        self._drafts, window = most_drafts([config for config, _ in models], options), self._config.window
        self._window = window if window and window < (options.max_seq_len or natural) else None
        self._cost = cost = _costs(models, options.cache_bits, self._drafts, slides=self._window is not None)
        left = free - sum(working_bytes(config, options, device) for config, _ in models)
        left -= RESERVED_PAGES * (cost.page + cost.window_page)

        # Slots take half at most: one for each sequence, one for the checks, and a fifth of them for snapshots.
        self._max_batch, self._snapshots = options.max_batch, 0
        if cost.slot:
            slots = max(3, min(options.max_batch + 1 + SNAPSHOTS, left // 2 // cost.slot))
            self._max_batch = min(options.max_batch, slots - 1 - max(1, slots // 5))
            self._snapshots = slots - 1 - self._max_batch
            left -= slots * cost.slot
        self._left = left

        # So do the windows, and they make do with one sequence's where the operator asks for that many tokens.
        fewest, self._most_window_pages = (
            _window_pages(self._window or 0, n, options, device) for n in (1, self._max_batch)
        )
        half = max(fewest, min(self._most_window_pages, left // 2 // max(1, cost.window_page)))
        self._fit, self._utmost = self._pages_beside(half), self._pages_beside(fewest)

    def capacity(self) -> Capacity:
        options, device, natural, cost = self._options, self._device, self._natural, self._cost
        if self._fit < 1:
            raise ModelError(
                f"the weights leave {self._free / 2**30:.1f} GiB free on {device}, which is too little for a KV cache. "
                "Lower max_batch, or use a smaller model or fewer bits"
            )
        for name in ("max_seq_len", "cache_tokens"):
            if pages_for(tokens := getattr(options, name) or 0) > self._utmost:
                fitting = self._utmost * PAGE
                raise InputError(f"{name}={tokens} does not fit in the memory of {device}; {fitting} tokens do", name)

        room = (
            pages_for(options.cache_tokens)
            if options.cache_tokens
            else max(self._fit, pages_for(options.max_seq_len or 0))
        )
        context = options.max_seq_len or min(natural, room * PAGE)
        if pages_for(context) > room:
            raise InputError(f"cache_tokens={options.cache_tokens} is less than max_seq_len={context}", "cache_tokens")
        if context < natural and not options.max_seq_len:
            log.warning(
                "The context is %d tokens, not the model's %d: the KV cache has room for no more", context, natural
            )
        if self._max_batch < options.max_batch:
            log.warning(
                "%d requests run at once, not %d: there is no room for more states", self._max_batch, options.max_batch
            )
        if not options.cache_tokens:
            room = min(room, max(self._max_batch, 2) * pages_for(context))
            if device.type == "cpu":
                modest = min(self._fit // 2, _CPU_CACHE_BYTES // (cost.page + cost.window_page))
                room = max(pages_for(context), min(room, modest))
        window_pages = 0
        if self._window is not None:
            window_pages = min(room, self._most_window_pages, (self._left - room * cost.page) // cost.window_page)
        return Capacity(
            context,
            self._max_batch,
            room,
            *CHUNKS[device.type],
            short_context=short_context(self._config.rope.settings),
            window=self._window,
            window_pages=window_pages,
            snapshots=self._snapshots,
            drafts=self._drafts,
        )

    def spare_bytes(self) -> int:
        """What the plan could do without, and still give the same context."""
        wanted = max(self._options.max_seq_len or self._natural, self._options.cache_tokens or 0)
        return max(0, self._fit - pages_for(wanted)) * self._cost.page

    def bytes_for_dense_weights(self, capacity: Capacity) -> int:
        """Half of what is left once every request of a full batch has room for the whole context.

        The other half stays free for whatever shares the card. An operator who sets `cache_tokens` keeps all of it.
        """
        if self._options.cache_tokens or capacity.max_batch < self._options.max_batch:
            return 0
        pages = (self._left - capacity.window_pages * self._cost.window_page) // self._cost.page
        return (pages - capacity.pages) * self._cost.page // 2

    def _pages_beside(self, window_pages: int) -> int:
        """The pages that fit beside so many of the windows', or beside as many as themselves if those are fewer."""
        page, window_page, _ = self._cost
        return max(self._left // (page + window_page), (self._left - window_pages * window_page) // page)


def _window_pages(window: int, sequences: int, options: LoadOptions, device: torch.device) -> int:
    """For sequences that decode, and one step's new tokens."""
    return sequences * pages_while_decoding(window) + pages_for(max(CHUNKS[device.type][0], options.max_batch))


def _costs(models: Models, cache_bits: int, drafts: int, *, slides: bool) -> Footprint:
    """Only the first model's windows give back pages, if it `slides`. A draft model may lag, and so keeps all."""
    page = window_page = slot = 0
    for n, (config, dtype) in enumerate(models):
        own = footprint(config.mixers, dtype, cache_bits, drafts)
        page, slot = page + own.page + _copy_bytes(config, dtype, cache_bits), slot + own.slot
        if slides and n == 0:
            window_page = own.window_page
        else:
            page += own.window_page
    return Footprint(page, window_page, slot)


def _copy_bytes(config: ModelConfig, dtype: torch.dtype, cache_bits: int) -> int:
    """Prompt attention copies one layer's keys and values, and widens them, so a page costs more than it stores."""
    layers = {mixer for mixer in config.mixers if isinstance(mixer, AttentionConfig) and mixer.source is None}
    return max(sum(sum(footprint([layer], dtype, bits)) for bits in {cache_bits, 16}) for layer in layers)
