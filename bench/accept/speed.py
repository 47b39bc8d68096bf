"""A full-size random model on a card, or a toy on a CPU: the checks at start, and the figures beside their targets."""

import importlib.util
import logging
import logging.handlers
import os
import shutil
import subprocess
import sys
import time
from statistics import median

import torch

from bench import cases, report
from bench.accept.report import Run, require
from bench.engines import PEERS, Cogmill, Subject, peers_for
from bench.turns import GGUF_LAYOUT, apart, in_turns, random_subject

_REPEATS = 3
_LARGE_BYTES = 44 * 2**30  # of the 70B and its adapters, with room for a cache
_SHARE = "with a rank-64 LoRA, share of the rate without"
_FIRST_START = "first start with an empty kernel cache (s)"
# What an H100 should reach, and the goal beyond that.
_TARGETS: dict[str, dict[str, tuple[float, float]]] = {
    "7b-gptq": {
        "one stream, context 128-384 (tokens/s)": (520, 650),
        "one stream, context 3800-3864 (tokens/s)": (380, 440),
        "32 streams, context 128-192 (tokens/s)": (8500, 10000),
        _SHARE: (0.85, 0.9),
        "first token, prompt 128 (ms)": (8, 6),
        "first token, prompt 2048 (ms)": (60, 50),
        _FIRST_START: (20, 10),
    },
    "70b-gptq": {"one stream, context 128-384, LoRA (tokens/s)": (50, 65)},
}
# Further models: the shape on a card, the toy that stands for it on a CPU, and the layout.
_OTHERS = [
    ("7b", "toy", GGUF_LAYOUT),
    ("7b", "toy", "nvfp4"),
    ("qwen3.5-9b", "toy-qwen3.5", "gptq"),
    ("gpt-oss-20b", "toy-gpt-oss", "mxfp4"),
]


def first_start(run: Run) -> None:
    subject, warnings = _main_subject(run), logging.handlers.BufferingHandler(100)
    os.environ["XDG_CACHE_HOME"] = str(run.work / "cache")  # so that no earlier verdict is found
    warnings.setLevel(logging.WARNING)
    logging.getLogger("cogmill.model.checks").addHandler(warnings)

    def starts() -> str:
        started = time.perf_counter()
        with (engine := Cogmill(subject, speculation="auto")).llm:
            engine.first_token(1)
            _add(run, subject, {_FIRST_START: time.perf_counter() - started})
        require(not warnings.buffer, " ".join(record.getMessage() for record in warnings.buffer))
        return "nothing was given up" if run.device == "cuda" else "it loads and answers; a CPU has no checks at start"

    run.report.check(f"{subject.label} starts", starts)


def table(run: Run) -> None:
    _measure(run, _main_subject(run))


def large_model(run: Run) -> None:
    if run.device != "cuda" or apart(_free_on_card) < _LARGE_BYTES:
        run.report.add("70b", "not run", f"it needs {_LARGE_BYTES // 2**30} GiB on a card")
    elif shutil.disk_usage(run.work).free < _LARGE_BYTES:
        run.report.add("70b", "not run", f"it needs {_LARGE_BYTES // 2**30} GiB of disk under TMPDIR")
    else:
        subject = random_subject(run.work, "70b", "gptq", run.device)
        _measure(run, subject, [case for case in cases.DECODES["cuda"] if (case.streams, case.context) == (1, 128)], 1)


def other_models(run: Run) -> None:
    """One stream of each, in a process of its own. Its files are deleted before the next is written."""
    for large, toy, layout in _OTHERS:
        shape = large if run.device == "cuda" else toy
        if layout == GGUF_LAYOUT and importlib.util.find_spec("gguf") is None:
            run.report.add(f"{shape}-{layout}", "not run", "the gguf package, which writes it, is not installed")
            continue
        subject, case = random_subject(run.work, shape, layout, run.device), cases.DECODES[run.device][0].name
        rate = in_turns(["cogmill"], subject, [], 1, [case])["cogmill"][case]
        beside = f" (an H100 should reach {report.RATES[shape]})" if shape in report.RATES else ""
        run.report.add(f"{subject.label}: {case}", "measured", f"{rate:.4g}{beside}")
        shutil.rmtree(subject.files.folder)


