"""Compile every kernel for a card that is not here, and print what each one needs as JSON.

The kernels are those that real steps launch, with the arguments that they get there. Run as a script, because Triton
chooses between its compiler and its interpreter when it is imported.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from bench.synthetic import Shape, gptq_matrix, write_adapter, write_model
from cogmill.adapters.pack import Share
from cogmill.adapters.pool import Lora, LoraPool
from cogmill.engine.job import Job
from cogmill.engine.sampler import MaskedRow, Sampler
from cogmill.engine.sampling import Sampling
from cogmill.engine.scheduler import Capacity, Scheduler
from cogmill.formats.config.architectures import DeltaNetModules
from cogmill.formats.config.keys import Clamp
from cogmill.formats.config.mixers import DeltaNetConfig
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.peft.adapter import Adapter
from cogmill.formats.tensors import Tensors
from cogmill.kernels import card
from cogmill.kernels.backend import triton_backend
from cogmill.kernels.delta_net import DeltaRows, DeltaRule, DeltaState
from cogmill.kernels.experts import Router, stack_experts
from cogmill.kernels.kv_cache import KVCache
from cogmill.kernels.ops import Heads, Scoring, SiteKind, Span
from cogmill.kernels.triton import flash
from cogmill.kernels.triton.launch import Launcher
from cogmill.kernels.tuning import UNTUNED, Tuning
from cogmill.model.forward import Forward
from cogmill.model.layers.rope import Rope
from cogmill.model.loading import load_stage
from cogmill.model.runner import ModelRunner
from cogmill.model.stage_forward import StageForward
from cogmill.params import Params
from support.matrices import BLOCK_KINDS, SYMMETRIC, block_quantized, quantized
from support.mixtures import adapters_for
from support.pocket import edit_json, edit_tensors

CARDS = {
    80: card.Card(108, 163 * 1024, 80),  # A100
    86: card.Card(82, 99 * 1024, 86),  # RTX 3090
    89: card.Card(142, 99 * 1024, 89),  # L40S
    90: card.Card(132, 227 * 1024, 90),  # H100
    100: card.Card(148, 227 * 1024, 100),  # B200
}
CPU = torch.device("cpu")
SHAPE = Shape(hidden=512, inner=1024, layers=1, heads=4, kv_heads=1, vocabulary=4096)


class Driver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def run_steps(folder, adapter, prompts, prompt_output=None):
    checkpoint, cpu = open_checkpoint(folder, [folder / "model.safetensors"]), torch.device("cpu")
    config, capacity = checkpoint.config, Capacity(1024, 32, 64, 2048, 2048)
    adapters = [Adapter(adapter, checkpoint.shapes, config.norms())] if adapter else []
    backend = triton_backend(cpu, checkpoint.stored_dtype)
    model = load_stage(checkpoint, adapters, backend)
    pool, lora = LoraPool(2**20, 256, [Share({}, backend)], lambda lora: None), None
    if adapters:
        lora = Lora(size=1, digest=b"", packed=torch.zeros(64, dtype=torch.uint8), kinds=frozenset(get_args(SiteKind)))
    rope = Rope(*config.rope, 1024, None, None, cpu)
    forward = Forward([StageForward(model, backend, rope, capacity, 32, pool=pool.shares[0])])
    runner = ModelRunner(forward, Sampler(backend, 33, model.head.width), 32)
    for lengths in prompts:
        scheduler = Scheduler(capacity, lambda jobs, rows, full: [[5] * (job.length == 21) for job in jobs], pool)
        for length in lengths:
            sampling = Sampling(Params(), 0, (), SHAPE.vocabulary)
            scheduler.add(
                Job(
                    tokens=[5] * length,
                    limit=1024,
                    sampling=sampling,
                    adapter=len(adapters),
                    lora=lora,
                    vocabulary=4096,
                    prompt_output=prompt_output,
                )
            )
        for _ in range(2):
            runner.launch(scheduler.next(), lora and lora.kinds)
    return runner


def other_forms(scratch):
    """FP8, paired scales, bfloat16 inputs and experts, called directly, in the tiles that need most registers."""
    cpu, order, x = torch.device("cpu"), torch.randperm(512), torch.zeros(400, 512).half()
    backend = triton_backend(cpu, torch.half)

    def matrix(kind):
        return quantized(scratch, cpu, 512, kind, order, 512) if kind else torch.zeros(512, 512)

    def experts(gate_up, down):
        return stack_experts(backend.layout, [(matrix(gate_up), matrix(gate_up), matrix(down))] * 4)

    for kind, dtype in [(128, torch.half), ((4, 128, False), torch.bfloat16)]:
        backend.decode.multiply(x[:64].to(dtype), backend.layout.pack([backend.layout.prepare(matrix(kind))]), None)
    logits, router = torch.zeros(1, 400, 256), Router(2, normalize=False, shared_column=128)
    backend.decode.mix(x[:64], logits[:, :64], router, experts((4, 128, True), SYMMETRIC), torch.zeros(2, 64, 512))
    backend.prefill.mix(x, logits, router, experts(128, None), None)


def block_forms(every_kind):
    """Block-quantized matrices. Between them, the first three kinds take every path through the unpacking."""
    backend, x = triton_backend(CPU, torch.half), torch.zeros(64, 512).half()
    for n, name in enumerate(dict.fromkeys(["Q4_K", "Q3_K", "IQ4_NL", *(BLOCK_KINDS if every_kind else ())])):
        matrix, _ = block_quantized(name, CPU, 512, 512)
        weight = backend.layout.pack([backend.layout.prepare(matrix)])
        backend.decode.multiply(x[:1], weight, None)
        if n == 1 or every_kind:
            backend.decode.multiply(x, weight, None)
            backend.decode.embed(weight, torch.zeros(1, dtype=torch.int32), 512)
            backend.dequantize(weight)
        if every_kind:
            backend.decode.multiply(x[:32].bfloat16(), weight, None)
            experts = stack_experts(backend.layout, [(matrix, matrix, matrix)] * 2)
            backend.prefill.mix(x, torch.zeros(1, 64, 128), Router(2, normalize=True), experts, None)


def tuned_forms(capability):
    """The forms that only the tuner's settings take, and the large tile of a long prompt."""
    cpu, x, weight = torch.device("cpu"), torch.zeros(2048, 512).half(), torch.zeros(4096, 512).half()
    for tuning in {False, capability >= 90}:
        ops = triton_backend(cpu, torch.half, Tuning(tensor_memory_access=tuning)).prefill
        ops.multiply(x, weight, None)
        ops.multiply_and_gate(x, weight, torch.zeros(4096), 2000, "silu")
    rows, cache = torch.zeros(16, 16, dtype=torch.int32), KVCache.allocate(1, 4, 128, torch.half, cpu)
    attend = triton_backend(cpu, torch.half, Tuning(attention_stages=3)).decode_attention(rows[0], rows)
    attend(x[:16].view(16, 4, 128), cache, Scoring(0.1), None)


