"""EXL2 matrices, as exllamav2's converter writes them. N' is N rounded up to 32.

q_weight     int32   [R, N']      codes, group after group, a bit stream down each column
q_groups     int16   [2 G]        each group's width and its first row in q_weight; widths never rise
q_scale      int32   [G, N' / 8]  4-bit scale codes c, a bit stream along each row
q_scale_max  float16 [G]          scale = (c + 1)^2 * (q_scale_max / 256), with both products rounded to float16
q_invperm    int32   [K]          the stored row of each input
"""

import math
from dataclasses import replace
from itertools import groupby

import torch

from cogmill.formats.quantized import Outline, Quantized, unpack
from cogmill.formats.quantizers.settings import QuantizationConfig
from cogmill.formats.tensors import Tensors

SUFFIXES = ("q_weight", "q_groups", "q_scale", "q_scale_max", "q_invperm", "q_perm")
WIDTHS = (8, 6, 5, 4, 3, 2)


def holds(tensors: Tensors, module: str) -> bool:
    return f"{module}.q_weight" in tensors


def check(tensors: Tensors, module: str, inputs: int, outputs: int) -> Outline:
    """The headers give the mean width alone, so the widest is a guess until `check_indices` has read it."""
    padded = -(-outputs // 32) * 32
    rows, _ = tensors.expect(f"{module}.q_weight", ["int32"], None, padded)
    (groups,) = tensors.expect(f"{module}.q_scale_max", ["float16"], None)
    tensors.expect(f"{module}.q_scale", ["int32"], groups, padded // 8)
    tensors.expect(f"{module}.q_groups", ["int16"], 2 * groups)
    tensors.expect(f"{module}.q_invperm", ["int32", "int16"], inputs)
    bits = rows * 32 / inputs
    return Outline(inputs, outputs, bits, math.ceil(bits), groups, stepped=True)


def check_indices(tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig) -> Outline:
    (widest, _), *_ = read_groups(tensors, module, inputs)
    read_order(tensors, module)
    return replace(check(tensors, module, inputs, outputs), widest=widest)


def read(
    tensors: Tensors, module: str, inputs: int, outputs: int, settings: QuantizationConfig, device: torch.device
) -> Quantized:
    check(tensors, module, inputs, outputs)
    groups = read_groups(tensors, module, inputs)
    words, runs, start = tensors.read(f"{module}.q_weight").to(device), [], 0
    for width, run in groupby(groups, key=lambda group: group[0]):
        end = start + sum(size for _, size in run) * width // 32
        runs.append(unpack(words[start:end, :outputs], width))
        start = end

    steps = (tensors.read(f"{module}.q_scale_max") / 256).to(device)
    if not steps.isfinite().all():
        raise tensors.fault(f"{module}.q_scale_max", "holds values that are not finite")
    squares = (unpack(tensors.read(f"{module}.q_scale").to(device).T, 4)[:outputs].T.short() + 1) ** 2
    bits, sizes = torch.tensor(groups).T.contiguous()
    return Quantized(
        codes=torch.cat(runs),
        scales=squares.half() * steps[:, None],
        zeros=(2 ** (bits - 1)).to(device, torch.uint8)[:, None].expand(-1, outputs),
        bits=bits,
        sizes=sizes,
        order=read_order(tensors, module),
        multiples=(squares - 1).to(torch.uint8),
        steps=steps,
    )


def read_groups(tensors: Tensors, module: str, inputs: int) -> list[tuple[int, int]]:
    """Each group's width and number of rows."""
    name = f"{module}.q_groups"
    table = (tensors.read(name).int() & 0xFFFF).tolist()
    widths, starts = table[::2], [*table[1::2], tensors[f"{module}.q_weight"].shape[0]]
    if not set(widths) <= set(WIDTHS) or widths != sorted(widths, reverse=True):
        raise tensors.fault(name, f"should hold widths from {WIDTHS}, in falling order")
    groups = []
    for width, start, end in zip(widths, starts, starts[1:], strict=False):
        size, rest = divmod((end - start) * 32, width)
        if size <= 0 or rest:
            raise tensors.fault(name, f"has a {width}-bit group from packed row {start} to {end}")
        groups.append((width, size))
    if starts[0] or (total := sum(size for _, size in groups)) != inputs:
        found = f"starts at packed row {starts[0]}" if starts[0] else f"covers {total} rows"
        raise tensors.fault(name, f"{found}; config.json calls for {inputs} rows from the start")
    return groups


def read_order(tensors: Tensors, module: str) -> torch.Tensor:
    """The input that each stored row multiplies."""
    name = f"{module}.q_invperm"
    rows = tensors.read(name)
    ranks, order = (rows.long() & 0xFFFF if rows.dtype == torch.int16 else rows.long()).sort()
    if not torch.equal(ranks, torch.arange(len(rows))):
        raise tensors.fault(name, "is not a permutation")
    return order
