"""Reading a body's fields. Each is honoured, or ignored because that changes no answer, or refused by name."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cogmill.errors import InputError, brief, kind_of
from cogmill.serving.http.errors import UnknownModelError
from cogmill.settings import unknown_name

_MODELS_SHOWN = 20


@dataclass(frozen=True)
class Fields:
    """The fields that one JSON object may have."""

    honoured: Collection[str] = ()
    ignored: Collection[str] = ()
    lacking: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # each with the values that ask for nothing

    def read(self, given: Any, where: str = "") -> dict[str, Any]:
        """The honoured fields that are not null. `where` is the object's place in the body."""
        if not isinstance(given, dict):
            raise InputError(f"{where or 'the body'} should be a JSON object, not {kind_of(given)}", where or None)
        found, prefix = {}, f"{where}." if where else ""
        for name, value in given.items():
            if value is None:
                continue
            if name in self.honoured:
                found[name] = value
            elif name in self.ignored:
                continue
            elif name not in self.lacking:
                raise unknown_name(prefix + name, [prefix + known for known in (*self.honoured, *self.ignored)])
            elif value not in self.lacking[name]:
                raise InputError(f"{prefix}{name}={brief(value)} is not supported by this server", prefix + name)
        return found


def flag(fields: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if not isinstance(value := fields.get(name, default) or False, bool):
        raise InputError(f"{name}={brief(value)}: should be true or false", name)
    return value


def optional_text(fields: Mapping[str, Any], name: str) -> str | None:
    if not isinstance(value := fields.get(name), str | None):
        raise InputError(f"{name} should be text, not {kind_of(value)}", name)
    return value


def lora_of(fields: Mapping[str, Any], models: Sequence[str]) -> str | None:
    """The adapter that `model` names. `models` is the served name, then the adapters'.

    The served name is the default. It means the base, unless an adapter has it too.
    """
    if (model := fields.get("model", models[0])) not in models:
        shown = ", ".join(dict.fromkeys(models[:_MODELS_SHOWN])) + (", ..." if len(models) > _MODELS_SHOWN else "")
        raise UnknownModelError(f"model={brief(model)} is not served here; the models are {shown}", "model")
    return str(model) if model in models[1:] else None