def family_forms():
    """Those that Gemma, Phi, gpt-oss and the 8-bit cache take."""
    kernels, launch = triton_backend(CPU, torch.half), Launcher(card.HOST, UNTUNED)
    integers, planes = torch.zeros(16, 16, dtype=torch.int32), torch.zeros(2, 16, 12288)
    for heads, kv_heads, size, pairs, dtype, bits, scoring in [
        (16, 8, 256, 128, torch.bfloat16, 16, Scoring(256**-0.5, 4096, 50.0)),  # Gemma 2 9B
        (16, 8, 256, 128, torch.bfloat16, 8, Scoring(256**-0.5, 1024)),  # Gemma 3 12B
        (24, 8, 128, 48, torch.float16, 8, Scoring(128**-0.5)),  # Phi-4-mini
        (16, 2, 512, 256, torch.bfloat16, 16, Scoring(1.0)),  # Gemma 4 26B
        (64, 8, 64, 32, torch.bfloat16, 16, Scoring(64**-0.5, 128, sinks=torch.zeros(64))),  # gpt-oss
    ]:
        cache = KVCache.allocate(1, kv_heads, size, dtype, CPU, bits)
        layout = Heads(heads, heads * size, (heads + kv_heads) * size, None, 1e-6, torch.zeros(kv_heads, size))
        queries = kernels.decode.rotate(planes, layout, torch.zeros(16, 2, pairs), integers[0], cache)
        kernels.decode_attention(integers[0], integers)(queries, cache, scoring, None)
        if scoring.cap or scoring.sinks is not None or size > 256:
            flash.PrefillAttention(launch, [Span(0, 16, [0])], CPU)(queries, cache, scoring, None)
    weights = torch.zeros(2, 3584)
    kernels.decode.add_norm(torch.zeros(16, 3584), planes, weights, integers[0], 1e-6, None, torch.bfloat16, weights)
    kernels.decode.gate(planes, 4096, torch.bfloat16, "gelu_pytorch_tanh")


