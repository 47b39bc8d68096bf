"""Which implementation of each operation a device gets."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from cogmill.kernels.card import card_of
from cogmill.kernels.cpu import activation as cpu_activation
from cogmill.kernels.cpu import attention as cpu_attention
from cogmill.kernels.cpu import delta_net as cpu_delta_net
from cogmill.kernels.cpu import experts as cpu_experts
from cogmill.kernels.cpu import library
from cogmill.kernels.cpu import lora as cpu_lora
from cogmill.kernels.cpu import matmul as cpu_matmul
from cogmill.kernels.cpu import norm as cpu_norm
from cogmill.kernels.cpu import rope as cpu_rope
from cogmill.kernels.cpu import sample as cpu_sample
from cogmill.kernels.cpu.layout import PackedLayout
from cogmill.kernels.layout import SideBySide, WeightLayout
from cogmill.kernels.ops import MakeDecodeAttention, MakePrefillAttention, Ops, SamplerOps
from cogmill.kernels.reference import activation, attention, delta_net, experts, lora, matmul, norm, rope, sample
from cogmill.kernels.tiles import TiledLayout, Tiles
from cogmill.kernels.tuning import UNTUNED, Tuning

_REFERENCE = Ops(
    matmul.multiply,
    lora.add_lora,
    lora.add_expert_lora,
    norm.add_norm,
    activation.gate,
    rope.rotate,
    experts.mix,
    matmul.embed,
    activation.weigh,
    delta_net.delta_net,
)
_REFERENCE_SAMPLER = SamplerOps(sample.draw, sample.commit, sample.draw_and_commit)


@dataclass(frozen=True)
class Backend:
    """An operation that is not given is the reference."""

    description: str
    device: torch.device
    dtype: torch.dtype  # of activations and the cache
    layout: WeightLayout
    prefill: Ops = _REFERENCE
    decode: Ops = _REFERENCE
    head: Ops = _REFERENCE  # for the logits of both kinds of step; its products are one plane
    prefill_attention: MakePrefillAttention = attention.PrefillAttention
    decode_attention: MakeDecodeAttention = attention.DecodeAttention
    sampler: SamplerOps = _REFERENCE_SAMPLER
    dequantize: Callable[[Tiles | SideBySide], Tensor] | None = None  # where prompts run faster with such a copy kept
    tuning: Tuning = UNTUNED
    rebuild: Callable[[Tuning], "Backend"] | None = None  # under other launch settings, if it has any
    replaced: frozenset[str] = frozenset()  # the operations that failed their check, and are the reference
    capturable: bool = False  # its own operations read no tensor on the host, so a step can be a CUDA graph
    replays_in_c: bool = False  # a decode step is recorded, as `cpu/replay.py` describes
    needs_check: bool = False  # its kernels are compiled for the card at load, and may be the first to meet it


def backend_for(device: torch.device, dtype: torch.dtype = torch.float16) -> Backend:
    """`dtype` is what the model would compute in on a GPU. A CPU always takes float32."""
    if device.type == "cpu":
        return cpu_backend()
    if card_of(device).capability < 80:
        return reference_backend(device, dtype, "the card is older than Ampere")
    if importlib.util.find_spec("triton") is None:
        return reference_backend(device, dtype, "Triton is not installed")
    return triton_backend(device, dtype)


def sizing_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """One with the layout and the type that `backend_for` gives. The device need not be there."""
    return cpu_backend() if device.type == "cpu" else reference_backend(device, dtype, "it only gives sizes")


def reference_backend(device: torch.device, dtype: torch.dtype, reason: str) -> Backend:
    """The GPU's layout with plain arithmetic: right, and slow."""
    return Backend(f"plain PyTorch with no flash attention, because {reason}", device, dtype, TiledLayout(dtype))


def cpu_backend() -> Backend:
    common = torch.device("cpu"), torch.float32, PackedLayout()
    if library.library() is None:
        ops = replace(_REFERENCE, multiply=cpu_matmul.multiply, mix=partial(experts.mix, multiply=cpu_matmul.multiply))
        return Backend("plain PyTorch", *common, ops, ops, ops)
    ops = Ops(
        cpu_matmul.multiply,
        cpu_lora.add_lora,
        cpu_lora.add_lora,  # which also takes the choices of experts
        cpu_norm.add_norm,
        cpu_activation.gate,
        cpu_rope.rotate,
        cpu_experts.mix,
        cpu_matmul.embed,
        cpu_activation.weigh,
        cpu_delta_net.delta_net,
    )
    return replace(
        Backend("C kernels", *common, ops, ops, ops),
        prefill_attention=cpu_attention.PrefillAttention,
        decode_attention=cpu_attention.DecodeAttention,
        sampler=SamplerOps(cpu_sample.draw, cpu_sample.commit, cpu_sample.draw_and_commit),
        replays_in_c=True,
    )


def triton_backend(device: torch.device, dtype: torch.dtype, tuning: Tuning = UNTUNED) -> Backend:
    from cogmill.kernels.triton import (
        activation,
        attention,
        delta_net,
        dequantize,
        experts,
        flash,
        lora,
        matmul,
        norm,
        rope,
        sample,
    )
    from cogmill.kernels.triton.launch import Launcher

    launch, on_card = Launcher(card_of(device), tuning), device.type == "cuda"
    prefill = Ops(
        multiply=partial(matmul.prefill, launch),
        add_lora=partial(lora.prefill, launch),
        add_expert_lora=partial(lora.on_experts, launch, decodes=False),
        add_norm=norm.prefill(launch),
        gate=activation.prefill(launch),
        rotate=rope.prefill(launch),
        mix=experts.prefill(launch),
        embed=partial(dequantize.embed, launch),
        weigh=partial(activation.weigh, launch),
        delta_net=partial(delta_net.delta_net, launch),
        multiply_and_gate=partial(matmul.prefill_and_gate, launch),
    )
    decode = Ops(
        multiply=partial(matmul.decode, launch),
        add_lora=partial(lora.decode, launch),
        add_expert_lora=partial(lora.on_experts, launch, decodes=True),
        add_norm=norm.decode(launch),
        gate=activation.decode(launch),
        rotate=rope.decode(launch),
        mix=experts.decode(launch),
        embed=partial(dequantize.embed, launch),
        weigh=prefill.weigh,
        delta_net=prefill.delta_net,
    )
    backend = Backend(
        description="Triton kernels, and plain attention for prompts",
        device=device,
        dtype=dtype,
        layout=TiledLayout(dtype),
        prefill=prefill,
        decode=decode,
        head=replace(decode, multiply=partial(matmul.head, launch)),
        decode_attention=partial(attention.DecodeAttention, launch),
        sampler=SamplerOps(
            partial(sample.draw, launch), partial(sample.commit, launch), partial(sample.draw_and_commit, launch)
        ),
        dequantize=partial(dequantize.dequantize, launch, dtype=dtype),
        tuning=tuning,
        rebuild=partial(triton_backend, device, dtype),
        capturable=on_card,
        needs_check=on_card,
    )
    if not on_card or not torch.backends.cuda.is_flash_attention_available():
        return backend
    description = f"Triton kernels, and {flash.best_flash()[0]} for prompts"
    return replace(backend, description=description, prefill_attention=partial(flash.PrefillAttention, launch))
