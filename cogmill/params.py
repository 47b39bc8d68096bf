"""What a caller asks for."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypedDict

from pydantic import AliasChoices, BaseModel, Field, PydanticUserError, field_validator, model_validator
from pydantic.json_schema import GenerateJsonSchema

from cogmill import limits
from cogmill.errors import brief
from cogmill.settings import Settings, from_json, to_json

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]
ReasoningEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

SEEDS = 2**64
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
TOOL_MODES = ("auto", "none", "required")
TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_INT32_MAX = 2**31 - 1


class Params(Settings):
    """How to continue a prompt. docs/inputs.md gives the meaning of each field.

    `json_schema`, `tools` and `chat_template_kwargs` are held as JSON text, since the order of their keys matters.
    """

    other_names: ClassVar[tuple[str, ...]] = ("max_tokens",)

    max_new_tokens: int = Field(
        default=1024, ge=0, le=_INT32_MAX, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    min_new_tokens: int = Field(default=0, ge=-1)
    temperature: float = Field(default=0.5, ge=0, le=5)
    top_k: int = Field(default=20, ge=-1, le=_INT32_MAX)
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=5)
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
    stop_token_ids: tuple[Annotated[int, Field(ge=0, strict=True)], ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    json_schema: str | None = None
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    grammar: str | None = None
    tools: str | None = None
    tool_choice: str = "auto"  # one of `TOOL_MODES`, or a tool's name
    parallel_tool_calls: bool = True
    chat_template_kwargs: str | None = None
    continue_final_message: bool = False
    reasoning_effort: ReasoningEffort | None = None
    cache_salt: str | None = Field(default=None, max_length=limits.SALT_LENGTH, repr=False)  # a secret

    @model_validator(mode="before")
    @classmethod
    def _one_limit(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or not {"max_tokens", "max_new_tokens"} <= values.keys():
            return values
        ours, other = values["max_new_tokens"], values["max_tokens"]
        if ours != other:
            raise ValueError(f"max_new_tokens={brief(ours)} and max_tokens={brief(other)} disagree; give one")
        return {name: value for name, value in values.items() if name != "max_tokens"}

    @field_validator("top_k", "min_new_tokens")
    @classmethod
    def _one_way_to_be_off(cls, count: int) -> int:
        return max(count, 0)

    @field_validator("cache_salt")
    @classmethod
    def _empty_is_unset(cls, salt: str | None) -> str | None:
        return salt or None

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

    @field_validator("stop_token_ids", mode="before")
    @classmethod
    def _bounded_stop_tokens(cls, ids: Any) -> Any:
        ids = () if ids is None else from_json(ids)
        if not isinstance(ids, list | tuple):
            raise ValueError("should be a list of token ids")
        limits.check(len(ids), limits.STOP_TOKENS, "ids", "stop_token_ids")
        return ids

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_text(cls, schema: Any) -> str | None:
        return None if schema is None else to_json(_schema(from_json(schema)), "json_schema")

    @field_validator("choices", mode="before")
    @classmethod
    def _some_choices(cls, choices: Any) -> Any:
        if choices is not None and not (isinstance(choices := from_json(choices), list | tuple) and choices):
            raise ValueError("should be a list of one or more strings")
        return choices

    @field_validator("tools", mode="before")
    @classmethod
    def _tools_text(cls, tools: Any) -> str | None:
        tools = () if tools is None else from_json(tools)
        if not isinstance(tools, list | tuple):
            raise ValueError("should be a list of tools")
        limits.check(len(tools), limits.TOOLS, "entries", "tools")
        functions = [_function(tool, f"tools[{n}]") for n, tool in enumerate(tools)]
        names = [function["name"] for function in functions]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two tools have the name {repeated[0]!r}")
        return to_json([{"type": "function", "function": one} for one in functions], "tools") if tools else None

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _mode_or_name(cls, choice: Any) -> Any:
        choice = from_json(choice) if isinstance(choice, str) and choice.startswith("{") else choice
        match choice:
            case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
                if name in TOOL_MODES:
                    raise ValueError(f"a tool that is named {name!r} cannot be chosen; rename it")
                return name
            case str() | None:
                return "auto" if choice is None else choice
        raise ValueError(f"should be {', '.join(TOOL_MODES)}, a tool's name, or OpenAI's object that names a function")

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _variables_text(cls, variables: Any) -> str | None:
        variables = {} if variables is None else from_json(variables)
        if not isinstance(variables, Mapping):
            raise ValueError("should be an object of the template's variables")
        return to_json(variables, "chat_template_kwargs") if variables else None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_new_tokens == 0 and not self.echo:
            raise ValueError("max_new_tokens=0: should be at least 1, unless echo is on")
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens={self.min_new_tokens} is above max_new_tokens={self.max_new_tokens}")
        if self.lora is None and self.lora_scale != 1:
            raise ValueError(f"lora_scale={self.lora_scale} has no effect without an adapter: name one in lora")
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"{' and '.join(given)} cannot be given together: an answer has one constraint at most")
        if self.tool_choice not in ("auto", "none") and not self.callable_tools():
            names = ", ".join(tool["function"]["name"] for tool in json.loads(self.tools or "[]")) or "none"
            raise ValueError(f"tool_choice={brief(self.tool_choice)} leaves no tool to call; the tools are: {names}")
        return self

    @property
    def constraint(self) -> str | None:
        """The name of the one of `CONSTRAINTS` that is set."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def callable_tools(self) -> dict[str, dict[str, Any]]:
        """The schema of each tool's arguments, for the tools that `tool_choice` allows."""
        if self.tools is None or self.tool_choice == "none":
            return {}
        functions = [tool["function"] for tool in json.loads(self.tools)]
        allowed = [one for one in functions if self.tool_choice in (*TOOL_MODES, one["name"])]
        return {one["name"]: one.get("parameters", {}) for one in allowed}

    def for_answer(self, index: int) -> Self:
        """The parameters for one of several answers to a prompt: seeds count up from the given one."""
        return self if self.seed is None else self.model_copy(update={"seed": (self.seed + index) % SEEDS})


