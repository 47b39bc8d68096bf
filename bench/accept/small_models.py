"""Every format, family and feature, on models small enough to load in moments."""

import importlib.util
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import fixtures
from bench.accept.report import Run, require
from bench.fixtures import ANSWERS, HELLO, POCKET
from cogmill import LLM, Completion

_TOLERANCE = 0.01
_LORA = "lora-pirate"
_FEW_KERNELS: dict[str, Any] = {"max_batch": 1, "speculation": "off"}
_SAMPLED: dict[str, Any] = {"seed": 3, "temperature": 1, "min_new_tokens": 24, "max_new_tokens": 24, "logprobs": 2}


def formats(run: Run) -> None:
    for path in sorted((POCKET / "expected").iterdir()):
        run.report.check(path.stem, partial(_format_matches, run, path.stem))


def families(run: Run) -> None:
    if importlib.util.find_spec("transformers") is None:
        run.report.add("all", "not run", "transformers, which is their oracle, is not installed")
        return
    from bench.families import CASES, LLAMA_LIKE

    for case in LLAMA_LIKE | CASES:
        run.report.check(case, partial(_family_matches, run, case))


def features(run: Run) -> None:
    """Each of these must change nothing, so each is held to the answers of a plain model that runs one at a time."""
    model, words = POCKET / "gptq-4bit", fixtures.expected("gptq-4bit")[0]
    requests = [((words * 20)[n : n + length], _LORA if n % 2 else None) for n, length in enumerate((3, 40, 130, 400))]

    def load(**options: Any) -> LLM:
        return LLM(model, **{"device": run.device, "loras": {_LORA: POCKET / _LORA}, **options})

    with load(speculation="off") as llm:
        alone = [llm.generate(prompt, lora=lora, **_SAMPLED) for prompt, lora in requests]

    def replays(llm: LLM) -> str:
        streams = [llm.stream(prompt, lora=lora, **_SAMPLED) for prompt, lora in requests * 3]
        _require_same([stream.result() for stream in streams], alone * 3)
        _require_sound(llm)
        return f"{len(streams)} answers have the same tokens and log-probabilities"

    def together() -> str:
        with load(speculation="off") as llm:
            found = replays(llm)
            require(llm.stats.reused_tokens > 0, "no prefix was reused")
            return found

    def preempted() -> str:
        with load(cache_tokens=512) as llm:
            return replays(llm)

    def drafts(**options: Any) -> str:
        with load(speculation=3, **options) as llm:
            found = replays(llm)
            require(llm.stats.accepted_tokens > 0, "no draft was accepted")
            return found

    def late_adapter() -> str:
        with load(loras={}) as llm:
            llm.add_lora(_LORA, POCKET / _LORA)
            return replays(llm)

    def schema() -> str:
        rule = {"type": "object", "properties": {"n": {"enum": [4, 7]}}, "required": ["n"]}
        with load() as llm:
            text = llm.generate(HELLO, json_schema=rule, seed=0).text
        require(json.loads(text) in ({"n": 4}, {"n": 7}), f"it answered {text!r}")
        return f"it answered {text!r}"

    def small_cache() -> str:
        with load(cache_bits=8, **_FEW_KERNELS) as llm:
            return _answers_hello(llm)

    def two_cards() -> str:
        with load(gpu_split="4,4") as llm:
            return replays(llm)

    def card_and_cpu() -> str:
        with load(gpu_layers=1) as llm:
            ids, want = fixtures.expected("gptq-4bit", _LORA)
            return f"{_within_tolerance([fixtures.error(llm.logits(ids, _LORA), want)])}; {_answers_hello(llm)}"

    run.report.check("a batch, with shared prefixes", together)
    run.report.check("drafts from the text", drafts)
    run.report.check("an adapter that is added while serving", late_adapter)
    run.report.check("a schema", schema)
    run.report.check("a cache too small for the batch", preempted)
    run.report.check("a draft model", partial(drafts, draft_model=POCKET / "exl2-6.5bpw"))
    run.report.check("the 8-bit cache", small_cache)
    cards = torch.cuda.device_count() if run.device == "cuda" else 0
    for name, check, needed in (("a card with the CPU", card_and_cpu, 1), ("two cards", two_cards, 2)):
        if cards >= needed:
            run.report.check(name, check)
        else:
            run.report.add(name, "not run", f"it needs {needed} CUDA devices, and has {cards}")


def _format_matches(run: Run, name: str) -> str:
    with LLM(POCKET / name, loras={_LORA: POCKET / _LORA}, device=run.device, **_FEW_KERNELS) as llm:
        errors = []
        for lora in (None, _LORA):
            ids, want = fixtures.expected(name, lora)
            errors.append(fixtures.error(llm.logits(ids, lora), want))
        return f"{_within_tolerance(errors)}; {_answers_hello(llm)}"


def _family_matches(run: Run, case: str) -> str:
    from bench.families import write

    torch.manual_seed(0)
    folder = Path(run.work, "families", case)
    oracle, ids = write(folder, case), torch.randint(3, 640, (9,)).tolist()
    with LLM(folder, device=run.device, lora_memory=0, max_seq_len=64, **_FEW_KERNELS) as llm:
        prompt = llm.logits(ids)
        done = llm.generate(ids, temperature=0, min_new_tokens=4, max_new_tokens=4, logprobs=20)
        _require_sound(llm)
    with torch.no_grad():
        want = oracle(torch.tensor([ids + done.token_ids[:-1]])).logits[0]
    # The decode steps show only their likeliest tokens. With the oracle's normalizer added, those are logits again.
    tops = [step.top for step in done.logprobs or ()]
    steps, chosen = want[len(ids) - 1 :], torch.tensor([[other.id for other in top] for top in tops])
    decoded = torch.tensor([[other.logprob for other in top] for top in tops]) + steps.logsumexp(1, keepdim=True)
    return _within_tolerance(
        [fixtures.error(prompt, want[: len(ids)]), fixtures.error(decoded, steps.gather(1, chosen))]
    )


def _answers_hello(llm: LLM) -> str:
    text = llm.generate(HELLO, lora=_LORA, temperature=0, max_new_tokens=64).text
    require(text == ANSWERS[HELLO][_LORA], f"it answered {text!r}")
    _require_sound(llm)
    return "its greedy answer is the expected one"


def _within_tolerance(errors: list[float]) -> str:
    found = f"the logits are off transformers' by {' and '.join(f'{error:.2%}' for error in errors)}"
    require(all(error < _TOLERANCE for error in errors), found)
    return found


def _require_same(got: list[Completion], want: list[Completion]) -> None:
    differing = sum((a.token_ids, a.logprobs) != (b.token_ids, b.logprobs) for a, b in zip(got, want, strict=True))
    require(not differing, f"{differing} of {len(got)} answers differ from those that ran alone")


def _require_sound(llm: LLM) -> None:
    require(not llm.kernel_faults, f"it gave up {dict(llm.kernel_faults)}")