def hybrid_forms():
    """Qwen3.5-9B's delta net and gated attention, and gpt-oss's experts with and without adapters."""
    ops, integers = triton_backend(CPU, torch.half).decode, torch.zeros(16, dtype=torch.int32)
    shape, planes = DeltaNetConfig(DeltaNetModules(), 16, 32, 128, 128, 4), torch.zeros(2, 16, 12288)
    weights = torch.zeros(4, shape.channels), torch.zeros(32), torch.zeros(32), torch.zeros(128)
    rule, state = DeltaRule(shape, shape.channels, 128, *weights, 1e-6), DeltaState.allocate(shape, 2, 7, CPU)
    ops.delta_net(planes, planes[..., :256], rule, DeltaRows(*[integers] * 3), state, None, torch.half)
    ops.weigh(torch.zeros(16, 4096).half(), planes, 4096, None, "sigmoid")

    backend, (matrix, _) = triton_backend(CPU, torch.bfloat16), block_quantized("MXFP4", CPU, 512, 512)
    experts = stack_experts(backend.layout, [(matrix, matrix, matrix)] * 4)
    gate_up, down = (replace(own, bias=torch.zeros(4, own.columns)) for own in (experts.gate_up, experts.down))
    experts = replace(experts, gate_up=gate_up, down=down, clamp=Clamp(7.0, 1.702))
    backend.decode.mix(torch.zeros(1, 512).bfloat16(), torch.zeros(1, 1, 128), Router(2, normalize=True), experts, None)
    for own in (backend.decode, backend.prefill):
        adapters = adapters_for(experts, 16, own.add_expert_lora)
        own.mix(torch.zeros(16, 512).bfloat16(), torch.zeros(1, 16, 128), Router(2, True), experts, None, adapters)


def rare_options(tensors):
    """Qwen3's norms, a bias, and GPTQ's other widths."""
    prefix = "model.layers.0.self_attn"
    for name, outputs, bits, group in [("q", 512, 2, 64), ("k", 128, 3, 128), ("v", 128, 8, 32)]:
        parts = gptq_matrix(512, outputs, bits, group, None)
        tensors |= {f"{prefix}.{name}_proj.{suffix}": tensor for suffix, tensor in parts.items()}
    tensors |= {f"{prefix}.{name}": torch.rand(128) for name in ("q_norm.weight", "k_norm.weight", "k_proj.bias")}


def dora_and_norm(tensors):
    for name in [name for name in tensors if "lora_B" in name]:
        tensors[name.replace("lora_B.weight", "lora_magnitude_vector")] = torch.rand(len(tensors[name]))
    tensors["base_model.model.model.norm.weight"] = torch.rand(512)


def describe(kernel, scratch):
    (scratch / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", scratch / "kernel.cubin"]
    usage = subprocess.run(dump, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))),
        "instructions": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.asm["ptx"]))),
        "constants": {kernel.src.fn.arg_names[n]: str(value) for (n,), value in kernel.src.constants.items()},
        "prefetches": "cp.async" in kernel.asm["ptx"],
        "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
        "writes_early": bool(
            re.search(r"st\.global|cp\.async|atom\.", kernel.asm["ptx"].partition("griddepcontrol.wait")[0])
        ),
        "float_atomics": bool(re.search(r"\b(atom|red)\.[\w.]*\.b?f(16|32)", kernel.asm["ptx"])),
    }


def compile_all(capability, scratch):
    card.HOST, kernels, run = CARDS[capability], {}, JITFunction.run
    triton.runtime.driver.set_active(Driver(capability))
    torch.manual_seed(0)  # a random table is compiled into its kernel

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    JITFunction.run = compile_only
    torch.Tensor.new_empty = torch.Tensor.new_zeros  # no kernel runs, and what it would have drawn is an index
    Tensors.read = lambda self, name: self[name].read().clone()  # aligned, as a copy to the card would be
    gptq = write_model(scratch / "gptq", SHAPE, "gptq")
    run_steps(gptq, write_adapter(scratch / "lora", gptq, 64), [[64], [13] * 32, [192]])
    run_steps(write_model(scratch / "exl2", SHAPE, "exl2"), None, [[400], [20]])
    runner = run_steps(write_model(scratch / "bf16", SHAPE, "bfloat16"), None, [[400]])
    runner.sampler.draw_masked(torch.zeros(1, SHAPE.vocabulary), [MaskedRow(0, 0, 1, 0, np.ones(4, np.int32))])

    edit_tensors(gptq, rare_options)
    edit_json(
        gptq / "config.json",
        architectures=["Qwen3ForCausalLM"],
        use_sliding_window=True,
        sliding_window=99,
        max_window_layers=0,
    )
    edit_tensors(scratch / "lora", dora_and_norm)
    edit_json(scratch / "lora/adapter_config.json", use_dora=True)
    run_steps(gptq, scratch / "lora", [[64]])
    other_forms(scratch)
    block_forms(every_kind=capability != 90)  # the suite compiles for that card alone, and has to be quick
    tuned_forms(capability)
    common = set(kernels)
    family_forms()
    hybrid_forms()
    return [describe(kernel, scratch) | {"of_a_family": key not in common} for key, kernel in kernels.items()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        kernels = compile_all(int(sys.argv[1]), Path(folder))
    print(json.dumps({"limit": card.HOST.shared_memory, "kernels": kernels}))
