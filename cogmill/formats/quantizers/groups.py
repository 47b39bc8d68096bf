"""What the formats with one width and a scale for each group have in common."""

import torch
from torch import Tensor

from cogmill.formats.blocks import BlockKind, BlockQuantized
from cogmill.formats.quantized import Outline, Quantized, block_outline
from cogmill.formats.tensors import Tensors

INDICES = ("int32", "int64", "int16")


def grouped(codes: Tensor, scales: Tensor, zeros: Tensor, bits: int, group: Tensor) -> Quantized:
    """Build a matrix from codes [K, N] in natural order, and the group of each input."""
    order = torch.argsort(group, stable=True)
    return Quantized(
        codes=codes if torch.equal(group[order], group) else codes[order.to(codes.device)],
        scales=scales,
        zeros=zeros,
        bits=torch.full((len(scales),), bits),
        sizes=torch.bincount(group, minlength=len(scales)),
        order=order,
    )


def read_scales(tensors: Tensors, name: str, device: torch.device) -> Tensor:
    scales = tensors.read(name).to(device).half()
    if not scales.isfinite().all():
        raise tensors.fault(name, "holds values that are not finite in float16")
    return scales


def finite(matrix: BlockQuantized, tensors: Tensors, scales: str) -> BlockQuantized:
    """Return the matrix, once the tensor `scales` is known to give it no weight that a kernel cannot hold."""
    if not matrix.fits_float16():
        raise tensors.fault(scales, "has scales that give weights which are not finite in float16")
    return matrix


def nibbles(packed: Tensor, *, high_first: bool = False) -> Tensor:
    """Turn uint8 [..., n] into [..., 2 n], with a byte for each half of a byte."""
    low, high = packed & 15, packed >> 4
    return torch.stack([high, low] if high_first else [low, high], -1).flatten(-2)


def check_fp4(tensors: Tensors, module: str, inputs: int, outputs: int, kind: BlockKind, scales: str) -> Outline:
    """Check a matrix of 4-bit floats, whose scales have the type `scales`."""
    name = _fp4_name(tensors, module)
    if inputs % kind.group:
        raise tensors.fault(name, f"needs a multiple of {kind.group} inputs, and the model's config gives {inputs}")
    tensors.expect(name, ["uint8"], outputs, inputs // 2)
    tensors.expect(f"{module}.weight_scale", [scales], outputs, inputs // kind.group)
    return block_outline(inputs, outputs, kind)


def fp4_codes(tensors: Tensors, module: str, device: torch.device) -> Tensor:
    return nibbles(tensors.read(_fp4_name(tensors, module)).to(device))


def _fp4_name(tensors: Tensors, module: str) -> str:
    packed, plain = f"{module}.weight_packed", f"{module}.weight"
    if packed in tensors and plain in tensors:
        raise tensors.fault(packed, f"contradicts {plain}")
    return packed if packed in tensors else plain


def read_groups(tensors: Tensors, name: str, groups: int, unset: int) -> Tensor | None:
    """The group of each input, unless the table is absent or holds nothing but `unset`."""
    if name not in tensors or ((group := tensors.read(name).long()) == unset).all():
        return None
    if not torch.equal(group.unique(), torch.arange(groups)):
        raise tensors.fault(name, f"should use each of the groups 0 to {groups - 1} and no other")
    return group


def consecutive_groups(tensors: Tensors, scales: str, inputs: int, groups: int, likeliest: int | None) -> Tensor:
    # The last group may be short, so the count alone does not fix the size. Quantizers use powers of two.
    for size in (likeliest, *(2**n for n in range(3, 17)), inputs // groups):
        if size and -(-inputs // size) == groups:
            return torch.arange(inputs) // size
    raise tensors.fault(scales, f"has {groups} groups, which no group size gives for {inputs} inputs")
