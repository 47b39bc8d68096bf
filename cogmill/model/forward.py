"""A model with its KV cache, its buffers and its graphs: rows in, hidden states and logits out."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from cogmill.engine.pages import pages_for
from cogmill.engine.scheduler import Capacity
from cogmill.kernels.backend import Backend
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.ops import Attention, LoraRows, Ops, Span
from cogmill.model import graphs
from cogmill.model.layers import Batch
from cogmill.model.model import Model
from cogmill.model.pool import LoraPool
from cogmill.model.rope import Rope
from cogmill.model.rows import FREQUENCY_SET, POSITION, SLOT, TOKEN, DecodeInputs, Row, fields_on, padding

_LONG_PROMPT = 512  # takes the dense product, which no graph holds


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
        self.model, self.backend, self.rope, self._pool = model, backend, rope, pool
        self._local_rope = config.local_rope and Rope(
            config.local_rope, config.rotary_dim, 0, None, None, backend.device
        )
        self._lacks_tokens = tokens > model.head.width  # only a draft model can
        self.spare_page = capacity.pages  # beyond the pool: padding rows and warm-up write here
        self._padding = padding(self.spare_page)
        shape = capacity.pages + 1, config.kv_heads, config.head_dim
        self._caches = [KVCache.allocate(*shape, backend.dtype, backend.device, cache_bits) for _ in model.layers]
        self.bytes_per_token = sum(cache.bytes_per_token for cache in self._caches)
        self._inputs = DecodeInputs(rows, pages_for(capacity.context), backend.device)
        self._prompt_graphs: dict[bool, graphs.PromptGraphs] = {}  # by whether they apply adapters
        if backend.capturable:
            self._prompt_fields = fields_on(backend.device, [self._padding] * graphs.PROMPT_SIZES[-1])
            self._prompt_graphs_for(model.adapters > 0)
            self._warm_up_long_prompts()

    def prefill(self, rows: list[Row], spans: list[Span], adapted: bool) -> Tensor:
        """The rows' hidden states."""
        device, recorded = self.backend.device, self._prompt_graphs_for(adapted)
        attention = self.backend.prefill_attention(spans, device)
        if recorded is None or len(rows) > recorded.sizes[-1]:
            fields = fields_on(device, rows)
            return self._hidden(self.backend.prefill, attention, fields[TOKEN], fields, adapted)
        size = graphs.padded_size(recorded.sizes, len(rows))
        self._prompt_fields[:, :size] = fields_on(device, rows + [self._padding] * (size - len(rows)))
        return recorded(len(rows), attention)

    def decode(self, tokens: Tensor, fields: Tensor, adapted: bool) -> Tensor:
        """Logits, inside a function that was given to `step`."""
        attention = self.backend.decode_attention(fields[POSITION], self._inputs.table[: len(tokens)])
        return self.logits(self._hidden(self.backend.decode, attention, tokens, fields, adapted), fields, adapted)

    def logits(self, hidden: Tensor, fields: Tensor, adapted: bool) -> Tensor:
        logits = self.model.head(self.backend.head, hidden, self._lora(fields, adapted))
        return logits if (cap := self.model.config.logit_cap) is None else logits.div_(cap).tanh_().mul_(cap)

    def step(
        self, function: Callable[[Tensor, bool], Sequence[Tensor]], most_rows: int
    ) -> Callable[[list[Row], bool], Sequence[Tensor]]:
        """From a function of a decode step's fields to one of its rows, which replays a graph where there are any.

        With no adapter at start, the graphs that apply adapters are recorded when the first one is used.
        """

        def on_inputs(size: int, adapted: bool) -> Sequence[Tensor]:
            return function(self._inputs.fields[:, :size], adapted)

        def record(adapted: bool) -> None:
            self._inputs.upload([self._padding] * most_rows)
            recorded.record(adapted)

        def on_rows(rows: list[Row], adapted: bool) -> Sequence[Tensor]:
            if (captured := self._captures(adapted)) and adapted not in recorded.kinds:
                record(adapted)
            size = graphs.padded_size(recorded.sizes, len(rows)) if captured else len(rows)
            self._inputs.upload(rows + [self._padding] * (size - len(rows)))
            return (recorded if captured else on_inputs)(size, adapted)

        recorded = graphs.DecodeGraphs(on_inputs, graphs.batch_sizes(most_rows))
        for adapted in (True, False) if self.model.adapters else (False,):
            if self._captures(adapted):
                record(adapted)
        return on_rows

    def _captures(self, adapted: bool) -> bool:
        return self.backend.capturable and (self.backend.captures_adapters or not adapted)

    def _prompt_graphs_for(self, adapted: bool) -> graphs.PromptGraphs | None:
        """A set for adapters serves the other prompts too, if they have none: its kernels leave their rows alone."""
        if not self._captures(adapted):
            return None
        if adapted not in self._prompt_graphs and True not in self._prompt_graphs:
            # Recording runs the step, and the last prompt's rows would write to pages that are no longer theirs.
            self._prompt_fields[:] = fields_on(self.backend.device, [self._padding] * graphs.PROMPT_SIZES[-1])
            prefill = partial(self._short_prompts, adapted=adapted)
            self._prompt_graphs[adapted] = graphs.PromptGraphs(prefill, graphs.PROMPT_SIZES)
        return self._prompt_graphs.get(adapted) or self._prompt_graphs[True]

    def _lora(self, fields: Tensor, adapted: bool) -> LoraRows | None:
        return self._pool.rows(fields) if adapted and self._pool is not None else None

    def _short_prompts(self, size: int, attention: Attention, *, adapted: bool) -> Tensor:
        fields = self._prompt_fields[:, :size]
        return self._hidden(self.backend.prefill, attention, fields[TOKEN], fields, adapted)

    def _hidden(self, ops: Ops, attention: Attention, tokens: Tensor, fields: Tensor, adapted: bool) -> Tensor:
        if self._lacks_tokens:  # reading another in place of one of them spoils a few drafts, and no more
            tokens = tokens.clamp(max=self.model.config.vocabulary - 1)
        cos_sin = self.rope.cos_sin(fields[POSITION], fields[FREQUENCY_SET])
        local = self._local_rope.cos_sin(fields[POSITION], fields[FREQUENCY_SET]) if self._local_rope else None
        batch = Batch(ops, attention, tokens, cos_sin, fields[SLOT], self._lora(fields, adapted), local)
        return self.model.forward(batch, self._caches)

    def _warm_up_long_prompts(self) -> None:
        """So that no request waits for their kernels to load."""
        spans = [Span(0, _LONG_PROMPT, [self.spare_page] * pages_for(_LONG_PROMPT))]
        for adapted in {False, self.model.adapters > 0}:
            self.prefill([padding(self.spare_page, at) for at in range(_LONG_PROMPT)], spans, adapted)
