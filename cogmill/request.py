"""What a caller asks for."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self, TypeAlias, TypedDict

from pydantic import Field, field_validator, model_validator

from cogmill import limits
from cogmill.settings import Settings

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]

SEEDS = 2**64
_INT32_MAX = 2**31 - 1


class Params(Settings):
    """How to continue a prompt. docs/inputs.md gives the meaning of each field."""

    max_new_tokens: int = Field(default=1024, ge=0, le=_INT32_MAX)
    min_new_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=0.5, ge=0, le=5)
    top_k: int = Field(default=20, ge=0, le=_INT32_MAX)
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.15, ge=0.01, le=5)
    repetition_range: int = Field(default=256, ge=0, le=_INT32_MAX)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field(default={})
    seed: int | None = Field(default=None, ge=0, lt=SEEDS)
    stop: tuple[str, ...] = ()
    lora: str | None = None
    lora_scale: float = Field(default=1.0, ge=-10, le=10)
    logprobs: int | None = Field(default=None, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool = False
    token_healing: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _bounded_bias(cls, bias: Any) -> Any:
        if isinstance(bias, Mapping):
            limits.check(len(bias), limits.BIAS_ENTRIES, "entries", "logit_bias")
        return {} if bias is None else bias

    @field_validator("stop", mode="before")
    @classmethod
    def _bounded_stops(cls, stop: Any) -> Any:
        stop = () if stop is None else (stop,) if isinstance(stop, str) else stop
        if not isinstance(stop, list | tuple):
            raise ValueError("should be a string or a list of strings")
        limits.check(len(stop), limits.STOP_STRINGS, "strings", "stop")
        for text in stop:
            if isinstance(text, str):
                limits.check(len(text), limits.STOP_LENGTH, "characters in one string", "stop")
        return [text for text in stop if text != ""]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_new_tokens == 0 and not self.echo:
            raise ValueError("max_new_tokens=0: should be at least 1, unless echo is on")
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens={self.min_new_tokens} is above max_new_tokens={self.max_new_tokens}")
        if self.lora is None and self.lora_scale != 1:
            raise ValueError(f"lora_scale={self.lora_scale} has no effect without an adapter: name one in lora")
        return self

    def for_answer(self, index: int) -> Self:
        """The parameters for one of several answers to a prompt: seeds count up from the given one."""
        return self if self.seed is None else self.model_copy(update={"seed": (self.seed + index) % SEEDS})


class ParamsKeywords(TypedDict, total=False):
    """The fields of `Params` as keywords, for editors and type checkers."""

    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    repetition_range: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    lora: str | None
    lora_scale: float
    logprobs: int | None
    echo: bool
    token_healing: bool


class BatchKeywords(ParamsKeywords, total=False):
    n: int
    progress: bool
    cache: str | os.PathLike[str] | None
    force: bool
    cache_only: bool
