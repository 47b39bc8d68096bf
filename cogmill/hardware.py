"""What this machine offers, as a container sees it."""

import contextlib
import ctypes
import math
import os
import resource
from pathlib import Path

import psutil
import torch

from cogmill.errors import InputError

CGROUP = Path("/sys/fs/cgroup")


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"device={name!r}, but torch {torch.__version__} sees {count} CUDA devices", "device")
    return torch.device("cuda", index)


def current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Inside, this thread's CUDA calls go to that device."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def cpu_threads(cgroup: Path = CGROUP) -> int:
    """Cores that this process can keep busy. The host's count is far too high under a CPU quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _numbers(cgroup / "cpu.max") or _numbers(cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us")
    return max(1, min(cores, math.floor(quota[0] / quota[1]))) if quota else cores


def release_threads() -> None:
    """Dismiss the OpenMP workers of the calling thread, which get a new team when they next need one.

    With more workers alive than cores, OpenMP lets them sleep between operations, which halves the speed of decoding.
    """
    with contextlib.suppress(AttributeError, OSError):  # not GNU OpenMP
        ctypes.CDLL(None).omp_pause_resource_all(1)


def release_heap() -> None:
    """Give back what loading has freed, which glibc would keep for this process."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def free_memory(device: torch.device, cgroup: Path = CGROUP) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    cap = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    used, limit = psutil.Process().memory_info(), resource.getrlimit(resource.RLIMIT_AS)[0]  # `ulimit -v`
    if limit != resource.RLIM_INFINITY:
        free = min(free, limit - used.vms)
    return min([free, *(most - used.rss for most in cap)])


def _numbers(*files: Path) -> list[int]:
    """The numbers in cgroup files; none if a file is missing or says that there is no limit (`max`, -1)."""
    try:
        words = [word for file in files for word in file.read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
