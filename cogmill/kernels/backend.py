"""Which implementation of each operation a device gets."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cogmill.formats.quantized import Matrix, Quantized
from cogmill.kernels import (
    attention,
    attention_cpu,
    c_library,
    gate,
    lora,
    lora_cpu,
    matmul,
    matmul_cpu,
    norm,
    rotate,
    rowwise_cpu,
    sample,
    tiles,
)
from cogmill.kernels.card import card_of
from cogmill.kernels.layout import Aligned, align
from cogmill.kernels.sample import SamplerState


@dataclass(frozen=True)
class Backend:
    description: str
    device: torch.device
    dtype: torch.dtype  # of activations and the cache
    prepare: Callable[[Matrix], Aligned | Tensor]
    pack: Callable[[Sequence[Aligned | Tensor]], Any]  # gives what `multiply` takes as its weight
    column_multiple: int  # `prepare` takes matrices with a multiple of this many outputs
    capturable: bool = False  # no operation reads a tensor on the host, so a step can be a CUDA graph
    multiply: Callable[..., Tensor] = matmul.multiply
    add_norm: Callable[..., Tensor] = norm.add_norm
    rotate: Callable[..., Tensor] = rotate.rotate
    gate: Callable[..., Tensor] = gate.gate
    add_lora: Callable[..., None] = lora.add_lora
    step_attention: Callable[[Tensor, Tensor], attention.Attention] = attention.StepAttention
    prompt_attention: Callable[[Sequence[attention.Span], torch.device], attention.Attention] = (
        attention.PromptAttention
    )
    sample: Callable[[Tensor, SamplerState, Tensor, Tensor], Tensor] = sample.sample


def backend_for(device: torch.device, dtype: torch.dtype = torch.float16) -> Backend:
    """`dtype` is what the model would compute in on a GPU. A CPU always takes float32."""
    if device.type == "cpu":
        return cpu_backend()
    if card_of(device).capability < 80:
        return twin_backend(device, torch.float16, "the card is older than Ampere")
    if importlib.util.find_spec("triton") is None:
        return twin_backend(device, dtype, "Triton is not installed")
    return triton_backend(device, dtype)


def cpu_backend() -> Backend:
    cpu, prepare, pack, tile = torch.device("cpu"), matmul_cpu.prepare, matmul_cpu.pack, matmul_cpu.TILE
    backend = Backend("plain PyTorch", cpu, torch.float32, prepare, pack, tile, multiply=matmul_cpu.multiply)
    if c_library.library() is None:
        return backend
    return replace(
        backend,
        description="C kernels",
        add_norm=rowwise_cpu.add_norm,
        rotate=rowwise_cpu.rotate,
        gate=rowwise_cpu.gate,
        add_lora=lora_cpu.add_lora,
        step_attention=attention_cpu.StepAttention,
    )


def twin_backend(device: torch.device, dtype: torch.dtype, reason: str) -> Backend:
    """The GPU's layouts with the twins' arithmetic: right, and slow."""
    description = f"plain PyTorch with no flash attention, because {reason}"
    return Backend(description, device, dtype, _prepare, partial(_pack, dtype=dtype), tiles.TILE)


def triton_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    from cogmill.kernels import (
        attention_flash,
        attention_triton,
        gate_triton,
        lora_triton,
        matmul_triton,
        norm_triton,
        rotate_triton,
        sample_triton,
    )

    backend = replace(
        twin_backend(device, dtype, ""),
        description="Triton kernels, and plain attention for prompts",
        capturable=device.type == "cuda",
        multiply=matmul_triton.multiply,
        add_norm=norm_triton.add_norm,
        rotate=rotate_triton.rotate,
        gate=gate_triton.gate,
        add_lora=lora_triton.add_lora,
        step_attention=attention_triton.StepAttention,
        sample=sample_triton.sample,
    )
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return backend
    description = f"Triton kernels in CUDA graphs, and {attention_flash.best_flash()[0]} for prompts"
    return replace(backend, description=description, prompt_attention=attention_flash.PromptAttention)


def _prepare(matrix: Matrix) -> Aligned | Tensor:
    return align(matrix, tiles.TILE) if isinstance(matrix, Quantized) else matrix


def _pack(parts: Sequence[Aligned | Tensor], dtype: torch.dtype) -> tiles.Tiles | Tensor:
    plain = [part.to(dtype) for part in parts if isinstance(part, Tensor)]
    if not plain:
        return tiles.pack([part for part in parts if isinstance(part, Aligned)])
    return plain[0].contiguous() if len(plain) == 1 else torch.cat(plain)  # a tied head stays the embedding's memory
