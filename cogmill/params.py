"""What a caller asks for."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import AliasChoices, BaseModel, Field, PydanticUserError, field_validator, model_validator
from pydantic.json_schema import GenerateJsonSchema

from cogmill import limits
from cogmill.errors import brief
from cogmill.settings import Settings, from_json, json_copy

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]
JsonObject: TypeAlias = dict[str, Any]
ReasoningEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

SEEDS = 2**64
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
TOOL_MODES = ("auto", "none", "required")
TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_INT32_MAX = 2**31 - 1
NO_LIMIT = _INT32_MAX  # as `max_new_tokens`: the answer may fill the context


class Params(Settings):
    """How to continue a prompt. docs/inputs.md has the details of each field.

    Nested values are private copies, in plain JSON types. Answers and threads share them, so nothing may change them.
    """

    other_names: ClassVar[tuple[str, ...]] = ("max_tokens",)

    max_new_tokens: int = Field(
        default=1024,
        ge=0,
        le=_INT32_MAX,
        validation_alias=AliasChoices("max_new_tokens", "max_tokens"),
        description="The most tokens to generate.",
    )
    min_new_tokens: int = Field(default=0, ge=-1, description="Nothing ends the text before so many tokens.")
    temperature: float = Field(default=0.5, ge=0, le=5, description="Higher is more random, and 0 is greedy.")
    top_k: int = Field(default=20, ge=-1, le=_INT32_MAX, description="Draw from so many tokens, or all for 0.")
    top_p: float = Field(default=1.0, ge=0, le=1, description="Draw from the likeliest tokens that add up to this.")
    min_p: float = Field(default=0.0, ge=0, le=1, description="Drop tokens below this share of the likeliest.")
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=5, description="Above 1, repeats are less likely.")
    repetition_range: int = Field(
        default=256, ge=0, le=_INT32_MAX, description="The latest tokens that repetition_penalty looks at."
    )
    presence_penalty: float = Field(default=0.0, ge=-2, le=2, description="Taken once off a token in the answer.")
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2, description="Taken off a token for each use of it.")
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, description="An object of token ids and what to add to their logits."
    )
    seed: int | None = Field(default=None, ge=0, lt=SEEDS, description="The same seed gives the same answer.")
    stop: tuple[str, ...] = Field(default=(), description="A string that ends the text, or a list of them.")
    lora: str | None = Field(default=None, description="The name of the adapter to apply.")
    lora_scale: float = Field(default=1.0, ge=-10, le=10, description="The strength of the adapter.")
    logprobs: int | None = Field(
        default=None, ge=0, le=limits.TOP_LOGPROBS, description="Score each token, and so many alternatives."
    )
    echo: bool = Field(default=False, description="Begin the text with the prompt.")
    token_healing: bool = Field(default=False, description="Draw the prompt's last token again, so a word may go on.")
    stop_token_ids: tuple[Annotated[int, Field(ge=0, strict=True)], ...] = Field(
        default=(), description="A list of tokens that end the text."
    )
    ignore_eos: bool = Field(default=False, description="The model's own end tokens do not end the text.")
    skip_special_tokens: bool = Field(default=True, description="Leave special tokens out of the text.")
    json_schema: JsonObject | None = Field(default=None, description="A JSON schema that the answer follows.")
    lenient_schema: bool = Field(default=False, description="Leave to the model what json_schema cannot enforce.")
    regex: str | None = Field(default=None, description="A regular expression that the answer matches.")
    choices: tuple[str, ...] | None = Field(default=None, description="A list of the answers that are allowed.")
    grammar: str | None = Field(default=None, description="A Lark grammar that the answer follows.")
    tools: tuple[JsonObject, ...] | None = Field(default=None, description="A list of functions, in OpenAI's form.")
    tool_choice: str = Field(default="auto", description="auto, none, required or a tool's name.")
    parallel_tool_calls: bool = Field(default=True, description="Allow several calls in one answer.")
    chat_template_kwargs: JsonObject | None = Field(default=None, description="An object of the template's variables.")
    continue_final_message: bool = Field(default=False, description="Go on with the assistant's last message.")
    reasoning_effort: ReasoningEffort | None = Field(
        default=None, description="For the chat template. none turns thinking off."
    )
    cache_salt: str | None = Field(
        default=None,
        max_length=limits.SALT_LENGTH,
        repr=False,  # it is a secret
        description="Requests share cached prefixes only with those of the same salt.",
    )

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
    def _plain_schema(cls, schema: Any) -> Any:
        return None if schema is None else json_copy(_schema(from_json(schema)), "json_schema")

    @field_validator("choices", mode="before")
    @classmethod
    def _some_choices(cls, choices: Any) -> Any:
        if choices is not None and not (isinstance(choices := from_json(choices), list | tuple) and choices):
            raise ValueError("should be a list of one or more strings")
        return choices

    @field_validator("tools", mode="before")
    @classmethod
    def _plain_tools(cls, tools: Any) -> Any:
        tools = () if tools is None else from_json(tools)
        if not isinstance(tools, list | tuple):
            raise ValueError("should be a list of tools")
        limits.check(len(tools), limits.TOOLS, "entries", "tools")
        functions = [_function(tool, f"tools[{n}]") for n, tool in enumerate(tools)]
        names = [function["name"] for function in functions]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two tools have the name {repeated[0]!r}")
        return json_copy([{"type": "function", "function": one} for one in functions], "tools") if tools else None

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
    def _plain_variables(cls, variables: Any) -> Any:
        variables = {} if variables is None else from_json(variables)
        if not isinstance(variables, Mapping):
            raise ValueError("should be an object of the template's variables")
        return json_copy(variables, "chat_template_kwargs") if variables else None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_new_tokens == 0 and not self.echo:
            raise ValueError("max_new_tokens=0: should be at least 1, unless echo is on")
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens={self.min_new_tokens} is above max_new_tokens={self.max_new_tokens}")
        if self.lora is None and self.lora_scale != 1:
            raise ValueError(f"lora_scale={self.lora_scale} has no effect without an adapter, and none was chosen")
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"{' and '.join(given)} cannot be given together: an answer has one constraint at most")
        if self.tool_choice not in ("auto", "none") and not self.callable_tools():
            names = ", ".join(tool["function"]["name"] for tool in self.tools or ()) or "none"
            raise ValueError(f"tool_choice={brief(self.tool_choice)} leaves no tool to call; the tools are: {names}")
        return self

    @property
    def constraint(self) -> str | None:
        """The name of the one of `CONSTRAINTS` that is set."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def callable_tools(self) -> dict[str, JsonObject]:
        """The schema of each tool's arguments, for the tools that `tool_choice` allows."""
        if self.tools is None or self.tool_choice == "none":
            return {}
        functions = [tool["function"] for tool in self.tools]
        allowed = [one for one in functions if self.tool_choice in (*TOOL_MODES, one["name"])]
        return {one["name"]: one.get("parameters", {}) for one in allowed}

    def for_answer(self, index: int) -> Self:
        """The parameters for one of several answers to a prompt: seeds count up from the given one."""
        return self if self.seed is None else self.model_copy(update={"seed": (self.seed + index) % SEEDS})


class _Closed(GenerateJsonSchema):
    """Writes a class's schema with no other keys allowed, since the class would drop them."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        made = super().model_schema(schema)
        if not schema.get("root_model"):
            made.setdefault("additionalProperties", False)
        return made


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
    """The function of a tool. It may be spelt on OpenAI's chat route, or flat, as in the Responses API."""
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise ValueError(f"{where} is {brief(tool)}; only tools of the type 'function' are supported")
    beside = {key: value for key, value in tool.items() if key not in ("type", "function")}
    if not isinstance(inner := tool.get("function", {}), Mapping):
        raise ValueError(f"{where}.function should be an object")
    function = {key: value for key, value in {**beside, **inner}.items() if value is not None}
    if not isinstance(strict := function.pop("strict", False), bool):
        raise ValueError(f"{where} has strict={brief(strict)}, which should be true or false")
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
    return function | {"strict": True} if strict else function


def without_strict(function: Mapping[str, Any]) -> dict[str, Any]:
    """A tool's function as the model is shown it."""
    return {key: value for key, value in function.items() if key != "strict"}
