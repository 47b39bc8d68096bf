"""Compile the forms of the kernels that Gemma, Phi and the 8-bit cache take, as `compile_kernels` does Llama's."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.runtime.jit import JITFunction

from cogmill.kernels import card
from cogmill.kernels.backend import triton_backend
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.ops import Heads, Scoring, Span
from cogmill.kernels.triton import flash
from cogmill.kernels.triton.launch import Launcher
from cogmill.kernels.tuning import UNTUNED
from support.compile_kernels import CARDS, Driver, describe

CPU, ROWS = torch.device("cpu"), 16


def launch_all():
    kernels, launch = triton_backend(CPU, torch.half), Launcher(card.HOST, UNTUNED)
    integers, planes = torch.zeros(ROWS, 16, dtype=torch.int32), torch.zeros(2, ROWS, 8192)
    for heads, kv_heads, size, pairs, dtype, bits, scoring in [
        (16, 8, 256, 128, torch.bfloat16, 16, Scoring(256**-0.5, 4096, 50.0)),  # Gemma 2 9B
        (16, 8, 256, 128, torch.bfloat16, 8, Scoring(256**-0.5, 1024)),  # Gemma 3 12B
        (24, 8, 128, 48, torch.float16, 8, Scoring(128**-0.5)),  # Phi-4-mini
    ]:
        cache = KVCache.allocate(1, kv_heads, size, dtype, CPU, bits)
        layout = Heads(heads, heads * size, (heads + kv_heads) * size, None, 1e-6, torch.zeros(kv_heads, size))
        queries = kernels.decode.rotate(planes, layout, torch.zeros(ROWS, 2, pairs), integers[0], cache)
        kernels.decode_attention(integers[0], integers)(queries, cache, scoring, None)
        if scoring.cap:
            flash.PrefillAttention(launch, [Span(0, ROWS, [0])], CPU)(queries, cache, scoring, None)
    weights = torch.zeros(2, 3584)
    kernels.decode.add_norm(torch.zeros(ROWS, 3584), planes, weights, integers[0], 1e-6, None, torch.bfloat16, weights)
    kernels.decode.gate(planes, 4096, torch.bfloat16, "gelu_pytorch_tanh")


def main(capabilities, scratch):
    kernels, run, reports = {}, JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    JITFunction.run = compile_only
    for capability in capabilities:
        card.HOST, driver = CARDS[capability], Driver(capability)
        driver.get_current_device = lambda own=capability: own  # Triton keeps a target and its kernels for each device
        triton.runtime.driver.set_active(driver)
        launch_all()
        reports[capability] = [describe(kernels.pop(key), scratch) for key in list(kernels)]
    return reports


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(main(map(int, sys.argv[1:]), Path(folder))))
