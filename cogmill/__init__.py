"""Stream text from quantized language models, with LoRA adapters chosen per request."""

from typing import TYPE_CHECKING

from cogmill.errors import (
    BusyError,
    CacheMissError,
    CogmillError,
    ContextLengthError,
    EngineError,
    InputError,
    ModelError,
)
from cogmill.params import Params
from cogmill.result import Chunk, Completion, TokenLogprob, ToolCall, ToolCallDelta
from cogmill.version import __version__

if TYPE_CHECKING:
    from cogmill.llm import LLM

__all__ = [
    "LLM",
    "BusyError",
    "CacheMissError",
    "Chunk",
    "CogmillError",
    "Completion",
    "ContextLengthError",
    "EngineError",
    "InputError",
    "ModelError",
    "Params",
    "TokenLogprob",
    "ToolCall",
    "ToolCallDelta",
    "__version__",
]


def __getattr__(name: str) -> object:
    """`LLM` brings in torch, which `cogmill --help` and a mistyped flag should not wait for."""
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cogmill.llm import LLM

    return LLM
