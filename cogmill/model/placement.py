"""Which device runs which layers. It is decided from the headers, so `cogmill inspect` can say so with no card."""

import logging
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch

from cogmill import hardware
from cogmill.adapters import pack
from cogmill.errors import InputError, ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.config.mixers import SharedPages
from cogmill.formats.peft.adapter import Adapter
from cogmill.kernels.backend import sizing_backend
from cogmill.model import memory
from cogmill.model.layers.rope import natural_length
from cogmill.model.loading import bytes_by_layer
from cogmill.model.memory import Part, Room
from cogmill.options import LoadOptions

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
_USEFUL_CONTEXT = 8192  # tokens; with room for fewer, and with no `max_seq_len`, `auto` takes one more card
_STEPS = 1024  # into which the search divides the cache of one context
_MOST_CONTEXTS = 2**20


class Place(NamedTuple):
    """Where a stage runs. The first also has the embedding, the head, the sampler and any draft model."""

    device: torch.device
    numbers: range  # of its layers
    limit: int | None = None  # the bytes that `gpu_split` allows it

    def __str__(self) -> str:
        first, last = self.numbers[0], self.numbers[-1]
        return f"layer {first}" if first == last else f"layers {first} to {last}"


class Planner:
    def __init__(
        self, checkpoint: Checkpoint, draft: Checkpoint | None, adapters: Sequence[Adapter], options: LoadOptions
    ) -> None:
        self._checkpoint, self._draft, self._adapters, self._options = checkpoint, draft, adapters, options
        self._config = config = checkpoint.config
        self._context = options.max_seq_len or natural_length(config.rope.settings, options.rope_scale)
        self._running_totals: dict[str, list[int]] = {}  # of the weights before each layer, by kind of device
        # A layer that reads another's pages must be in the same stage.
        shared = [(own.state.layer, n) for n, own in enumerate(config.mixers) if isinstance(own.state, SharedPages)]
        self._cuts = [cut for cut in range(config.layers + 1) if not any(first < cut <= last for first, last in shared)]

    def places(self, device: torch.device) -> list[Place]:
        """`device` is the one that the options pick."""
        options, layers = self._options, self._config.layers
        _check_options(options, device)
        wanted = layers if options.gpu_layers is None else options.gpu_layers
        on_cards = 0 if device.type == "cpu" else max(cut for cut in self._cuts if cut <= wanted)
        if device.type == "cuda" and on_cards < min(wanted, layers):
            message = "%d layers run on the GPU, not gpu_layers=%d: later ones share their keys and values"
            log.warning(message, on_cards, wanted)
        rest = [Place(CPU, range(on_cards, layers))] if on_cards < layers else []
        if not on_cards:
            return rest
        if not options.gpu_split:
            return self._on_fewest_cards(on_cards, device) + rest
        limits = {torch.device("cuda", n): int(size * 2**30) for n, size in enumerate(options.gpu_split)}
        return [place._replace(limit=limits[place.device]) for place in self._spread(on_cards, limits)] + rest

    def weights(self, place: Place) -> int:
        """With those of the draft model, if it runs there."""
        kind = place.device.type
        if kind not in self._running_totals:
            sizes = self._bytes_by_layer(self._checkpoint, place.device)
            sizes[0] += sum(self._bytes_by_layer(self._draft, place.device)) if self._draft else 0
            self._running_totals[kind] = [0, *accumulate(sizes)]
        return self._running_totals[kind][place.numbers.stop] - self._running_totals[kind][place.numbers.start]

    def room(self, place: Place) -> Room:
        """What the place will have once its weights are loaded."""
        total = hardware.free_memory(place.device) if place.limit is None else place.limit
        return Room(place.device, total - self.weights(place), self.parts(place))

    @cached_property
    def _pool_bytes(self) -> int:
        share = pack.outline_share(self._config, sizing_backend(torch.device("cuda"), self._checkpoint.stored_dtype))
        return pack.pool_bytes(self._adapters, [share], self._options)[0]

    def _on_fewest_cards(self, layers: int, device: torch.device) -> list[Place]:
        """A card is asked for its memory only if it is needed, since asking takes some of it."""
        free, alone = {device: hardware.free_memory(device)}, Place(device, range(layers))
        others = range(1, torch.cuda.device_count()) if self._options.device == "auto" else ()
        useful = min(self._context, self._options.max_seq_len or _USEFUL_CONTEXT) / self._context
        for card in (torch.device("cuda", n) for n in others):
            if self._filled(layers, free, useful):
                break
            free[card] = hardware.free_memory(card)
        if len(free) == 1 and self.weights(alone) < free[device]:
            return [alone]
        return self._spread(layers, free)

    def _spread(self, layers: int, budgets: Mapping[torch.device, int]) -> list[Place]:
        """The placement that leaves room for the largest cache."""
        sizes = range(_STEPS * _MOST_CONTEXTS)
        too_large = bisect_left(sizes, True, key=lambda size: not self._filled(layers, budgets, size / _STEPS))
        if not too_large:
            raise ModelError(self._too_little(layers, budgets))
        return self._filled(layers, budgets, (too_large - 1) / _STEPS)

    def _filled(self, layers: int, budgets: Mapping[torch.device, int], contexts: float) -> list[Place]:
        """Each card in turn takes all the layers that it can, with so many contexts' cache. Empty if any is left."""
        places, start = list[Place](), 0
        for device, budget in budgets.items():
            if place := self._longest(device, budget, start, layers, contexts):
                places.append(place)
                start = place.numbers.stop
        return places if start == layers else []

    def _longest(self, device: torch.device, budget: int, start: int, stop: int, contexts: float) -> Place | None:
        candidates = [Place(device, range(start, cut)) for cut in self._cuts if start < cut <= stop]
        fitting = bisect_left(candidates, True, key=lambda place: self._needs(place, contexts) > budget)
        return candidates[fitting - 1] if fitting else None

    def _needs(self, place: Place, contexts: float) -> float:
        parts, options, device = self.parts(place), self._options, place.device
        states = sum(sum(memory.state_bytes(part, options, self._context, device)) for part in parts)
        working = sum(memory.working_bytes(part, options, device) for part in parts)
        return self.weights(place) + parts[0].share_of(self._pool_bytes) + working + contexts * states

    def _too_little(self, layers: int, budgets: Mapping[torch.device, int]) -> str:
        whole = Place(next(iter(budgets)), range(layers))
        weights = self.weights(whole)
        working = self._needs(whole, 0) - weights
        has = " and ".join(f"{budget / 2**30:.1f} GiB on {device}" for device, budget in budgets.items())
        source = "gpu_split allows" if self._options.gpu_split else "there is"
        contexts = min(1, _USEFUL_CONTEXT / self._context)
        most = next((cut for cut in reversed(self._cuts) if cut < layers and self._filled(cut, budgets, contexts)), 0)
        return (
            f"the model does not fit: {layers} layers need {weights / 2**30:.1f} GiB and a cache, a card needs up to "
            f"{working / 2**30:.1f} GiB of room to work, and {source} {has}. "
            f"With gpu_layers={most}, {'the other' if most else 'all'} layers run on the CPU, slowly"
        )

    def parts(self, place: Place) -> list[Part]:
        models = [(self._checkpoint, place.numbers)]
        if self._draft is not None and not place.numbers.start:
            models.append((self._draft, range(self._draft.config.layers)))
        return [Part(own.config, sizing_backend(place.device, own.stored_dtype).dtype, run) for own, run in models]

    @staticmethod
    def _bytes_by_layer(checkpoint: Checkpoint, device: torch.device) -> list[int]:
        return bytes_by_layer(checkpoint, sizing_backend(device, checkpoint.stored_dtype))


def _check_options(options: LoadOptions, device: torch.device) -> None:
    if device.type != "cuda":
        for name in ("gpu_split", "gpu_layers"):
            if value := getattr(options, name):
                raise InputError(f"{name}={value} cannot be had: the device is {device}", name)
    elif options.gpu_split and device.index:
        raise InputError(f"gpu_split begins at cuda:0, and device={options.device!r} names another card", "gpu_split")


def check_cards(options: LoadOptions, device: torch.device) -> None:
    """Loading needs the cards that a plan only assumes."""
    if device.type == "cuda" and (wanted := len(options.gpu_split or ())) > (count := torch.cuda.device_count()):
        raise InputError(f"gpu_split has {wanted} sizes, but torch sees {count} CUDA devices", "gpu_split")
