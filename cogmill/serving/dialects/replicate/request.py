"""From a request to create a prediction to its inputs. As on Replicate, only the schema is checked before it starts."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cogmill import limits
from cogmill.errors import InputError, brief, kind_of
from cogmill.serving.dialects.fields import Fields, optional_text
from cogmill.settings import unknown_name

_CREATE = Fields(("version", "input"), ("stream", "webhook_events_filter"))
_WEBHOOKS = ("webhook", "webhook_completed")
_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "string": ("text", (str,)),
    "integer": ("a whole number", (int,)),
    "number": ("a number", (int, float)),
    "boolean": ("true or false", (bool,)),
    "object": ("an object", (dict,)),
    "array": ("a list", (list,)),
}
_WAIT = re.compile(r"(?:^|,)\s*wait\s*(?:=\s*(\d{1,9})\s*)?(?:$|[,;])")
_DURATION = re.compile(r"(?:(\d{1,9})h)?(?:(\d{1,9})m)?(?:(\d{1,9})s?)?")
_LONGEST_WAIT = 60  # seconds, as on Replicate


class PredictionRequest(NamedTuple):
    version: str | None
    inputs: dict[str, Any]  # all of them, with the defaults
    given: str  # those that the caller gave, as JSON


def parse_prediction(properties: Mapping[str, Mapping[str, Any]], body: Any) -> PredictionRequest:
    """`properties` are the schemas of the predictor's inputs."""
    for name in _WEBHOOKS:
        if isinstance(body, dict) and body.pop(name, None):
            raise InputError(f"{name} is not supported, since this server posts nowhere; poll or stream instead", name)
    fields = _CREATE.read(body)
    if not isinstance(given := fields.get("input"), dict):
        raise InputError(f"input should be a JSON object, not {kind_of(given)}", "input")
    _check_size(given)
    inputs = {name: schema["default"] for name, schema in properties.items()}
    for name, value in given.items():
        if name not in properties:
            raise unknown_name(name, list(properties))
        inputs[name] = _checked(name, value, properties[name])
    version = optional_text(fields, "version")
    limits.check(len(version or ""), 256, "characters", "version")
    try:
        return PredictionRequest(version, inputs, json.dumps(given, allow_nan=False))
    except ValueError:
        raise InputError("input holds NaN or Infinity, which are not JSON", "input") from None


def wait_seconds(headers: Mapping[str, str]) -> int:
    """For how long `Prefer: wait` asks that the reply be held."""
    if (found := _WAIT.search(headers.get("prefer", ""))) is None:
        return 0
    return min(int(found[1] or _LONGEST_WAIT), _LONGEST_WAIT)


def cancel_after(headers: Mapping[str, str]) -> int | None:
    """The seconds after which the prediction is to be cancelled."""
    if not (text := headers.get("cancel-after")):
        return None
    if (found := _DURATION.fullmatch(text)) is None:
        raise InputError(f"Cancel-After={brief(text)}: should be a time such as 90, 30s, 5m or 1h30m")
    hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return hours * 3600 + minutes * 60 + seconds


def _checked(name: str, value: Any, schema: Mapping[str, Any]) -> Any:
    """Cog refuses null even for an optional input, so code that sends one would fail once it is shipped."""
    if schema.get("type") == "integer" and isinstance(value, float) and value.is_integer():
        value = int(value)
    if not _fits(value, schema):
        raise InputError(f"{name} should be {_wanted(schema)}, not {kind_of(value)}", name)
    if "minimum" in schema and value < schema["minimum"]:
        raise InputError(f"{name}={brief(value)}: should be {schema['minimum']} or more", name)
    if "maximum" in schema and value > schema["maximum"]:
        raise InputError(f"{name}={brief(value)}: should be {schema['maximum']} or less", name)
    return value


def _fits(value: Any, schema: Mapping[str, Any]) -> bool:
    if "anyOf" in schema:
        return any(_fits(value, choice) for choice in schema["anyOf"])
    _, types = _TYPES[schema["type"]]
    return type(value) in types and ("items" not in schema or all(_fits(item, schema["items"]) for item in value))


def _wanted(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        return ", or ".join(map(_wanted, schema["anyOf"]))
    words, _ = _TYPES[schema["type"]]
    return f"{words} in which each entry is {_wanted(schema['items'])}" if "items" in schema else words


def _check_size(given: dict[str, Any]) -> None:
    """The inputs wait in the server's memory, where a small value takes many times the bytes of its JSON."""
    level: list[Any] = [given]
    count = depth = 0
    while level:
        containers = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        level = [value for container in containers for value in container]
        count, depth = count + len(level), depth + 1
        limits.check(count, limits.INPUT_VALUES, "JSON values or more", "input")
        limits.check(depth, limits.NESTING, "levels or more", "input")
