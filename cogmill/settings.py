"""Settings that come by name: the base of the validated ones, and `-i name=value` flags."""

import difflib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from cogmill import limits
from cogmill.errors import InputError, brief, first_fault


class Settings(BaseModel):
    """A frozen record whose faults become `InputError`s. Numbers may arrive as text, as flags and CSV cells do."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    other_names: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            if name not in cls.model_fields and name not in cls.other_names:
                raise unknown_name(name, list(cls.model_fields))
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            secrets = [name for name, field in cls.model_fields.items() if not field.repr]
            field, message = first_fault(error, secrets)
            raise InputError(message, field) from None

    @field_validator("*", mode="before")
    @classmethod
    def _no_flags_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("should not be true or false")
        return value


def from_json(value: Any) -> Any:
    """A value that may arrive as its JSON text, as flags and CSV cells do."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"should be JSON ({error})") from None


def to_json(value: Any, param: str) -> str:
    """A caller's value as compact JSON text, once it is known to have that form and to be within the limits."""

    def plain(other: Any) -> dict[Any, Any]:
        if not isinstance(other, Mapping):
            raise TypeError(f"it holds {brief(other)}")
        return dict(other)

    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot be written as JSON ({error})") from None
    limits.check_text(text, param)
    return text


def json_copy(value: Any, param: str) -> Any:
    """A checked copy of a caller's value, in plain JSON types. Its keys keep their order."""
    return from_json(to_json(value, param))


def assignments(pairs: Sequence[str], known: Collection[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"-i {brief(pair)} should be name=value, as in -i temperature=0")
        if name not in known:
            raise unknown_name(name, list(known))
        if name in texts:
            raise InputError(f"-i {name} is given twice", name)
        texts[name] = text
    return texts


def unknown_name(name: object, known: list[str]) -> InputError:
    close = difflib.get_close_matches(str(name)[:100], known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the names are {', '.join(known)}"
    return InputError(f"{brief(name)} is not a known name; {hint}", str(name)[:100])
