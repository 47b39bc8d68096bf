"""Packed 4-bit weights on a CPU, through the kernel in int4.c.

PyTorch's own packed kernel is fast only in bfloat16, and rounding the inputs, scales and outputs to that moves a small
model's logits by up to 1%. This one is exact in float32. It is compiled for the processor at first use and kept.
"""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from cogmill.kernels.layout import Aligned
from cogmill.options import cache_home

log = logging.getLogger(__name__)

TILE = 64
_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC")


@dataclass(frozen=True)
class Int4:
    words: Tensor  # int32 [tiles, K' / 8, 64 outputs]: nibble j is input 8 k + j
    scales: Tensor  # float32 [tiles, units, 2, 64 outputs]: a weight is code * first + second


def pack(parts: Sequence[Aligned]) -> Int4:
    codes = torch.cat([part.codes for part in parts], 1)
    nibbles = codes.view(len(codes) // 8, 8, -1, TILE)
    words = nibbles[:, 0].int()
    for j in range(1, 8):
        words |= nibbles[:, j].int() << 4 * j
    scales = torch.cat([part.scales for part in parts], 1).float()
    pairs = torch.stack([scales, -scales * torch.cat([part.zeros for part in parts], 1)], 1)
    return Int4(words.transpose(0, 1).contiguous(), pairs.unflatten(2, (-1, TILE)).permute(2, 0, 1, 3).contiguous())


def multiply(x: Tensor, weight: Int4) -> Tensor:
    x, run = x.contiguous(), kernel()
    (rows, inputs), (tiles, words, _) = x.shape, weight.words.shape
    assert run is not None and x.dtype == torch.float32 and inputs == 8 * words
    y = x.new_empty(rows, tiles * TILE)
    pointers = x.data_ptr(), weight.words.data_ptr(), weight.scales.data_ptr(), y.data_ptr()
    run(*pointers, rows, inputs, tiles * TILE, inputs // weight.scales.shape[1])
    return y


@cache
def kernel() -> Callable[..., None] | None:
    try:
        function = ctypes.CDLL(str(_built(os.environ.get("CC", "gcc")))).multiply
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("4-bit weights are unpacked, which is slower: their CPU kernel needs gcc on Linux (%s)", error)
        return None
    function.argtypes, function.restype = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 4, None
    return function


def _built(compiler: str) -> Path:
    def run(*arguments: str | Path) -> bytes:
        return subprocess.run([compiler, *arguments], check=True, capture_output=True, timeout=120).stdout

    macros = sorted(run(*_FLAGS, "-dM", "-E", _SOURCE).splitlines())  # they name the compiler and the processor
    library = cache_home() / f"int4-{hashlib.sha256(b''.join(macros) + _SOURCE.read_bytes()).hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            run(*_FLAGS, "-c", _SOURCE, "-o", f"{folder}/int4.o")
            # Linked with no OpenMP of its own, so that it shares PyTorch's threads and does not fight them.
            run("-shared", f"{folder}/int4.o", "-o", f"{folder}/int4.so")
            Path(folder, "int4.so").replace(library)
    return library
