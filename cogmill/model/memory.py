"""How much context and cache fit beside the weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cogmill.engine.pages import RESERVED_PAGES, pages_for
from cogmill.engine.scheduler import Capacity
from cogmill.engine.windows import pages_while_decoding
from cogmill.errors import InputError, ModelError
from cogmill.formats.config.mixers import AttentionConfig, DeltaNetConfig, MixerConfig
from cogmill.formats.config.model import ModelConfig
from cogmill.kernels.kv_cache import PAGE
from cogmill.model.graphs import ADAPTER_SETS, PROMPT_SIZES, batch_sizes
from cogmill.model.layers.rope import short_context
from cogmill.model.state import Footprint, footprint
from cogmill.options import MAX_DRAFTS, LoadOptions

log = logging.getLogger(__name__)

CHUNKS = {"cuda": (2048, 512), "cpu": (512, 128)}  # prompt tokens in a step: when idle, and while others decode
SNAPSHOTS = 8  # of a recurrent model's state, where memory allows
_RECURRENT_DRAFTS = 7  # under `auto`, since every slot needs room for each
_CPU_CACHE_BYTES = 2**31  # by default; a CPU's memory is not ours alone


class Part(NamedTuple):
    """A stage of the model, or the draft model."""

    config: ModelConfig
    dtype: torch.dtype
    numbers: range  # of its layers

    @property
    def mixers(self) -> Sequence[MixerConfig]:
        return self.config.mixers[self.numbers.start : self.numbers.stop]

    def share_of(self, pool_bytes: int) -> int:
        """Of the adapters' pool."""
        return pool_bytes * len(self.numbers) // self.config.layers


class Room(NamedTuple):
    """What a device has free once the weights are loaded, and what runs there: a stage, and then any draft model."""

    device: torch.device
    free: int
    parts: Sequence[Part]


def working_bytes(part: Part, options: LoadOptions, device: torch.device) -> int:
    """Room for a step: a chunk's activations, one dequantized matrix, the sampler, logits, graphs and slack."""
    config = part.config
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
    logits = 0 if part.numbers.start else logit_rows * 4 * config.vocabulary
    return activations + logits + (4 * inner * config.hidden + 2**29 if device.type == "cuda" else 0)


def most_drafts(configs: Sequence[ModelConfig], options: LoadOptions) -> int:
    """Those that one sequence may have in a step."""
    if not options.verified_rows:
        return 0
    if isinstance(options.speculation, int):
        return options.speculation
    is_recurrent = any(isinstance(mixer, DeltaNetConfig) for config in configs for mixer in config.mixers)
    return _RECURRENT_DRAFTS if is_recurrent else MAX_DRAFTS


def state_bytes(part: Part, options: LoadOptions, context: int, device: torch.device) -> tuple[int, int]:
    """The pages of one full context, and the slots of a full batch with the snapshots."""
    own = footprint(part.mixers, part.dtype, options.cache_bits, most_drafts([part.config], options))
    window_pages = min(pages_for(context), _window_pages(part.config.window or context, 1, options, device))
    pages = pages_for(context) * own.page + window_pages * own.window_page
    return pages, (options.max_batch + 1 + SNAPSHOTS) * own.slot


