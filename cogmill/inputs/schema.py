"""The OpenAPI schema that Cog's server validates inputs with.

In an image, Cog's command line writes it. Outside one, it is written here from the same signature.
"""

import inspect
import json
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

from cogmill.errors import InputError, brief
from cogmill.inputs.files import from_file
from cogmill.settings import assignments

_SIMPLE = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}


def input_properties(predict: Callable[..., Any]) -> dict[str, dict[str, Any]]:
    properties = {}
    for order, parameter in enumerate(list(inspect.signature(predict).parameters.values())[1:]):
        field = parameter.default
        bounds = {key: value for key, value in (("minimum", field.ge), ("maximum", field.le)) if value is not None}
        properties[parameter.name] = {
            **_type(parameter.annotation),
            **bounds,
            "default": field.default,
            "description": field.description,
            "title": parameter.name.replace("_", " ").title(),
            "x-order": order,
        }
    return properties


def openapi(predict: Callable[..., Any]) -> dict[str, Any]:
    def holding(schema: str) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}}

    request = {"id": {"type": "string"}, "input": {"$ref": "#/components/schemas/Input"}}
    response = request | dict.fromkeys(("status", "error", "logs"), {"type": "string"})  # noqa: RUF024 - never changed
    response |= {"output": {"$ref": "#/components/schemas/Output"}, "metrics": {"type": "object"}}
    output = {
        "type": "array",
        "items": {"type": "string"},
        "x-cog-array-type": "iterator",
        "x-cog-array-display": "concatenate",
    }
    schemas = {
        "Input": {"type": "object", "properties": input_properties(predict)},
        "Output": output,
        "PredictionRequest": {"type": "object", "properties": request},
        "PredictionResponse": {"type": "object", "properties": response},
    }
    post = {
        "summary": "Predict",
        "requestBody": holding("PredictionRequest"),
        "responses": {
            "200": {"description": "Successful Response", **holding("PredictionResponse")},
            "422": {"description": "Validation Error"},
        },
        "x-cog-streaming": True,
    }
    return {
        "openapi": "3.0.2",
        "info": {"title": "Cog", "version": "dev"},
        "paths": {"/predictions": {"post": post}},
        "components": {"schemas": {name: {"title": name, **schema} for name, schema in schemas.items()}},
    }


def parse_inputs(pairs: Sequence[str], properties: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Every input, from the defaults and `name=value` or `name=@file`. Types other than text are read as JSON."""
    texts = assignments(pairs, properties)
    given = {name: _value(name, from_file(name, text), properties[name]) for name, text in texts.items()}
    return {name: schema["default"] for name, schema in properties.items()} | given


def _value(name: str, text: str, schema: dict[str, Any]) -> Any:
    kind = schema.get("type")
    if kind == "string":
        return text
    try:
        value = json.loads(text.lower() if kind == "boolean" else text)
    except ValueError:
        value = None
    if kind is None:  # a list of strings, or else one string
        return value if isinstance(value, list) and all(isinstance(item, str) for item in value) else text
    if kind == "number" and value is None and text.strip().removeprefix(".").isdecimal():
        value = float(text)  # ".5" is no JSON
    accepted = {"integer": (int,), "number": (int, float), "boolean": (bool,), "array": (list,)}[kind]
    if type(value) not in accepted:
        wanted = {"integer": "a whole number", "number": "a number", "boolean": "true or false", "array": "a JSON list"}
        raise InputError(f"{name}={brief(text)}: should be {wanted[kind]}", name)
    if "minimum" in schema and not schema["minimum"] <= value <= schema.get("maximum", value):
        limit = (
            f"from {schema['minimum']} to {schema['maximum']}"
            if "maximum" in schema
            else f"{schema['minimum']} or more"
        )
        raise InputError(f"{name}={brief(value)}: should be {limit}", name)
    return value


def _type(annotation: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is list:
        return {"type": "array", "items": _type(arguments[0])}
    if origin not in (typing.Union, types.UnionType):
        return {"type": _SIMPLE[annotation]}
    choices = [_type(argument) for argument in arguments if argument is not type(None)]
    schema = choices[0] if len(choices) == 1 else {"anyOf": choices}
    return schema | ({"nullable": True} if type(None) in arguments else {})
