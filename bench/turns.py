"""Running the cases, with each engine in a process of its own."""

import importlib.util
import multiprocessing
import platform
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

from bench import cases, synthetic
from bench.engines import PEERS, Subject
from cogmill import ModelError, hardware
from cogmill.options import LoadOptions
from cogmill.sources.locate import locate_model

T = TypeVar("T")
GGUF_LAYOUT = "q4_k_m"  # for the shapes that are Llamas


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def apart(function: Callable[..., T], *values: Any) -> T:
    with process() as pool:
        return pool.submit(function, *values).result()


def random_subject(work: Path, shape: str, layout: str, device: str) -> Subject:
    """A random model with its adapters, which is written into `work` unless it is there."""
    folder = work / f"{shape}-{layout}"
    loras = {name: folder / name.lower().replace(" ", "-") for name in cases.ADAPTERS}
    if not all((path / "adapter_config.json").exists() for path in loras.values()):  # written last
        if layout == GGUF_LAYOUT:
            from bench.synthetic_gguf import write_model  # which needs the gguf package

            apart(write_model, folder, synthetic.SHAPES[shape])
        else:
            apart(synthetic.write_model, folder, synthetic.SHAPES[shape], layout)
        for name, modules in cases.ADAPTERS.items():
            synthetic.write_adapter(loras[name], folder, rank=64, modules=modules)
    return Subject(folder.name, locate_model(str(folder), LoadOptions()), device, loras)


def gguf_subject(work: Path, name: str, device: str) -> Subject:
    """With an adapter of rank 8, on all seven projections."""
    from bench import gguf_files  # which needs the gguf package

    path, lora = apart(gguf_files.gguf_file, work, name), work / f"smollm2-{name}-lora"
    subject = Subject(path.stem, locate_model(str(path), LoadOptions()), device, {"LoRA": lora})
    if not (lora / "adapter_config.json").exists():
        synthetic.write_adapter(lora, locate_model(gguf_files.FILES[name][0], LoadOptions()).folder, rank=8)
    return subject


def in_turns(
    names: list[str], subject: Subject, reference: list[list[float]], repeats: int, only: Sequence[str] = ()
) -> dict[str, cases.Figures]:
    """The engines take turns at each case, so that a machine whose speed drifts treats them alike.

    With `only`, a case runs if its name holds one of those texts.
    """
    results, pools = {}, {}
    with ExitStack() as stack:
        for name in names:
            pool = stack.enter_context(process())
            try:
                if name in PEERS and importlib.util.find_spec(PEERS[name][1]) is None:
                    raise ModelError("it is not installed")
                results[name], pools[name] = pool.submit(cases.load, name, subject, reference).result(), pool
            except ModelError as error:
                print(f"{subject.label}: {name} is left out, because {error}", file=sys.stderr)
        for case in cases.plan(subject.device):
            if only and not any(text in cases.name_of(case) for text in only):
                continue
            runs = [
                {name: pool.submit(cases.time_once, case, subject).result() for name, pool in pools.items()}
                for _ in range(repeats + 1)
            ][1:]
            for name in pools:
                results[name] |= {key: median(run[name][key] for run in runs) for key in runs[0][name]}
        if rate := results.get("cogmill", {}).get(cases.DECODES[subject.device][0].name):
            results["cogmill"] |= pools["cogmill"].submit(cases.memory, subject, rate).result()
    return results


def describe(device: str) -> str:
    if device == "cuda":
        return str(apart(torch.cuda.get_device_name))
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {hardware.cpu_threads()} cores"
