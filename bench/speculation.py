"""What drafts gain, with real weights: random ones repeat themselves, and would flatter them."""

import time
from collections.abc import Sequence
from typing import Any

from bench.cases import Figures
from bench.prompts import PROMPTS
from cogmill import LLM, Completion

MODEL, DRAFT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTINGS: dict[str, Any] = {"max_new_tokens": 96, "seed": 0}
_CROWD, _CROWD_TOKENS = 32, 32


def tokens_a_step(model: str, draft_model: str | None, device: str) -> Figures:
    figures = {}
    with LLM(model, device=device, speculation=7, draft_model=draft_model, max_seq_len=1024) as llm:
        for kind in ["chat"] if draft_model else PROMPTS:
            answers = [_answer(llm, prompt)[0] for prompt in PROMPTS[kind]]
            name = f"tokens a step, 7 drafts from {'the draft model' if draft_model else 'lookup'}, {kind}"
            figures[name] = sum(done.completion_tokens for done in answers) / sum(done.steps for done in answers)
    return figures


def auto_against_off(model: str, device: str) -> Figures:
    """The two take turns, prompt by prompt. A rate is that of the tokens after the first."""
    edits, figures = [*PROMPTS["code edits"], *PROMPTS["spelling edits"]], Figures()
    with (
        LLM(model, device=device, speculation="off", max_seq_len=1024) as off,
        LLM(model, device=device, speculation="auto", max_seq_len=1024) as auto,
    ):
        for kind, prompts in (("edits", edits), ("chat", PROMPTS["chat"])):
            turns = [[_answer(llm, prompt) for llm in (off, auto)] for prompt in prompts]
            if any(plain != drafted for (plain, _), (drafted, _) in turns):
                raise RuntimeError("drafts changed an answer")
            figures |= _rates(kind, [[(done.completion_tokens - 1, took) for done, took in turn] for turn in turns])
        crowds = [[_crowd(llm) for llm in (off, auto)] for _ in range(2)]
    return figures | _rates(f"{_CROWD} streams", crowds)


def _answer(llm: LLM, prompt: str) -> tuple[Completion, float]:
    stream = llm.stream([{"role": "user", "content": prompt}], **_SETTINGS)
    while not stream.completion_tokens:
        stream.read(1)
    started = time.perf_counter()
    return stream.result(), time.perf_counter() - started


def _crowd(llm: LLM) -> tuple[int, float]:
    """From start to end, so with the steps in which the batch fills and empties."""
    prompts, started = [f"{n + 2} things that I like:" for n in range(_CROWD)], time.perf_counter()
    settings: dict[str, Any] = _SETTINGS | {"min_new_tokens": _CROWD_TOKENS, "max_new_tokens": _CROWD_TOKENS}
    return sum(done.completion_tokens for done in llm.batch(prompts, **settings)), time.perf_counter() - started


def _rates(kind: str, turns: Sequence[Sequence[tuple[int, float]]]) -> Figures:
    off, auto = (sum(n for n, _ in runs) / sum(took for _, took in runs) for runs in zip(*turns, strict=True))
    return {f"{kind}, off (tokens/s)": off, f"{kind}, auto (tokens/s)": auto, f"{kind}, auto over off": auto / off}
