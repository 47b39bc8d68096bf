"""What is measured. Each engine gets a process of its own, so that engines share no threads or memory."""

import statistics
import tempfile
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from bench import cog_client
from bench.engines import CONTEXT, PEERS, Cogmill, Engine, Subject, prompt
from bench.report import BANDWIDTH
from cogmill.kernels.cpu import library
from cogmill.model.layers.experts import Mixture
from cogmill.model.layers.layer import FeedForward

Figures = dict[str, float]

# The median row's relative distance. The peers round to 16 bits at every step, and llama.cpp to 8. A misread file is
# off by 0.25 or more.
AGREEMENT, LLAMA_CPP_AGREEMENT = 0.05, 0.15
_loaded: list[Engine] = []
_PROBE = [1, *range(300, 339)]


@dataclass(frozen=True)
class Decode:
    streams: int
    context: int
    steps: int
    lora: str | None = None  # one of ADAPTERS

    @property
    def name(self) -> str:
        streams = "one stream" if self.streams == 1 else f"{self.streams} streams"
        adapter = f", {self.lora}" if self.lora else ""
        return f"{streams}, context {self.context}-{self.context + self.steps}{adapter} (tokens/s)"


ADAPTERS = {"LoRA": ("_proj",), "LoRA on q and v": ("q_proj", "v_proj")}  # of rank 64, and their modules
DECODES = {
    "cuda": [
        *(Decode(1, 128, 256), Decode(1, 3800, 64), Decode(32, 128, 64)),
        *(Decode(1, 128, 256, lora) for lora in ADAPTERS),
    ],
    "cpu": [
        *(Decode(1, 16, 64), Decode(8, 16, 32), Decode(1, 2000, 16)),
        *(Decode(1, 16, 64, lora) for lora in ADAPTERS),
    ],
}
PROMPTS = {"cuda": (128, 2048), "cpu": (256,)}


def plan(device: str) -> list[Decode | int]:
    """The decodes, and the lengths of the prompts."""
    return [*DECODES[device], *PROMPTS[device]]


def name_of(case: Decode | int) -> str:
    return case.name if isinstance(case, Decode) else f"first token, prompt {case} (ms)"


def reference_logits(subject: Subject) -> list[list[float]]:
    """This is also the first start, which compiles the kernels."""
    return Cogmill(subject).logits(_PROBE).tolist()


def load(name: str, subject: Subject, reference: list[list[float]]) -> Figures:
    """Keep an engine in this process. A peer whose logits differ from `reference` is not timed."""
    started, resident = time.perf_counter(), psutil.Process().memory_info().rss
    _loaded[:] = [(Cogmill if name == "cogmill" else PEERS[name][0])(subject)]
    if name == "cogmill":
        _loaded[0].first_token(1)
        figures = {"second start, after imports (s)": time.perf_counter() - started}
        if subject.device == "cpu":  # the cache takes no memory until it is written
            figures["resident memory over the file"] = (psutil.Process().memory_info().rss - resident) / subject.bytes
        return figures
    with torch.inference_mode():
        theirs = _loaded[0].logits(_PROBE)
    difference = float(((torch.tensor(reference) - theirs).norm(dim=1) / theirs.norm(dim=1)).median())
    if not difference < (LLAMA_CPP_AGREEMENT if name == "llama-cpp-python" else AGREEMENT):
        raise RuntimeError(f"{name} and cogmill disagree on {subject.label}: the logits differ by {difference:.1%}")
    return {"difference of logits from cogmill's": difference}


@torch.inference_mode()
def time_once(case: Decode | int, subject: Subject) -> Figures:
    """One run on the loaded engine, of a decode or of a prompt of that length. Empty if the engine cannot do it."""
    (engine,) = _loaded
    if isinstance(case, int):
        started = time.perf_counter()
        engine.first_token(case)
        return {name_of(case): 1000 * (time.perf_counter() - started)}
    if case.streams > engine.most_streams or (case.lora and not (case.lora in subject.loras and engine.takes_lora)):
        return {}
    return {case.name: engine.decode(case.streams, case.context, case.steps, case.lora)}


def memory(subject: Subject, rate: float) -> Figures:
    """Of the loaded cogmill, which decodes one stream at `rate`."""
    (engine,) = _loaded
    assert isinstance(engine, Cogmill)
    runtime: Any = engine.llm._runtime
    stages = [own.stage for own in runtime.runner.forward.stages]
    layers = [layer for stage in stages for layer in stage.layers]
    read = sum(dict(storages([layers, stages[0].head])).values())  # a token reads one row of the embedding
    for block in (block for layer in layers for block in layer.blocks):  # and only its own experts
        if isinstance(block, FeedForward) and isinstance(mlp := block.body, Mixture):
            read -= round(sum(dict(storages(mlp.experts)).values()) * (1 - mlp.router.top_k / mlp.experts.count))
    bandwidth = _copy_bandwidth() if subject.device == "cuda" else _read_bandwidth()
    return {
        "weights in memory over the file": sum(dict(storages(stages)).values()) / subject.bytes,
        "the memory's bandwidth (GB/s)": bandwidth / 1e9,
        BANDWIDTH: rate * read / bandwidth,
    }


def _copy_bandwidth() -> float:
    """Bytes a second that a GPU reads and writes."""
    source = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    source.clone()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(50):
        source.clone()
    torch.cuda.synchronize()
    return 100 * source.nbytes / (time.perf_counter() - started)


