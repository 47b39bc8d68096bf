"""What many adapters cost: memory, the rate of a stream, and the wait for one that is not in the pool."""

import json
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from bench.cases import Figures
from bench.engines import prompt
from bench.synthetic import write_adapter
from cogmill import LLM
from cogmill.kernels.lora_layout import UNIT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MANY, _TOKENS = 200, 48


def memory(model: Path, device: str) -> Figures:
    """Thirty adapters of rank 8 and one of rank 128, all of which have been used."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [write_adapter(Path(scratch, str(n)), model, 8 if n else 128, seed=n) for n in range(31)]
        files = sum((folder / "adapter_model.safetensors").stat().st_size for folder in folders)
        with _load(model, device, lora_memory=2 * files // 2**20) as llm:
            llm.generate(prompt(16), max_new_tokens=2)
            before = psutil.Process().memory_info().rss
            for folder in folders:
                llm.add_lora(folder.name, folder)
                llm.generate(prompt(16), lora=folder.name, max_new_tokens=2)
            grown = psutil.Process().memory_info().rss - before
            assert llm._runtime.pool is not None
            pool = UNIT * sum(slot.size for slot in llm._runtime.pool.occupied)
    return {
        "31 adapters, files in 16 bits (MiB)": files / 2**20,
        "31 adapters, pool over files": pool / files,
        "31 adapters, growth of resident host memory over files": grown / files,
    }


def rates(model: Path, device: str, repeats: int) -> Figures:
    """Three engines take turns: with no adapter, with one, and with 200 that have all been used."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        _load(model, device) as none,
        _load(model, device) as one,
        _load(model, device) as many,
    ):
        one.add_lora("0", first := write_adapter(Path(scratch, "0"), model, 8))
        for n in range(_MANY):
            many.add_lora(str(n), _variant(first, n))
            many.generate(prompt(1), lora=str(n), max_new_tokens=1)
        cases = [(none, None), (many, None), (one, "0"), (many, "0")]
        runs = [[_rate(llm, lora) for llm, lora in cases] for _ in range(4 * repeats + 1)][1:]
        waits = [_first_token(many, str(n)) for n in range(1, 4 * repeats + 1) for _ in range(2)]
    return {
        "a stream with no adapter, none registered (tokens/s)": median(run[0] for run in runs),
        "a stream with an adapter of rank 8, one registered (tokens/s)": median(run[2] for run in runs),
        "a stream with no adapter, 200 registered over none": median(run[1] / run[0] for run in runs),
        "a stream with an adapter, 200 registered over one": median(run[3] / run[2] for run in runs),
        "first token, adapter in host memory (ms)": median(waits[::2]),
        "first token, adapter in the pool (ms)": median(waits[1::2]),
    }


def _load(model: Path, device: str, **options: Any) -> LLM:
    return LLM(model, device=device, max_seq_len=256, speculation="off", **options)


def _variant(first: Path, n: int) -> Path:
    """Another content, with no more on the disk than its config."""
    if n:
        config = json.loads((first / "adapter_config.json").read_text())
        shutil.copytree(
            first, folder := first.with_name(str(n)), copy_function=lambda old, new: Path(new).symlink_to(old)
        )
        (folder / "adapter_config.json").unlink()
        (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": config["r"] + n / _MANY}))
    return first.with_name(str(n))


def _rate(llm: LLM, lora: str | None) -> float:
    stream = llm.stream(prompt(16), lora=lora, min_new_tokens=_TOKENS + 1, max_new_tokens=_TOKENS + 1)
    stream.result()
    assert stream.times.first_token and stream.times.last_token
    return _TOKENS / (stream.times.last_token - stream.times.first_token)


def _first_token(llm: LLM, lora: str) -> float:
    started = time.perf_counter()
    llm.generate(prompt(16), lora=lora, max_new_tokens=1)
    return 1000 * (time.perf_counter() - started)