@dataclass
class _Account:
    """The bytes that a room has left, and what each thing costs there."""

    room: Room
    cost: Footprint
    left: int

    def pages_beside(self, window_pages: int) -> int:
        """The pages that fit beside so many of the windows', or beside as many as themselves if those are fewer."""
        page, window_page, _ = self.cost
        return max(self.left // (page + window_page), (self.left - window_pages * window_page) // page)


class MemoryPlan:
    """Shares out the rooms among the layers' states. Every stage has the same pages and slots, so the tightest decides.

    `natural` is the model's own context.
    """

    def __init__(self, rooms: Sequence[Room], natural: int, options: LoadOptions, pool_bytes: int = 0) -> None:
        self._config, self._natural, self._options = rooms[0].parts[0].config, natural, options
        self._device = rooms[-1].device  # which is the CPU if any is, and then sets the length of a step
        self._drafts, window = most_drafts([part.config for part in rooms[0].parts], options), self._config.window
        self._window = window if window and window < (options.max_seq_len or natural) else None
        self._accounts = accounts = [self._account(room, pool_bytes) for room in rooms]

        # Slots take half at most: one for each sequence, one for the checks, and a fifth of them for snapshots.
        self._max_batch, self._snapshots = options.max_batch, 0
        if affordable := [own.left // 2 // own.cost.slot for own in accounts if own.cost.slot]:
            slots = max(3, min(options.max_batch + 1 + SNAPSHOTS, *affordable))
            self._max_batch = min(options.max_batch, slots - 1 - max(1, slots // 5))
            self._snapshots = slots - 1 - self._max_batch
            for own in accounts:
                own.left -= slots * own.cost.slot

        # So do the windows, and they make do with one sequence's where the operator asks for that many tokens.
        fewest, self._most_window_pages = (
            _window_pages(self._window or 0, n, options, self._device) for n in (1, self._max_batch)
        )
        affordable = [own.left // 2 // own.cost.window_page for own in accounts if own.cost.window_page]
        self._half_window_pages = half = max(fewest, min([self._most_window_pages, *affordable]))
        self._tightest = min(accounts, key=lambda own: own.pages_beside(half))
        self._fit = self._tightest.pages_beside(half)
        self._utmost = min(own.pages_beside(fewest) for own in accounts)

    def capacity(self) -> Capacity:
        options, (device, free, _) = self._options, self._tightest.room
        if self._fit < 1:
            raise ModelError(
                f"the weights leave {max(0, free) / 2**30:.1f} GiB free on {device}, which is too little for a "
                f"KV cache. Lower max_batch, or use a smaller model or fewer bits{_more_room(device)}"
            )
        for name in ("max_seq_len", "cache_tokens"):
            if pages_for(tokens := getattr(options, name) or 0) > self._utmost:
                fitting = self._utmost * PAGE
                raise InputError(f"{name}={tokens} does not fit in the memory of {device}; {fitting} tokens do", name)

        if options.cache_tokens:
            pages = pages_for(options.cache_tokens)
        else:
            pages = max(self._fit, pages_for(options.max_seq_len or 0))
        context = options.max_seq_len or min(self._natural, pages * PAGE)
        if pages_for(context) > pages:
            raise InputError(f"cache_tokens={options.cache_tokens} is less than max_seq_len={context}", "cache_tokens")
        if not options.cache_tokens:
            pages = min(pages, max(self._max_batch, 2) * pages_for(context))
            if (last := self._accounts[-1]).room.device.type == "cpu":
                modest = _CPU_CACHE_BYTES // (last.cost.page + last.cost.window_page)
                pages = max(pages_for(context), min(pages, modest, last.pages_beside(self._half_window_pages) // 2))
        sliding = [own for own in self._accounts if own.cost.window_page]
        affordable = [(own.left - pages * own.cost.page) // own.cost.window_page for own in sliding]
        return Capacity(
            context,
            self._max_batch,
            pages,
            *CHUNKS[self._device.type],
            short_context=short_context(self._config.rope.settings),
            window=self._window,
            window_pages=min(pages, self._most_window_pages, *affordable) if sliding else 0,
            snapshots=self._snapshots,
            drafts=self._drafts,
        )

    def warn_if_short(self, capacity: Capacity) -> None:
        if capacity.context < self._natural and not self._options.max_seq_len:
            message = "The context is %d tokens, not the model's %d: the KV cache has room for no more"
            log.warning(message, capacity.context, self._natural)
        if capacity.max_batch < self._options.max_batch:
            message = "%d requests run at once, not %d: there is no room for more states"
            log.warning(message, capacity.max_batch, self._options.max_batch)

    def spare_bytes(self) -> int:
        """What the adapters' pool could take on top, and leave the same context."""
        wanted = pages_for(max(self._options.max_seq_len or self._natural, self._options.cache_tokens or 0))

        def allowed_by(own: _Account) -> int:
            spare = max(0, own.pages_beside(self._half_window_pages) - wanted) * own.cost.page
            return spare * self._config.layers // len(own.room.parts[0].numbers)

        return min(map(allowed_by, self._accounts))

    def bytes_for_dense_weights(self, capacity: Capacity, stage: int = 0) -> int:
        """Half of what is left once every request of a full batch has room for the whole context.

        The other half stays free for whatever shares the card. An operator who sets `cache_tokens` keeps all of it.
        """
        if self._options.cache_tokens or capacity.max_batch < self._options.max_batch:
            return 0
        own = self._accounts[stage]
        pages = (own.left - capacity.window_pages * own.cost.window_page) // own.cost.page
        return (pages - capacity.pages) * own.cost.page // 2

    def _account(self, room: Room, pool_bytes: int) -> _Account:
        cost = _costs(room.parts, self._options.cache_bits, self._drafts, slides=self._window is not None)
        left = room.free - room.parts[0].share_of(pool_bytes) - RESERVED_PAGES * (cost.page + cost.window_page)
        return _Account(room, cost, left - sum(working_bytes(part, self._options, room.device) for part in room.parts))


def with_pool(
    rooms: Sequence[Room], natural: int, options: LoadOptions, needed: int, reserve: int
) -> tuple[MemoryPlan, int]:
    """A plan, and the bytes of the adapters' pool: those that it needs, and what the cache can spare of its reserve."""
    for device, free, parts in rooms:
        if options.lora_memory and parts[0].share_of(needed) > free:
            room = f"the weights leave {free // 2**20:,} MiB free on {device}"
            raise InputError(f"lora_memory={options.lora_memory} does not fit: {room}", "lora_memory")
    pool_bytes = needed + min(reserve, MemoryPlan(rooms, natural, options, needed).spare_bytes())
    return MemoryPlan(rooms, natural, options, pool_bytes), pool_bytes


def _more_room(device: torch.device) -> str:
    return ". With gpu_layers, some layers run on the CPU" if device.type == "cuda" else ""


def _window_pages(window: int, sequences: int, options: LoadOptions, device: torch.device) -> int:
    """For sequences that decode, and one step's new tokens."""
    return sequences * pages_while_decoding(window) + pages_for(max(CHUNKS[device.type][0], options.max_batch))


def _costs(parts: Sequence[Part], cache_bits: int, drafts: int, *, slides: bool) -> Footprint:
    """Only the first part's windows give back pages, if it `slides`. A draft model may lag, and so keeps all."""
    page = window_page = slot = 0
    for n, part in enumerate(parts):
        own = footprint(part.mixers, part.dtype, cache_bits, drafts)
        page, slot = page + own.page + _copy_bytes(part, cache_bits), slot + own.slot
        if slides and n == 0:
            window_page = own.window_page
        else:
            page += own.window_page
    return Footprint(max(1, page), window_page, slot)  # a stage of recurrent layers has no pages


def _copy_bytes(part: Part, cache_bits: int) -> int:
    """Prompt attention copies one layer's keys and values, and widens them, so a page costs more than it stores."""
    layers = {mixer for mixer in part.mixers if isinstance(mixer, AttentionConfig) and mixer.source is None}
    copies = [sum(sum(footprint([layer], part.dtype, bits)) for bits in {cache_bits, 16}) for layer in layers]
    return max(copies, default=0)
