"""What a request runs on."""

from collections.abc import Callable
from dataclasses import dataclass

from cogmill.adapters.files import AdapterFiles
from cogmill.engine.adapter_slots import AdapterSlot
from cogmill.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    """The base model, or the model with one adapter."""

    tokenizer: Tokenizer
    vocabulary: int  # the width of its logits
    files: AdapterFiles | None = None  # None for the base
    index: int = 0  # its number among those given at start, where the runtime holds a part of it; otherwise 0
    scalable: bool = True  # whether `lora_scale` can apply
    weights: Callable[[], AdapterSlot] | None = None  # for the pool; it may have to read them again

    @property
    def digest(self) -> bytes:
        return b"" if self.files is None else self.files.digest
