"""Where one of transformers' tensors lies in a GGUF tensor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Part(NamedTuple):
    """One of our tensors inside a stored one."""

    name: str
    rows: Tensor | None = None  # the stored row that each of ours is, unless they are the same
    inputs: Tensor | None = None  # the same for its columns
    expert: int | None = None  # its index along a further, first axis
    shape: tuple[int, ...] | None = None  # if the converter dropped an axis of size 1
    restore: Callable[[Tensor], Tensor] | None = None  # its values, if the converter changed them


class ShapeError(Exception):
    """Its argument says what the tensor should have."""


def stacked(names: Sequence[str], widths: Sequence[int], stored: int) -> list[Part]:
    """The tensors that lie one after another in `stored` rows."""
    if stored != sum(widths):
        raise ShapeError(f"{sum(widths)} rows")
    if len(names) == 1:
        return [Part(names[0])]
    return [Part(name, rows) for name, rows in zip(names, torch.arange(stored).split(list(widths)), strict=True)]


def reordered(part: Part, order: Tensor) -> Part:
    """The part whose nth row is this one's `order[n]`."""
    return part._replace(rows=order if part.rows is None else part.rows[order])