def _read_bandwidth() -> float:
    """Bytes a second that a CPU's threads read, from a buffer far larger than its caches."""
    source = torch.ones(2**28)
    return source.nbytes / min(timeit.repeat(source.sum, number=1, repeat=10))


def storages(value: Any) -> Iterator[tuple[int, int]]:
    """The address and size of every tensor in a model, less the notes for adapters and the dequantized copies."""
    if isinstance(value, Tensor):
        yield value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
    elif isinstance(value, list | tuple):
        yield from (storage for item in value for storage in storages(item))
    elif type(value).__module__.startswith("cogmill"):
        yield from storages([item for name, item in vars(value).items() if name not in ("target", "targets", "dense")])


def host_time(subject: Subject) -> Figures:
    """CPU time of the engine's thread and the reader's, less what the model's layers and the C kernels take."""
    in_model = 0.0

    def discounted(function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            nonlocal in_model
            before, started = in_model, time.thread_time()
            result = function(*arguments)
            in_model = before + time.thread_time() - started  # a call within this one is not counted twice
            return result

        return timed

    def microseconds(work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
        before = sum(map(time.clock_gettime, clocks)) - in_model
        work(*arguments, **keywords)
        return 1e6 * (sum(map(time.clock_gettime, clocks)) - in_model - before)

    library.run = discounted(library.run)  # before the load, since recorded steps keep hold of it
    llm = Cogmill(subject).llm
    runtime: Any = llm._runtime
    model = runtime.runner.forward.stages[0].stage
    model.forward, type(model.head).__call__ = discounted(model.forward), discounted(type(model.head).__call__)
    clocks = [time.pthread_getcpuclockid(ident or 0) for ident in (llm._engine._thread.ident, threading.get_ident())]
    llm.batch([prompt(16)] * 32, max_new_tokens=4)
    figures = {}
    for n in (400, 4000):
        settings = {"min_new_tokens": n, "max_new_tokens": n, "stop": "\0\0"}
        figures[f"host time a token, {n} tokens (µs)"] = microseconds(llm.generate, prompt(16), **settings) / n

    def queue(count: int) -> None:
        for stream in [llm.stream(prompt(16), min_new_tokens=8, max_new_tokens=8) for _ in range(count)]:
            stream.result()

    return figures | {f"host time a request, {n} waiting (µs)": microseconds(queue, n) / n for n in (30, 300)}


def intake(subject: Subject) -> Figures:
    """What ten times the usual input costs, over what the usual one does. 10 or less is in line with the input."""
    llm = Cogmill(subject).llm
    work: dict[str, Callable[[int], object]] = {
        "a prompt of 40 kB": lambda n: llm.tokenize("w5 w6 w7. " * 4000 * n),
        "4 stop strings": lambda n: llm.generate([5], max_new_tokens=32, min_new_tokens=32, stop=[" \0"] * 4 * n),
        "300 bias entries": lambda n: llm.generate([5], max_new_tokens=1, logit_bias=dict.fromkeys(range(300 * n), 1)),
        "30 waiting requests": lambda n: llm.batch([[5]] * 30 * n, max_new_tokens=1),
    }
    if llm.logits([5]).shape[1] < 3000:
        del work["300 bias entries"]
    if llm.has_chat_template():
        work["100 messages"] = lambda n: llm.tokenize(
            [{"role": r, "content": "w5 w6"} for r in ("user", "assistant")] * 50 * n
        )
    best = {
        (name, n): min(timeit.repeat(partial(call, n), number=1, repeat=3))
        for name, call in work.items()
        for n in (1, 10)
    }
    return {f"cost of ten times {name}": best[name, 10] / best[name, 1] for name in work}


def through_cog(subject: Subject) -> Figures:
    """Whole requests through Cog's event stream, as a share of the same requests' rate through the Python API."""
    steps, crowds = 256 if subject.device == "cuda" else 128, (1, 32)
    inputs = {"prompt": "w5 w6 w7", "prompt_template": "{prompt}", "min_new_tokens": steps, "max_new_tokens": steps}

    def seconds(request: Callable[[], object], clients: int) -> float:
        times = []
        with ThreadPoolExecutor(clients) as pool:
            for _ in range(4):  # the first warms up
                started = time.perf_counter()
                list(pool.map(lambda _: request(), range(clients)))
                times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    with Cogmill(subject).llm as llm:
        direct = [
            seconds(lambda: llm.generate("w5 w6 w7", min_new_tokens=steps, max_new_tokens=steps), n) for n in crowds
        ]

    def streamed() -> None:
        *_, (_, final) = cog_client.events(server.url, inputs)
        if final["metrics"].get("output_token_count") != steps:
            raise RuntimeError(f"the prediction failed: {final}")

    flags = (
        "--model",
        subject.path,
        "--device",
        subject.device,
        "--speculation",
        "off",
        "--max-seq-len",
        CONTEXT,
    )
    with tempfile.TemporaryDirectory() as folder, cog_client.cog_server(*flags, log=Path(folder, "log")) as server:
        served = [seconds(streamed, n) for n in crowds]
    return {
        f"share of the engine's rate through Cog, {n} at once": a / b
        for n, a, b in zip(crowds, direct, served, strict=True)
    }
