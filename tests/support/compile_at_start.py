"""A load's parallel compile, for an H100 that is not here. Prints what it compiled, and what real steps then lacked."""

import json
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.runtime.jit import JITFunction

from bench.synthetic import write_adapter, write_model
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.peft.adapter import Adapter
from cogmill.formats.tensors import Tensors
from cogmill.kernels import card
from cogmill.kernels.backend import triton_backend
from cogmill.kernels.comparison import Comparison
from cogmill.kernels.triton.launch import compile_only
from cogmill.model import graphs
from cogmill.model.checks.kernels import exercise
from cogmill.model.loading import load_stage
from cogmill.options import LoadOptions
from support.compile_kernels import CARDS, SHAPE, Driver, run_steps
from support.pocket import edit_tensors


def plain_downs(tensors):
    """So that the experts take both kinds of product."""
    downs = [f"model.layers.1.mlp.experts.{n}.down_proj" for n in range(2)]
    kept = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] not in downs}
    return kept | {f"{module}.weight": torch.zeros(SHAPE.hidden, SHAPE.inner).half() for module in downs}


def main(scratch):
    card.HOST, driver, compiled, launchers, threads = CARDS[90], Driver(90), [], [], set()
    driver.launcher_cls = lambda source, metadata: launchers.append(metadata.name)
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.name)
    triton.knobs.compilation.listener = lambda **_: threads.add(threading.current_thread().name)
    Tensors.read = lambda self, name: self[name].read().clone()  # aligned, as a copy to the card would be
    torch.Tensor.new_empty = torch.Tensor.new_zeros

    folder = write_model(scratch / "gptq", replace(SHAPE, layers=2, experts=2, top_k=1, dense_layers=1), "gptq")
    edit_tensors(folder, plain_downs)
    checkpoint, backend = (
        open_checkpoint(folder, [folder / "model.safetensors"]),
        triton_backend(torch.device("cpu"), torch.half),
    )
    adapter = Adapter(write_adapter(scratch / "lora", folder, 64), checkpoint.shapes, {})
    model, survey = load_stage(checkpoint, [adapter], backend), Comparison(backend, compare=False)
    with compile_only(2):
        exercise(model, survey.backend, LoadOptions(), drafts=15)
    report = {"compiled": compiled.copy(), "launchers": launchers, "threads": sorted(threads), **vars(survey.verdict)}

    run = JITFunction.run
    JITFunction.run = lambda self, *args, grid, warmup, **kwargs: run(self, *args, grid=grid, warmup=True, **kwargs)
    steps = [[20], [3] * 9, [13] * 32, *([rows] for rows in (*graphs.PROMPT_SIZES, 321, 1000))]
    run_steps(folder, adapter.folder, steps, "scores")
    print(json.dumps(report | {"late": compiled[len(report["compiled"]) :]}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        main(Path(folder))
