"""The KV cache's layout. Besides this file, only `triton/kv_cache.py` and `cpu/src/kv_cache.h` know it.

At 8 bits, each head of each token has a scale of its own, which takes its largest channel to 127. So what a slot holds
depends on its token alone, and every reader, a prompt included, gets the same rounded values. A CPU holds 16 bits in
the same way, since such integers are several times as exact as float16 and cannot overflow.
"""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

PAGE = 64  # tokens in a page
LARGEST_CODE = 127


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values. A slot holds one token's, and page n is the slots from n * PAGE on."""

    data: Tensor  # [slots, 2, KV heads, head_dim]: the keys, then the values
    scales: Tensor | None = None  # float32 [slots, 2, KV heads], if `data` is int8
    widened: torch.dtype | None = None  # the type that int8 stands for

    @classmethod
    def allocate(
        cls, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device, bits: int = 16
    ) -> "KVCache":
        if dtype == torch.float32:
            shape = pages, kv_heads, 2, PAGE
            codes = torch.empty(*shape, head_dim, dtype=torch.int8 if bits == 8 else torch.int16, device=device)
            return HeadMajorCache(codes, torch.empty(shape, device=device), dtype)
        data = torch.empty(pages * PAGE, 2, kv_heads, head_dim, dtype=torch.int8 if bits == 8 else dtype, device=device)
        return cls(data, data.new_empty(data.shape[:3], dtype=torch.float32), dtype) if bits == 8 else cls(data)

    @property
    def kv_heads(self) -> int:
        return self.data.shape[2]

    @property
    def head_dim(self) -> int:
        return self.data.shape[3]

    @property
    def bits(self) -> int:
        return 8 * self.data.itemsize

    @property
    def dtype(self) -> torch.dtype:
        """Of the queries, and of what `read` returns."""
        return self.widened or self.data.dtype

    @property
    def bytes_per_token(self) -> int:
        return (self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)) // len(self.data)

    def blank(self) -> Self:
        """Another of the same kind, all zeros."""
        scales = None if self.scales is None else torch.zeros_like(self.scales)
        return type(self)(torch.zeros_like(self.data), scales, self.widened)

    def clear(self, pages: range) -> None:
        slots = slice(pages.start * PAGE, pages.stop * PAGE)
        self.data[slots].zero_()
        if self.scales is not None:
            self.scales[slots].zero_()

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """From float32, or from the cache's own type."""
        heads = torch.stack([keys, values], 1)
        if self.scales is not None:
            self.scales[slots] = scales = heads.float().abs().amax(3) / LARGEST_CODE
            heads = (heads / scales[..., None]).nan_to_num(0).round()
        self.data[slots] = heads.to(self.data.dtype)

    def read(self, slots: Tensor) -> tuple[Tensor, ...]:
        """A copy of the keys and one of the values, each [slots, KV heads, head_dim]."""
        heads = self.data.index_select(0, slots)
        if self.scales is not None:
            scales = self.scales.index_select(0, slots)[..., None]
            heads = torch.mul(heads, scales, out=torch.empty_like(heads, dtype=self.dtype))
        return heads.unbind(1)

    def read_pages(self, pages: Tensor) -> tuple[Tensor, ...]:
        """The same for whole pages, in float32."""

        def gathered(held: Tensor) -> Tensor:
            return held.view(len(held) // PAGE, -1).index_select(0, pages).view(-1, *held.shape[1:]).float()

        heads = gathered(self.data)
        return (heads if self.scales is None else heads.mul_(gathered(self.scales)[..., None])).unbind(1)


@dataclass(frozen=True)
class HeadMajorCache(KVCache):
    """The layout for float32 arithmetic, in which each head's share of a page is one run of memory.

    `data` is integers [pages, KV heads, 2, PAGE, head_dim], and `scales` [pages, KV heads, 2, PAGE]. The values come
    first. The keys are stored transposed, as [head_dim, PAGE], so that a vector holds one channel of several tokens.
    """

    scales: Tensor = field()

    @property
    def kv_heads(self) -> int:
        return self.data.shape[1]

    @property
    def head_dim(self) -> int:
        return self.data.shape[4]

    @property
    def bytes_per_token(self) -> int:
        return (self.data.nbytes + self.scales.nbytes) // (len(self.data) * PAGE)

    def clear(self, pages: range) -> None:
        self.data[pages.start : pages.stop].zero_()
        self.scales[pages.start : pages.stop].zero_()

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        places = slots // PAGE, slots % PAGE
        for heads, (codes, scales) in zip((keys, values), self._halves(), strict=True):
            scales[places] = own = heads.abs().amax(2) / torch.iinfo(codes.dtype).max
            codes[places] = (heads / own[..., None]).nan_to_num(0).round().to(codes.dtype)

    def read(self, slots: Tensor) -> tuple[Tensor, ...]:
        places = slots // PAGE, slots % PAGE
        return tuple(codes[places] * scales[places][..., None] for codes, scales in self._halves())

    def read_pages(self, pages: Tensor) -> tuple[Tensor, ...]:
        return tuple((codes[pages] * scales[pages][..., None]).flatten(0, 1) for codes, scales in self._halves())

    def _halves(self) -> list[tuple[Tensor, Tensor]]:
        """Views of the keys and of the values: codes [pages, PAGE, KV heads, head_dim], and their scales."""
        values, keys = self.data.unbind(2)
        value_scales, key_scales = self.scales.permute(2, 0, 3, 1)
        keys = keys.view(*keys.shape[:2], self.head_dim, PAGE).permute(0, 3, 1, 2)
        return [(keys, key_scales), (values.transpose(1, 2), value_scales)]
