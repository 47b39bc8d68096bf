"""What `LLM` needs from a runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from cogmill.engine.loop import Runner
from cogmill.engine.residency import Tenant
from cogmill.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    """The base model, or the model with one adapter."""

    index: int  # 0 is the base
    tokenizer: Tokenizer
    vocabulary: int  # the width of its logits
    digest: bytes = b""  # of the adapter's content, by which its pages are found in the prefix cache
    scalable: bool = True  # whether `lora_scale` can apply
    weights: Callable[[], Tenant] | None = None  # for the pool; it may have to read them again


class Runtime(Runner, Protocol):
    description: str
    served: Mapping[str | None, ServedModel]  # by adapter name: those given at start
    kernel_faults: Mapping[str, str]  # the operations and features that failed on this card, and how

    def read_lora(self, path: Path) -> ServedModel:
        """One more adapter, on the caller's thread."""

    def forget_lora(self, served: ServedModel) -> None:
        """It need not be kept once its requests have ended."""

    def prefix_kind(self, prompt_length: int) -> int | None:
        """Prompts may share pages of the cache only if this is equal. None if the runtime has no such pages."""
