"""Copies between host and device that never make the host wait for work already queued."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def staged(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Values on the host, ready for a copy that does not block. PyTorch keeps pinned memory until the copy is done."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Queue copies of the tensors as they are now. The function returned waits for those copies and no later work."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    streams = {torch.cuda.current_stream(tensor.device) for tensor in tensors if tensor.is_cuda}
    events = [stream.record_event() for stream in streams]

    def collect() -> list[Tensor]:
        for event in events:
            event.synchronize()
        return copies

    return collect
