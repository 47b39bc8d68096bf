"""The KV cache's layout. Besides this file, only `triton/kv_cache.py` and `cpu/kv_cache.h` know it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

PAGE = 64  # tokens in a page


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values. A slot holds one token's, and page n is the slots from n * PAGE on."""

    data: Tensor  # [slots, 2, KV heads, head_dim]: the keys, then the values

    @classmethod
    def allocate(cls, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> Self:
        return cls(torch.empty(pages * PAGE, 2, kv_heads, head_dim, dtype=dtype, device=device))

    @property
    def kv_heads(self) -> int:
        return self.data.shape[2]

    @property
    def head_dim(self) -> int:
        return self.data.shape[3]

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.data.nbytes // len(self.data)

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        self.data[slots] = torch.stack([keys, values], 1)

    def read(self, slots: Tensor) -> tuple[Tensor, ...]:
        """A copy of the keys and one of the values, each [slots, KV heads, head_dim]."""
        return self.data.index_select(0, slots).unbind(1)

    def read_pages(self, pages: Tensor) -> tuple[Tensor, ...]:
        """The same for whole pages, in float32."""
        tokens = self.data.view(len(self.data) // PAGE, -1).index_select(0, pages)
        return tokens.view(-1, *self.data.shape[1:]).float().unbind(1)
