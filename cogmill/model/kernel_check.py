"""At load, compile a model's kernels and compare each with its reference. A wrong answer is worse than a slow one."""

import contextlib
import hashlib
import logging
from pathlib import Path

import torch
import triton
from pydantic import TypeAdapter

from cogmill import kernels
from cogmill.engine.pages import pages_for
from cogmill.kernels.backend import Backend
from cogmill.kernels.comparison import Comparison, Verdict, with_references
from cogmill.kernels.kv_cache import PAGE, KVCache
from cogmill.kernels.ops import Attention, LoraRows, Ops, Span
from cogmill.kernels.triton.launch import compile_only
from cogmill.kernels.triton.matmul import DENSE_ROWS
from cogmill.model import adapters, graphs
from cogmill.model.layers import Batch
from cogmill.model.model import Model
from cogmill.model.runner import SCORED_ROWS
from cogmill.options import LoadOptions, cache_home
from cogmill.request import Params
from cogmill.sampling import Sampler, Sampling
from cogmill.sampling.sampler import MaskedRow
from cogmill.version import __version__

log = logging.getLogger(__name__)

_LONG_PROMPTS = (DENSE_ROWS - 1, DENSE_ROWS)  # past the graphs, on each side of the change to the dense product
_CONTEXT = 2200  # long enough for each part of decode attention to have a second page
_RANKS = (72, 8, 5, 16, 3)  # more adapters than a launch has programs for them
_SETTINGS = (  # one for each path through the sampler
    Params(),
    Params(temperature=0, repetition_penalty=1.15, presence_penalty=1, frequency_penalty=0.5),
    Params(temperature=1, top_k=0, repetition_penalty=1.5, repetition_range=2),
    Params(temperature=1, top_k=0, top_p=0.9, logit_bias={1: 3}),
    Params(temperature=2, top_k=50, top_p=0.8, min_p=0.05, repetition_penalty=1.15, min_new_tokens=2),
)
_VERDICT = TypeAdapter(Verdict)


def checked(model: Model, backend: Backend, options: LoadOptions, threads: int) -> tuple[Backend, Verdict]:
    """The backend, with the reference in place of each operation that fails."""
    with compile_only(threads):
        exercise(model, (survey := Comparison(backend, compare=False)).backend, options)
    path = cache_home() / "checks" / f"{_identity(backend, survey.calls)}.json"
    try:
        verdict = _VERDICT.validate_json(path.read_bytes())
    except (OSError, ValueError):
        exercise(model, (comparison := Comparison(backend, compare=True)).backend, options)
        if not (verdict := comparison.verdict).broken:  # a full disk or a missing compiler may be mended
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_VERDICT.dump_json(verdict))
    for name, fault in verdict.faults.items():
        log.warning("The kernel for %s fails on this card (%s). Plain PyTorch takes its place, slowly", name, fault)
    for name in verdict.unsteady:
        log.warning("On this card, %s rounds a row by the size of its batch, so a seed may not replay", name)
    return with_references(backend, list(verdict.faults)), verdict


def exercise(model: Model, backend: Backend, options: LoadOptions) -> None:
    """A step of every size that has kernels of its own, on random tokens. All layers share one small cache."""
    config, device, random = model.config, backend.device, torch.Generator().manual_seed(0)

    def integers(bound: int, *shape: int) -> torch.Tensor:
        return torch.randint(bound, shape, generator=random, dtype=torch.int32).to(device)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random).to(device)

    def forward(ops: Ops, attention: Attention, rows: int, adapted: bool) -> tuple[torch.Tensor, LoraRows | None]:
        slots, angles = torch.arange(rows, dtype=torch.int32, device=device), normal(rows, config.rotary_dim // 2)
        own, places = (slots + 1) % (model.adapters + 1), every_place[(slots + 1) % len(every_place)]
        lora = LoraRows(own, places, 1 + normal(rows) / 4, pool, adapters.MAX_RANK) if adapted else None
        cos_sin = torch.stack([angles.cos(), angles.sin()], 1)
        batch = Batch(ops, attention, integers(config.vocabulary, rows), cos_sin, slots, lora)
        return model.forward(batch, [cache] * config.layers), lora

    sizes = {size for most in (options.max_batch, options.verified_rows) if most for size in graphs.batch_sizes(most)}
    pages = pages_for(max(*_LONG_PROMPTS, *sizes))
    cache = KVCache.allocate(pages, config.kv_heads, config.head_dim, backend.dtype, device, options.cache_bits)
    cache.write(torch.arange(pages * PAGE, device=device), *normal(2, pages * PAGE, config.kv_heads, config.head_dim))
    widest = max(max(target.shape) for target in model.targets.values())
    pool, every_place = (each.to(device) for each in adapters.sample(model.sites, widest, backend.dtype, _RANKS))
    for adapted in sorted({False, options.lora_memory != 0}):  # adapters may come later
        for rows in sorted(sizes):
            attention = backend.decode_attention(integers(_CONTEXT, rows), integers(pages, rows, pages_for(_CONTEXT)))
            logits = model.head(backend.head, *forward(backend.decode, attention, rows, adapted))
        for rows in (*graphs.PROMPT_SIZES, *_LONG_PROMPTS):
            # A new prompt, and the rest of one whose first page is cached.
            own = [page % pages for page in range(pages + 1)]
            spans = [Span(0, rows // 2, own), Span(PAGE, PAGE + rows - rows // 2, own)]
            hidden, _ = forward(backend.prefill, backend.prefill_attention(spans, device), rows, adapted)
    for rows in graphs.batch_sizes(SCORED_ROWS):
        model.head(backend.head, hidden[:rows], None)

    _exercise_sampler(backend, 4 * normal(len(_SETTINGS), logits.shape[1]), model, drafts=options.verified_rows > 0)


def _exercise_sampler(backend: Backend, logits: torch.Tensor, model: Model, *, drafts: bool) -> None:
    def column(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=backend.device)

    count, vocabulary = len(_SETTINGS), model.config.vocabulary
    sampler, likeliest = Sampler(backend, count, model.head.width), logits[:, :vocabulary].topk(4).indices.tolist()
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


def _identity(backend: Backend, calls: set[str]) -> str:
    """Of everything that a verdict depends on."""
    card = torch.cuda.get_device_name(backend.device) if backend.device.type == "cuda" else "interpreter"
    facts = [card, backend.description, __version__, torch.__version__, triton.__version__, *sorted(calls)]
    sources = [path.read_text() for path in sorted(Path(kernels.__file__).parent.rglob("*.py"))]
    return hashlib.sha256(repr([facts, sources]).encode()).hexdigest()[:32]
