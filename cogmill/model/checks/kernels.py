"""Compiling a stage's kernels, and comparing them with their references: one by one, and then a few layers together."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cogmill import hardware
from cogmill.adapters import pack
from cogmill.engine.pages import pages_for
from cogmill.engine.sampler import MaskedRow, Sampler
from cogmill.engine.sampling import Sampling
from cogmill.formats.config.mixers import MixerConfig, SharedPages
from cogmill.formats.config.rope import Rotary
from cogmill.kernels.backend import Backend
from cogmill.kernels.comparison import TOLERANCE, Comparison, Verdict, row_distances
from cogmill.kernels.delta_net import DeltaRows
from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.ops import Attention, LoraRows, Ops, Span
from cogmill.kernels.triton.launch import compile_only
from cogmill.kernels.tuning import Tuning
from cogmill.kernels.variants import operations_of, retuned, with_references
from cogmill.model import graphs, memory, state
from cogmill.model.checks import verdicts
from cogmill.model.layers.batch import Batch, Placement
from cogmill.model.runner import SCORED_ROWS
from cogmill.model.stage import Stage
from cogmill.options import LoadOptions
from cogmill.params import Params

LAYERS, LAYER_ROWS = 2, 8  # of the check of whole layers
CONTEXT = 2200  # long enough for each part of decode attention to have a second page
_DELTA_ROWS = 24  # of a sequence, which is more than a ring holds. The reference is slow.
_RANKS = (72, 8, 5, 16, 3)  # more adapters than a launch has programs for them
_SETTINGS = (  # one for each path through the sampler
    Params(),
    Params(temperature=0, repetition_penalty=1.15, presence_penalty=1, frequency_penalty=0.5),
    Params(temperature=1, top_k=0, repetition_penalty=1.5, repetition_range=2),
    Params(temperature=1, top_k=0, top_p=0.9, logit_bias={1: 3}),
    Params(temperature=2, top_k=50, top_p=0.8, min_p=0.05, repetition_penalty=1.15, min_new_tokens=2),
)


def checked(stage: Stage, backend: Backend, options: LoadOptions, drafts: int) -> tuple[Backend, Verdict]:
    """The backend, with the reference in place of each operation that fails. `drafts` is the most for a sequence."""

    def compiled(tuning: Tuning) -> set[str]:
        with compile_only(hardware.cpu_threads()):
            exercise(stage, (survey := Comparison(retuned(backend, tuning), compare=False)).backend, options, drafts)
        return survey.calls

    def attempt(tuning: Tuning) -> tuple[None, Verdict]:
        if tuning != backend.tuning:
            compiled(tuning)
        subject = retuned(backend, tuning)
        exercise(stage, (comparison := Comparison(subject, compare=True)).backend, options, drafts)
        mended = with_references(subject, comparison.verdict.faults)
        return None, comparison.verdict | _compare_layers(stage, mended, options.cache_bits)

    remembered = verdicts.Remembered(backend, sorted(compiled(backend.tuning)))
    if (verdict := remembered.read()) is None:
        _, verdict = verdicts.with_fallbacks(attempt, backend.tuning)
        remembered.write(verdict)
    operations = operations_of(backend)
    failed = list(operations) if "layers" in verdict.faults else [name for name in verdict.faults if name in operations]
    return with_references(retuned(backend, verdicts.weakened(backend.tuning, verdict.faults)), failed), verdict


def _compare_layers(stage: Stage, backend: Backend, cache_bits: int) -> Verdict:
    """Kernels that are right one by one may still misread each other's results.

    That spoils most rows, so the median row counts. A single one may differ by chance, where rounding tips a router or
    a large score.
    """
    device, count = backend.device, min(LAYERS, len(stage.layers))
    few, mixers = replace(stage, layers=stage.layers[:count]), [stage.config.mixers[n] for n in stage.numbers[:count]]
    positions = torch.arange(2 * LAYER_ROWS, dtype=torch.int32, device=device).view(2, -1)
    zeros = torch.zeros_like(positions[0])

    def prompt_and_step(own: Backend) -> list[Tensor]:
        states = state.allocate(mixers, state.Counts(1, 1, 1, 0), own.dtype, device, cache_bits, stage.numbers.start)
        for each in states:
            each.clear(range(1))
        prompt = own.prefill_attention([Span(0, LAYER_ROWS, [0])], device)
        step = own.decode_attention(positions[1], positions.new_zeros(LAYER_ROWS, 1))
        random = torch.Generator().manual_seed(0)
        return [
            _forward(few, _batch(stage, ops, attention, at, DeltaRows(zeros, at, zeros), random), states, random)
            for ops, attention, at in [(own.prefill, prompt, positions[0]), (own.decode, step, positions[1])]
        ]

    pairs = zip(
        prompt_and_step(backend), prompt_and_step(with_references(backend, operations_of(backend))), strict=True
    )
    distance = max(float(row_distances(got, want).median()) for got, want in pairs)
    if distance > TOLERANCE[backend.dtype]:
        return Verdict(wrong={"layers": f"the output of the first {len(few.layers)} is off by {distance:.1%}"})
    return Verdict()


def _forward(stage: Stage, batch: Batch, states: Sequence[state.State], random: torch.Generator) -> Tensor:
    """A later stage gets a faint random stream, so that what comes out is mostly its own work."""
    if not stage.numbers.start:
        return stage.forward(batch, states)
    stream = torch.randn(len(batch.tokens), stage.stream_width, generator=random) / 64
    return stage.forward(batch, states, stream.to(batch.tokens.device))


def _batch(
    stage: Stage, ops: Ops, attention: Attention, slots: Tensor, delta_rows: DeltaRows, random: torch.Generator
) -> Batch:
    """Random tokens, rotated by random angles."""
    config, rows, device = stage.config, len(slots), slots.device

    def placement(rope: Rotary) -> Placement:
        angles = torch.randn(rows, rope.size // 2, generator=random).to(device)
        return Placement(torch.stack([angles.cos(), angles.sin()], 1), slots)

    tokens = torch.randint(config.vocabulary, [rows], generator=random, dtype=torch.int32).to(device)
    scales = 1 + torch.rand(rows, generator=random).to(device) if config.rope.settings.llama_4_scaling_beta else None
    full, windowed = placement(config.rope), placement(config.local_rope or config.rope)
    return Batch(ops, attention, tokens, full, windowed, delta_rows, query_scales=scales)


def _delta_rows(rows: int, drafts: int, device: torch.device) -> DeltaRows:
    """A sequence that goes on after accepted drafts and ends in new ones, then a new sequence, and then padding."""
    first, second = min(_DELTA_ROWS, -(-rows // 2)), min(_DELTA_ROWS, rows // 2)
    own_drafts, rest = min(drafts, first - 1), rows - first - second
    columns = (
        [1] * first + [0] * second + [-1] * rest,
        [*range(PAGE + drafts, PAGE + drafts + first), *range(second), *[0] * rest],
        [*[0] * (first - own_drafts), *range(1, own_drafts + 1), *[0] * (second + rest)],
    )
    return DeltaRows(*(torch.tensor(column, dtype=torch.int32, device=device) for column in columns))


def prompt_sizes(tuning: Tuning) -> list[int]:
    """Those of the graphs, one on each side of the change to the dense product, and the longest."""
    return [*graphs.PROMPT_SIZES, tuning.dense_rows - 1, tuning.dense_rows, memory.CHUNKS["cuda"][0]]


def exercise(stage: Stage, backend: Backend, options: LoadOptions, drafts: int) -> None:
    """A step of every size that has kernels of its own, on random tokens. Layers of a kind share one small state."""
    config, device, random = stage.config, backend.device, torch.Generator().manual_seed(0)

    def integers(bound: int, *shape: int) -> torch.Tensor:
        return torch.randint(bound, shape, generator=random, dtype=torch.int32).to(device)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random).to(device)

    def forward(ops: Ops, attention: Attention, rows: int, adapted: bool) -> tuple[torch.Tensor, LoraRows | None]:
        slots = torch.arange(rows, dtype=torch.int32, device=device)
        own, places = (slots + 1) % (stage.adapters + 1), every_place[(slots + 1) % len(every_place)]
        lora = LoraRows(own, places, 1 + normal(rows) / 4, pool, pack.MAX_RANK) if adapted else None
        batch = _batch(stage, ops, attention, slots, _delta_rows(rows, drafts, device), random)
        return _forward(stage, replace(batch, lora=lora), states, random), lora

    def random_state(mixer: MixerConfig) -> state.State:
        (own,) = state.allocate(
            [mixer], state.Counts(pages, pages, 2, drafts), backend.dtype, device, options.cache_bits
        )
        if isinstance(own, KVCache):
            own.write(torch.arange(pages * PAGE, device=device), *normal(2, pages * PAGE, own.kv_heads, own.head_dim))
        else:
            for tensor in (own.matrices, own.inputs, own.prepared):
                tensor.copy_(normal(*tensor.shape) / 16)
            own.lengths.fill_(PAGE)
        return own

    sizes = {size for most in (options.max_batch, options.verified_rows) if most for size in graphs.batch_sizes(most)}
    pages = pages_for(max(*prompt_sizes(backend.tuning), *sizes))
    mixers = [config.mixers[n] for n in stage.numbers]
    owners = [config.mixers[own.state.layer] if isinstance(own.state, SharedPages) else own for own in mixers]
    by_kind = {mixer: random_state(mixer) for mixer in dict.fromkeys(owners)}
    states = [by_kind[mixer] for mixer in owners]
    pool, every_place = (each.to(device) for each in pack.sample(stage.targets.values(), backend.dtype, _RANKS))
    for adapted in sorted({False, options.lora_memory != 0}):  # adapters may come later
        for rows in sorted(sizes):
            attention = backend.decode_attention(integers(CONTEXT, rows), integers(pages, rows, pages_for(CONTEXT)))
            hidden, lora = forward(backend.decode, attention, rows, adapted)
            if stage.ends is not None:
                logits = stage.logits(backend.decode, backend.head, hidden, lora)
        for rows in prompt_sizes(backend.tuning):
            # A new prompt, and the rest of one whose first page is cached.
            own = [page % pages for page in range(pages + 1)]
            spans = [Span(0, rows // 2, own), Span(PAGE, PAGE + rows - rows // 2, own)]
            hidden, lora = forward(backend.prefill, backend.prefill_attention(spans, device), rows, adapted)
        if stage.ends is not None and stage.handover is not None:  # its last norm runs only with the head
            stage.ends.norm.apply(backend.prefill, lora, normal(rows, config.hidden), None)
    if stage.ends is None:
        return
    for rows in graphs.batch_sizes(SCORED_ROWS):
        stage.logits(backend.prefill, backend.head, hidden[:rows], None)
    _exercise_sampler(backend, 4 * normal(len(_SETTINGS), logits.shape[1]), stage, drafts=drafts > 0)


def _exercise_sampler(backend: Backend, logits: torch.Tensor, stage: Stage, *, drafts: bool) -> None:
    def column(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=backend.device)

    count, vocabulary = len(_SETTINGS), stage.config.vocabulary
    sampler, likeliest = Sampler(backend, count, stage.head.width), logits[:, :vocabulary].topk(4).indices.tolist()
    for seq_id, (params, tokens) in enumerate(zip(_SETTINGS, likeliest, strict=True)):
        sampler.assign(seq_id, Sampling(params, seq_id, tokens[:1], vocabulary), tokens, 3)
    sampler.draw_and_commit(logits, column(*range(count)), column(*[4] * count))
    if drafts:  # the greedy sequence's first draft is accepted, and its second is not
        seq_ids, depths = column(1, 1, 1, 0, 0), column(0, 1, 2, 0, 1)
        logits[:3, :3] = 100.0
        sampler.set_drafts(seq_ids, depths, column(0, 0, 0, 0, likeliest[4][0]))
        sampler.commit(sampler.draw(logits, seq_ids, 5 + depths, depths), seq_ids, 5 + depths, depths)
    random = torch.Generator().manual_seed(0)
    mask = torch.randint(-(2**31), 2**31, (vocabulary // 32,), generator=random, dtype=torch.int32).numpy()
    sampler.draw_masked(logits, [MaskedRow(n, n, 9, 0, mask) for n in range(count)])
