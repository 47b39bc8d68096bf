"""Adapters laid out for the kernels' tests."""

from itertools import pairwise

import torch

from cogmill.kernels import lora_layout
from cogmill.kernels.lora_layout import UNIT, Update
from cogmill.kernels.ops import LoraRows, LoraSite

COLUMNS = 384
CASES = [(16, (0,), False), (33, (0, 128), True), (130, (0, 64, 256), False)]  # the highest rank, parts, and DoRA
CHOICES, SCALES = [1, 0, 3, 2, 1, 4, 5], [1, 1, 2, 1, -0.5, 1, 1]


def random_pool(rank, starts, dora, inputs, dtypes, device="cpu"):
    """A site, rows that use five adapters, and the float64 formula for `x` and the base's product."""
    widths = [stop - start for start, stop in pairwise((*starts, COLUMNS))]
    adapters = [
        [
            Update(
                (torch.randn(own, inputs) / 18).to(dtype),
                torch.randn(own, width).to(dtype),
                0.75 + n,
                torch.randn(2, width) if dora and n != 2 else None,
            )
            for part, width in enumerate(widths)
            for own in [0 if (n, part) == (3, 1) else most]
        ]
        for n, (most, dtype) in enumerate(zip([rank, 0, 5, 8, 1], dtypes * 5, strict=False))
    ]
    packs = [torch.full((UNIT,), 255, dtype=torch.uint8)]
    packs += [lora_layout.pack(3, {(1, part): update for part, update in enumerate(own)}) for own in adapters]
    places = torch.tensor([sum(map(len, packs[:n])) // UNIT for n in CHOICES]).int().to(device)
    rows = LoraRows(places * 0, places, torch.tensor(SCALES, device=device), torch.cat(packs).to(device), 192)

    def formula(x, base):
        want = torch.zeros(len(x), COLUMNS, dtype=torch.float64)
        for row, choice in enumerate(CHOICES):
            for (a, b, scale, extras), start, width in zip(adapters[choice - 1], starts, widths, strict=True):
                update = scale * x[row].cpu().double() @ a.double().T @ b.double()
                if extras is not None:
                    update += extras[0] * (update + base[row, start : start + width].cpu()) + extras[1]
                want[row, start : start + width] = update * SCALES[row] * (choice > 0)
        return want

    return LoraSite(1, starts), rows, formula


def one_row(rows, n):
    return LoraRows(
        *(column[n : n + 1].clone() for column in (rows.adapters, rows.places, rows.scales)), rows.pool, 192
    )
