"""What the kernels need to know about a GPU. The order of a sum follows from this and the matrix, and nothing else."""

import ctypes
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    capability: int  # 90 is Hopper; 0 is Triton's interpreter
    name: str = ""
    driver: int = 0  # the newest CUDA that the driver supports, such as 13000

    @property
    def ptx(self) -> bool:
        return self.capability > 0

    @property
    def has_tensor_memory(self) -> bool:
        """Whether products keep their sums outside the registers, as on a B200."""
        return 100 <= self.capability < 120


HOST = Card(multiprocessors=2, shared_memory=99 * 1024, capability=0)  # stands in when the tensors are on a CPU


def card_of(device: torch.device) -> Card:
    return _cuda_card(device) if device.type == "cuda" else HOST


@cache
def _cuda_card(device: torch.device) -> Card:
    facts: Any = torch.cuda.get_device_properties(device)
    driver = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    capability = facts.major * 10 + facts.minor
    return Card(facts.multi_processor_count, facts.shared_memory_per_block_optin, capability, facts.name, driver.value)
