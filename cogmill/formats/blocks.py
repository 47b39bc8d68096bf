"""Block-quantized matrices: GGUF's types, NF4 and the 4-bit floats.

Their inputs are in natural order, in groups of one size. A weight is `value(code) * scale - offset`, where its group
has the scale and the offset.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

SUPER_BLOCK = 256  # inputs that share a step
# The values of e2m1 floats, doubled so that they are integers. Their scales are held halved.
E2M1 = (0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 0.0, -1.0, -2.0, -3.0, -4.0, -6.0, -8.0, -12.0)
_OUTPUTS_AT_ONCE = 1024  # that are held in float32


@dataclass(frozen=True)
class BlockKind:
    """How codes become weights. Matrices of one kind can be multiplied as one."""

    bits: int
    group: int  # 16, 32 or 64 inputs
    offsets: bool = False
    # 16: scales and offsets are float16. 8 or 4: they are integer multiples of their super-block's two steps.
    scale_bits: int = 16
    table: tuple[float, ...] = ()  # the value of each of 16 codes; with no table, a value is `code - centre`

    @property
    def centre(self) -> int:
        return 0 if self.offsets or self.table else 1 << (self.bits - 1)

    def float16_table(self, bias: float = 0) -> bytes:
        """The table's values plus `bias`, as the bytes of float16s."""
        return struct.pack(f"<{len(self.table)}e", *(value + bias for value in self.table))

    @property
    def stepped(self) -> bool:
        return self.scale_bits < 16

    @property
    def bits_per_weight(self) -> float:
        """The room that a weight takes in memory, on any device, with its share of scales, offsets and steps."""
        in_group = 2 * self.scale_bits if self.offsets else self.scale_bits
        return self.bits + in_group / self.group + (32 / SUPER_BLOCK if self.stepped else 0)


MXFP4, NVFP4 = BlockKind(4, 32, table=E2M1), BlockKind(4, 16, table=E2M1)


def mx_scales(exponents: Tensor) -> Tensor:
    """Turn MXFP4's uint8 exponents into float16 scales for `E2M1`. One that is too large becomes infinite."""
    return torch.exp2(exponents.float() - 128).half()


@dataclass(frozen=True)
class BlockQuantized:
    """A matrix of N outputs and K inputs in G groups. Codes take a byte each, so this form lives only while loading."""

    kind: BlockKind
    codes: Tensor  # uint8 [N, K]
    scales: Tensor  # [N, G]: float16, or int8 multiples
    offsets: Tensor | None = None  # like the scales
    steps: Tensor | None = None  # float16 [N, K / 256, 2]: that of the scales, and that of the offsets

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        """The matrix with the same change to each of its tensors."""
        changed: dict[str, Any] = {name: change(one) for name, one in vars(self).items() if isinstance(one, Tensor)}
        return replace(self, **changed)

    def columns(self, index: Tensor) -> Self:
        """The matrix made of the given outputs."""
        index = index.to(self.codes.device)
        return self.changed(lambda tensor: tensor[index])

    def rows(self, first: int, count: int) -> Self:
        """The matrix of some consecutive outputs, which shares this one's memory."""
        return self.changed(lambda tensor: tensor[first : first + count])

    def float_scales(self) -> tuple[Tensor, Tensor]:
        """The scales and the offsets, exactly, as float32 [N, G]."""
        scales = self.scales.float()
        offsets = torch.zeros_like(scales) if self.offsets is None else self.offsets.float()
        if self.steps is None:
            return scales, offsets
        steps = self.steps.float().repeat_interleave(SUPER_BLOCK // self.kind.group, 1)
        return scales * steps[..., 0], offsets * steps[..., 1]

    def fits_float16(self) -> bool:
        """Whether every weight that its scales allow is finite in float16."""
        largest = max(map(abs, self.kind.table), default=self.kind.centre or 2**self.kind.bits)
        bounds = []
        for first in range(0, len(self.codes), _OUTPUTS_AT_ONCE):
            scales, offsets = self.rows(first, _OUTPUTS_AT_ONCE).float_scales()
            bounds.append(scales.abs().max() * largest + offsets.abs().max())
        return bool(torch.stack(bounds).half().isfinite().all())

    def dequantize(self, dtype: torch.dtype = torch.float16) -> Tensor:
        """The weights as [N, K]. They are worked out in float32, a few outputs at a time."""
        device, (outputs, inputs) = self.codes.device, self.codes.shape
        table = self.kind.table or [code - self.kind.centre for code in range(2**self.kind.bits)]
        values = torch.tensor(table, dtype=torch.float32, device=device)
        weights = torch.empty(outputs, inputs, dtype=dtype, device=device)
        for first in range(0, outputs, _OUTPUTS_AT_ONCE):
            part = self.rows(first, _OUTPUTS_AT_ONCE)
            scales, offsets = part.float_scales()
            groups = values[part.codes.int()].view(*scales.shape, self.kind.group)
            weights[first : first + len(groups)] = groups.mul_(scales[..., None]).sub_(offsets[..., None]).flatten(1)
        return weights
