"""An adapter as the kernels read it: one run of bytes, which works from any place in the pool.

    directory   int32 [sites, PARTS, FIELDS]
    then, for each part that the adapter changes:
      a         [rank, K'], in the product's input order
      b         [rank, the part's columns], without the scale
      extras    float32 [2, the part's columns]: DoRA's factor less 1, and the bias; only if there is either
    then, for each product of a mixture's experts that it changes:
      experts   all of this again, in which each expert is a site

Places and offsets count units. An offset is from the adapter's own start, and place 0 means no adapter.
"""

import struct
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from cogmill.kernels.layout import padded

UNIT = 64  # bytes
PARTS, FIELDS = 3, 8
# A part's entry in the directory. SCALE is a float32's bits, TYPE indexes `TYPES`, and EXTRAS is 0 if there are none.
# EXPERTS is in the first part of the experts' site, and is 0 if they are left alone.
A, B, RANK, SCALE, EXTRAS, TYPE, EXPERTS = range(7)
TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Update(NamedTuple):
    """To one part of a product."""

    a: Tensor
    b: Tensor
    scale: float
    extras: Tensor | None = None


def units(size: int) -> int:
    return padded(size, UNIT) // UNIT


def directory_bytes(sites: int) -> int:
    return padded(sites * PARTS * FIELDS * 4, UNIT)


def pack(sites: int, updates: Mapping[tuple[int, int], Update], experts: Mapping[int, Tensor] | None = None) -> Tensor:
    """uint8, from the updates by site and part, and the experts' packed ones by site. A tensor is stored once."""
    directory = torch.zeros(sites, PARTS, FIELDS, dtype=torch.int32)
    pieces, size, entries = {id(directory): (0, directory)}, units(directory.nbytes), directory.numpy()

    def append(tensor: Tensor) -> int:
        nonlocal size
        if id(tensor) not in pieces:
            pieces[id(tensor)] = size, tensor
            size += units(tensor.nbytes)
        return pieces[id(tensor)][0]

    for where, (a, b, scale, extras) in updates.items():
        (bits,) = struct.unpack("i", struct.pack("f", scale))
        entry = [append(a), append(b), len(a), bits, 0 if extras is None else append(extras), TYPES.index(a.dtype)]
        entries[where][: len(entry)] = entry
    for site, own in (experts or {}).items():
        entries[site, 0, EXPERTS] = append(own)
    packed = torch.zeros(size * UNIT, dtype=torch.uint8)
    for start, tensor in pieces.values():
        _view(packed, start, tensor.dtype, *tensor.shape).copy_(tensor)
    return packed


def unpack(pool: Tensor, place: int, site: int, part: int, inputs: int, columns: int) -> Update:
    """Views of the pool. The rank is 0 for a part that the adapter leaves alone."""
    entry = _view(pool, place, torch.int32, site + 1, PARTS, FIELDS)[site, part].tolist()
    dtype, (scale,) = TYPES[entry[TYPE]], struct.unpack("f", struct.pack("i", entry[SCALE]))
    return Update(
        _view(pool, place + entry[A], dtype, entry[RANK], inputs),
        _view(pool, place + entry[B], dtype, entry[RANK], columns),
        scale,
        _view(pool, place + entry[EXTRAS], torch.float32, 2, columns) if entry[EXTRAS] else None,
    )


def experts_place(pool: Tensor, place: int, site: int) -> int:
    """Where the adapter's updates to the experts at this site lie, or 0 if it has none."""
    offset = int(_view(pool, place, torch.int32, site + 1, PARTS, FIELDS)[site, 0, EXPERTS]) if place else 0
    return place + offset if offset else 0


def _view(data: Tensor, start: int, dtype: torch.dtype, *shape: int) -> Tensor:
    return data[start * UNIT :].view(dtype)[: torch.Size(shape).numel()].view(shape)
