"""What a model keeps between steps. Each layer's mixer declares its state, and here that gets memory and a size."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from cogmill.formats.config.mixers import MixerConfig, Pages, SharedPages, Slot
from cogmill.kernels.delta_net import DeltaState
from cogmill.kernels.kv_cache import PAGE, KVCache

State: TypeAlias = KVCache | DeltaState


class Counts(NamedTuple):
    pages: int
    window_pages: int  # for the layers with a window
    slots: int
    drafts: int  # that a slot has room for


class Footprint(NamedTuple):
    """The bytes that all layers together need for one of each."""

    page: int
    window_page: int
    slot: int


def allocate(
    mixers: Sequence[MixerConfig],
    counts: Counts,
    dtype: torch.dtype,
    device: torch.device,
    cache_bits: int,
    first: int = 0,
) -> list[State]:
    """One for each layer, from number `first` on. A layer that reads another's pages gets the very same object."""
    states: list[State] = []
    for mixer in mixers:
        match mixer.state:
            case Pages(kv_heads, head_dim, window):
                pages = counts.pages if window is None else counts.window_pages
                states.append(KVCache.allocate(pages, kv_heads, head_dim, dtype, device, cache_bits))
            case SharedPages(layer):
                states.append(states[layer - first])
            case Slot(shape):
                states.append(DeltaState.allocate(shape, counts.slots, counts.drafts, device))
    return states


def footprint(mixers: Sequence[MixerConfig], dtype: torch.dtype, cache_bits: int, drafts: int = 0) -> Footprint:
    page = window_page = slot = 0
    for mixer, count in Counter(mixers).items():
        if isinstance(mixer.state, SharedPages):
            continue
        (state,) = allocate([mixer], Counts(1, 1, 1, drafts), dtype, torch.device("meta"), cache_bits)
        if isinstance(state, DeltaState):
            slot += count * state.bytes_per_slot
        elif isinstance(mixer.state, Pages) and mixer.state.window is None:
            page += count * PAGE * state.bytes_per_token
        else:
            window_page += count * PAGE * state.bytes_per_token
    return Footprint(page, window_page, slot)
