"""A model with its KV cache and its buffers: rows in, hidden states and logits out."""

import copy
from typing import Self

import torch
from torch import Tensor

from cogmill.adapters.pool import LoraPool
from cogmill.engine.pages import pages_for
from cogmill.engine.scheduler import Capacity
from cogmill.kernels.backend import Backend
from cogmill.kernels.cpu.replay import Replays
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.ops import Attention, LoraRows, Ops, SiteKinds
from cogmill.kernels.tuning import Tuning
from cogmill.kernels.variants import retuned
from cogmill.model import graphs
from cogmill.model.layers import Batch
from cogmill.model.memory import EXTRA_PAGES
from cogmill.model.model import Model
from cogmill.model.rope import Rope
from cogmill.model.rows import (
    ADAPTER,
    FREQUENCY_SET,
    LORA_PLACE,
    LORA_SCALE,
    POSITION,
    SLOT,
    TOKEN,
    DecodeInputs,
    padding,
)


class Forward:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        rope: Rope,
        capacity: Capacity,
        rows: int,
        tokens: int,
        cache_bits: int = 16,
        pool: LoraPool | None = None,
    ) -> None:
        """`rows` is the most that a decode step has. `tokens` is the size of the main model's vocabulary."""
        config = model.config
        self.model, self.backend, self.rope, self.capacity, self._pool = model, backend, rope, capacity, pool
        self._local_rope = config.local_rope and Rope(
            config.local_rope, config.rotary_dim, 0, None, None, backend.device
        )
        self._lacks_tokens = tokens > model.head.width  # only a draft model can
        # No request gets these two. Padding rows write to the first, and the check of the steps has the second.
        self.spare_page, self.probe_page = range(capacity.pages, capacity.pages + EXTRA_PAGES)
        shape = capacity.pages + EXTRA_PAGES, config.kv_heads, config.head_dim
        self._caches = [KVCache.allocate(*shape, backend.dtype, backend.device, cache_bits) for _ in model.layers]
        self.bytes_per_token = sum(cache.bytes_per_token for cache in self._caches)
        self._inputs = DecodeInputs(rows, pages_for(capacity.context), backend.device)

    def retuned(self, tuning: Tuning) -> Self:
        """A copy with other launch settings, which shares the weights and the cache."""
        other = copy.copy(self)
        other.backend = retuned(self.backend, tuning)
        return other

    def prompts(self) -> graphs.PromptGraphs:
        """A function from a step of prompts to its hidden states."""
        return graphs.PromptGraphs(self._prefill, self.backend, padding(self.spare_page))

    def step(self, function: graphs.Decode, most_rows: int) -> graphs.DecodeGraphs:
        """From a function of a decode step's fields to one of its rows."""
        if self.backend.replays_in_c:
            function = Replays(function)
        return graphs.DecodeGraphs(function, self._inputs, padding(self.spare_page), most_rows)

    def decode(self, tokens: Tensor, fields: Tensor, kinds: SiteKinds | None) -> Tensor:
        """Logits, inside a function that was given to `step`. Adapters apply at `kinds` of site, if that is given."""
        attention = self.backend.decode_attention(fields[POSITION], self._inputs.table[: len(tokens)])
        return self.logits(self._hidden(self.backend.decode, attention, tokens, fields, kinds), fields, kinds)

    def logits(self, hidden: Tensor, fields: Tensor, kinds: SiteKinds | None) -> Tensor:
        logits = self.model.head(self.backend.head, hidden, self._lora(fields, kinds))
        return logits if (cap := self.model.config.logit_cap) is None else logits.div_(cap).tanh_().mul_(cap)

    def clear(self, pages: range) -> None:
        for cache in self._caches:
            cache.clear(pages)

    def _prefill(self, fields: Tensor, attention: Attention, kinds: SiteKinds | None) -> Tensor:
        return self._hidden(self.backend.prefill, attention, fields[TOKEN], fields, kinds)

    def _lora(self, fields: Tensor, kinds: SiteKinds | None) -> LoraRows | None:
        if kinds is None or self._pool is None:
            return None
        return self._pool.rows(fields[ADAPTER], fields[LORA_PLACE], fields[LORA_SCALE].view(torch.float32), kinds)

    def _hidden(
        self, ops: Ops, attention: Attention, tokens: Tensor, fields: Tensor, kinds: SiteKinds | None
    ) -> Tensor:
        if self._lacks_tokens:  # reading another in place of one of them spoils a few drafts, and no more
            tokens = tokens.clamp(max=self.model.config.vocabulary - 1)
        cos_sin = self.rope.cos_sin(fields[POSITION], fields[FREQUENCY_SET])
        local = self._local_rope.cos_sin(fields[POSITION], fields[FREQUENCY_SET]) if self._local_rope else None
        batch = Batch(ops, attention, tokens, cos_sin, fields[SLOT], self._lora(fields, kinds), local)
        return self.model.forward(batch, self._caches)
