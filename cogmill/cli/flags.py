"""The flags that several commands have, the load options above all."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from cogmill.options import LoadOptions, variable
from cogmill.serving.options import ServerOptions

SERVER_HELP = {name: field.description for name, field in ServerOptions.model_fields.items()}
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="NAME=VALUE", help="An input, from the list below. Repeatable."),
]
ServedModelName = Annotated[str | None, typer.Option(metavar="NAME", help=SERVER_HELP["served_model_name"])]
Reasoning = Annotated[str | None, typer.Option(metavar="inline|separate", help=SERVER_HELP["reasoning"])]

# The commands serve on without a bad adapter, where `LLM` raises.
_DEFAULTS = {name: field.default for name, field in LoadOptions.model_fields.items()} | {"skip_bad_loras": True}


def server_options(**given: object) -> ServerOptions:
    return ServerOptions.parse({name: value for name, value in given.items() if value not in (None, False)})


def shown(value: object) -> str:
    """A default as one would type it."""
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    return "none" if value in (None, "", {}) else str(value)


def described(name: str) -> str:
    text = str(LoadOptions.model_fields[name].description)
    return text if "[default: " in text else f"{text.removesuffix('.')} [default: {shown(_DEFAULTS[name])}]."


def with_load_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a flag for each load option, and passes it those that were set as `flags`."""
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "flags"]
    added = []
    for name, field in LoadOptions.model_fields.items():
        word = name.replace("_", "-")
        flag = f"--{word}/--no-{word}" if _DEFAULTS[name] is True else f"--{word}"
        switch, text = field.annotation is bool, f"{described(name)} [env: {variable(name)}]"
        option = typer.Option(flag, metavar=None if switch else "VALUE", help=text, show_default=False)
        annotation: Any = Annotated[bool | None, option] if switch else Annotated[str | None, option]
        added.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        flags = {name: value for name in LoadOptions.model_fields if (value := arguments.pop(name)) is not None}
        command(flags=flags, **arguments)

    wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return wrapper