class _Closed(GenerateJsonSchema):
    """A class drops the keys that it does not know, and a small model can go on inventing them until it is cut off."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        made = super().model_schema(schema)
        return (
            made
            if schema.get("root_model")
            else made | {"additionalProperties": made.get("additionalProperties", False)}
        )


def _schema(schema: Any) -> Mapping[str, Any]:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        try:
            return schema.model_json_schema(schema_generator=_Closed)
        except PydanticUserError as error:
            raise ValueError(f"should be a class that has a JSON schema ({error.message})") from None
    if not isinstance(schema, Mapping):
        raise ValueError("should be a JSON schema, which is an object, or a pydantic model class")
    if "type" not in schema and isinstance(schema.get("schema"), Mapping):  # as a schema, it would admit any JSON
        raise ValueError("should be the schema itself, which is under the key 'schema' here")
    return schema


def _function(tool: Any, where: str) -> dict[str, Any]:
    """From a tool as OpenAI's chat route spells it, or from its function alone, as the Responses API does."""
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise ValueError(f"{where} is {brief(tool)}; only tools of the type 'function' are supported")
    beside = {key: value for key, value in tool.items() if key not in ("type", "function")}
    if not isinstance(inner := tool.get("function", {}), Mapping):
        raise ValueError(f"{where}.function should be an object")
    # Every call is held to its schema, so `strict` has nothing to add.
    function = {key: value for key, value in {**beside, **inner}.items() if value is not None and key != "strict"}
    if unknown := function.keys() - {"name", "description", "parameters", "return"}:  # the last is transformers'
        raise ValueError(f"{where} has {brief(next(iter(unknown)))}; a tool has a name, a description and parameters")
    if not isinstance(name := function.get("name"), str) or not TOOL_NAME.fullmatch(name):
        raise ValueError(f"{where} has the name {brief(name)}; a name is 1 to 128 letters, digits, '_', '-' or '.'")
    if not isinstance(function.get("description", ""), str):
        raise ValueError(f"the description of {where} should be text")
    if "parameters" in function:
        try:
            function["parameters"] = _schema(function["parameters"])
        except ValueError as error:
            raise ValueError(f"the parameters of {where} {error}") from None
    return function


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
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    skip_special_tokens: bool
    json_schema: Mapping[str, Any] | str | type[BaseModel] | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | str | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | str | None
    continue_final_message: bool
    reasoning_effort: ReasoningEffort | None
    cache_salt: str | None
    max_tokens: int


class BatchKeywords(ParamsKeywords, total=False):
    n: int
    progress: bool
    cache: str | os.PathLike[str] | None
    force: bool
    cache_only: bool
