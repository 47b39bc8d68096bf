"""What `LLM` needs from a runtime."""

from collections.abc import Mapping
from typing import Protocol

from cogmill.adapters.loader import AdapterLoader
from cogmill.adapters.served import ServedModel
from cogmill.engine.loop import Runner


class Runtime(Runner, Protocol):
    description: str
    served: dict[str | None, ServedModel]  # by adapter name: those given at start
    kernel_faults: Mapping[str, str]  # the operations and features that failed on this card, and how
    loader: AdapterLoader | None  # of further adapters, if it can take any after start

    def prefix_kind(self, prompt_length: int) -> int | None:
        """Prompts may share pages of the cache only if this is equal. None if the runtime has no such pages."""