def two_cards(run: Run) -> None:
    """What a split costs. The 70B must fit on one card for that, so smaller cards take the 7B."""
    if run.device != "cuda" or torch.cuda.device_count() < 2:
        run.report.add("all", "not run", "it needs two cards")
        return
    free, case = apart(_free_on_card), cases.DECODES["cuda"][0]
    fits = min(free, shutil.disk_usage(run.work).free) >= _LARGE_BYTES
    subject = random_subject(run.work, "70b" if fits else "7b", "gptq", run.device)
    one, two = (apart(_split_rate, subject, case, [free / 2**30] * cards) for cards in (1, 2))
    found = f"{two / one:.2f} of {one:.4g} tokens/s (a 70B should keep 0.9)"
    run.report.add(f"{subject.label}: one stream on two cards, over one", "measured", found)


def _split_rate(subject: Subject, case: cases.Decode, split: list[float]) -> float:
    engine = Cogmill(subject, gpu_split=split)
    return max(engine.decode(case.streams, case.context, case.steps, None) for _ in range(2))


def peers(run: Run) -> None:
    subject = _main_subject(run)
    installed = [name for name in peers_for(subject) if importlib.util.find_spec(PEERS[name][1])]
    if not installed:
        run.report.add(", ".join(peers_for(subject)), "not run", "not installed")
        return
    reference = apart(cases.reference_logits, subject)
    for name in installed:
        for figure, value in in_turns([name], subject, reference, 1).get(name, {}).items():
            run.report.add(f"{subject.label} in {name}: {figure}", "measured", f"{value:.4g}")


def after_tuning(run: Run) -> None:
    subject = _main_subject(run)
    os.environ["XDG_CACHE_HOME"] = str(run.work / "tuned")
    flags = ["--model", str(subject.path), "--loras", str(subject.loras["LoRA"]), "--device", run.device]
    subprocess.run([sys.executable, "-m", "cogmill", "warm", "--tune", *flags], check=True)
    _measure(run, subject)


def _main_subject(run: Run) -> Subject:
    """Its kernels are compiled into a cache that is empty until its first start."""
    os.environ["TRITON_CACHE_DIR"] = str(run.work / "triton")
    return random_subject(run.work, "7b" if run.device == "cuda" else "toy", "gptq", run.device)


def _measure(run: Run, subject: Subject, decodes: list[cases.Decode] | None = None, repeats: int = _REPEATS) -> None:
    """Each figure is reported as it comes. Without `decodes`, those are all the cases, and the prompts too."""
    _add(run, subject, figures := cases.load("cogmill", subject, []))
    for case in decodes or cases.plan(run.device):
        runs = [cases.time_once(case, subject) for _ in range(1 + repeats)][1:]
        _add(run, subject, found := {name: median(each[name] for each in runs) for name in runs[0]})
        figures |= found
    plain = cases.DECODES[run.device][0]
    with_lora = cases.Decode(plain.streams, plain.context, plain.steps, "LoRA")
    _add(run, subject, {_SHARE: figures[with_lora.name] / figures[plain.name]})


def _add(run: Run, subject: Subject, figures: cases.Figures) -> None:
    for name, value in figures.items():
        target = _TARGETS.get(subject.label, {}).get(name)
        beside = f" (an H100 should reach {target[0]:g}, and the goal is {target[1]:g})" if target else ""
        run.report.add(f"{subject.label}: {name}", "measured", f"{value:.4g}{beside}")


def _free_on_card() -> int:
    return torch.cuda.mem_get_info()[0]
