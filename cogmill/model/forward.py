"""A model with its KV cache, its buffers and its graphs: rows in, hidden states and logits out."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from cogmill.engine.pages import pages_for
from cogmill.engine.scheduler import Capacity
from cogmill.kernels.backend import Backend
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.ops import Attention, Ops, Span
from cogmill.model import graphs
from cogmill.model.layers import Batch
from cogmill.model.model import Model
from cogmill.model.rope import Rope
from cogmill.model.rows import FREQUENCY_SET, POSITION, SLOT, TOKEN, DecodeInputs, Row, fields_on, lora_rows, padding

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
    ) -> None:
        """`rows` is the most that a decode step has. `tokens` is the size of the main model's vocabulary."""
        config = model.config
        self.model, self.backend, self.rope = model, backend, rope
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
        self._prompt_graphs: graphs.PromptGraphs | None = None
        if backend.capturable:
            self._prompt_fields = fields_on(backend.device, [self._padding] * graphs.PROMPT_SIZES[-1])
            # One set serves prompts with and without an adapter, since its kernels leave other rows alone.
            prefill = partial(self._short_prompts, adapted=model.adapters > 0)
            self._prompt_graphs = graphs.PromptGraphs(prefill, graphs.PROMPT_SIZES)
            self._warm_up_long_prompts()

    def prefill(self, rows: list[Row], spans: list[Span], adapted: bool) -> tuple[Tensor, Tensor]:
        """The rows' fields on the device, and their hidden states."""
        device, recorded = self.backend.device, self._prompt_graphs
        attention = self.backend.prefill_attention(spans, device)
        if recorded is None or len(rows) > recorded.sizes[-1]:
            fields = fields_on(device, rows)
            return fields, self._hidden(self.backend.prefill, attention, fields[TOKEN], fields, adapted)
        size = graphs.padded_size(recorded.sizes, len(rows))
        self._prompt_fields[:, :size] = fields_on(device, rows + [self._padding] * (size - len(rows)))
        return self._prompt_fields[:, : len(rows)], recorded(len(rows), attention)

    def decode(self, tokens: Tensor, fields: Tensor, adapted: bool) -> Tensor:
        """Logits, inside a function that was given to `step`."""
        attention = self.backend.decode_attention(fields[POSITION], self._inputs.table[: len(tokens)])
        return self.logits(self._hidden(self.backend.decode, attention, tokens, fields, adapted), fields, adapted)

    def logits(self, hidden: Tensor, fields: Tensor, adapted: bool) -> Tensor:
        logits, cap = (
            self.model.head(self.backend.head, hidden, lora_rows(fields, adapted)),
            self.model.config.logit_cap,
        )
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)

    def step(
        self, function: Callable[[Tensor, bool], Sequence[Tensor]], most_rows: int
    ) -> Callable[[list[Row], bool], Sequence[Tensor]]:
        """From a function of a decode step's fields to one of its rows, which replays a graph where there are any."""

        def on_inputs(size: int, adapted: bool) -> Sequence[Tensor]:
            return function(self._inputs.fields[:, :size], adapted)

        sizes: Sequence[int] = range(1, most_rows + 1)
        run: graphs.Decode = on_inputs
        if self.backend.capturable:
            self._inputs.upload([self._padding] * most_rows)
            sizes = graphs.batch_sizes(most_rows)
            run = graphs.DecodeGraphs(on_inputs, sizes, adapters=self.model.adapters > 0)

        def on_rows(rows: list[Row], adapted: bool) -> Sequence[Tensor]:
            size = graphs.padded_size(sizes, len(rows))
            self._inputs.upload(rows + [self._padding] * (size - len(rows)))
            return run(size, adapted)

        return on_rows

    def _short_prompts(self, size: int, attention: Attention, *, adapted: bool) -> Tensor:
        fields = self._prompt_fields[:, :size]
        return self._hidden(self.backend.prefill, attention, fields[TOKEN], fields, adapted)

    def _hidden(self, ops: Ops, attention: Attention, tokens: Tensor, fields: Tensor, adapted: bool) -> Tensor:
        if self._lacks_tokens:  # reading another in place of one of them spoils a few drafts, and no more
            tokens = tokens.clamp(max=self.model.config.vocabulary - 1)
        cos_sin = self.rope.cos_sin(fields[POSITION], fields[FREQUENCY_SET])
        local = self._local_rope.cos_sin(fields[POSITION], fields[FREQUENCY_SET]) if self._local_rope else None
        batch = Batch(ops, attention, tokens, cos_sin, fields[SLOT], lora_rows(fields, adapted), local)
        return self.model.forward(batch, self._caches)

    def _warm_up_long_prompts(self) -> None:
        """So that no request waits for their kernels to load."""
        spans = [Span(0, _LONG_PROMPT, [self.spare_page] * pages_for(_LONG_PROMPT))]
        for adapted in {False, self.model.adapters > 0}:
            self.prefill([padding(self.spare_page, at) for at in range(_LONG_PROMPT)], spans, adapted)
