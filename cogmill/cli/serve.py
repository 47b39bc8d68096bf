"""`cogmill serve`: the servers."""

import importlib.util
import os
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

import cogmill
from cogmill import limits
from cogmill.cli.flags import (
    SERVER_HELP,
    Reasoning,
    ServedModelName,
    server_options,
    with_load_options,
)
from cogmill.errors import InputError
from cogmill.serving.access import Access

EXAMPLES = ["--api openai --port 8000", "--api replicate"]


class Api(StrEnum):
    COG = "cog"
    OPENAI = "openai"
    RAY = "ray"
    REPLICATE = "replicate"


@with_load_options
def run(
    flags: dict[str, Any],
    api: Annotated[
        Api, typer.Option(help="Cog's server; OpenAI's and Anthropic's routes; those on Ray Serve; Replicate's API.")
    ] = Api.COG,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 5000,
    api_key: Annotated[
        str | None, typer.Option(envvar="COGMILL_API_KEY", help="Required of clients (not cog) [default: none].")
    ] = None,
    max_waiting: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=limits.WAITING_REQUESTS,
            help=f"Queued requests before a 429 (not cog) [default: {limits.QUEUE_DEFAULT}].",
        ),
    ] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="Engines to start (ray) [default: 1].")] = None,
    served_model_name: ServedModelName = None,
    reasoning: Reasoning = None,
    allow_origin: Annotated[list[str] | None, typer.Option(metavar="ORIGIN", help=SERVER_HELP["allow_origin"])] = None,
    allow_host: Annotated[list[str] | None, typer.Option(metavar="NAME", help=SERVER_HELP["allow_host"])] = None,
    allow_lora_updates: Annotated[
        bool, typer.Option("--allow-lora-updates", help=SERVER_HELP["allow_lora_updates"])
    ] = False,
) -> None:
    """Serve over HTTP, with no Docker."""
    options = server_options(
        served_model_name=served_model_name,
        reasoning=reasoning,
        allow_origin=allow_origin or None,
        allow_host=allow_host or None,
        allow_lora_updates=allow_lora_updates,
    )
    if replicas is not None and api != Api.RAY:
        raise InputError("--replicas needs --api ray")
    if api in (Api.COG, Api.REPLICATE) and (others := options.model_fields_set - Access.model_fields.keys()):
        raise InputError(f"--{min(others).replace('_', '-')} needs --api openai or --api ray")
    if api == Api.COG:
        if api_key is not None or max_waiting is not None:
            raise InputError("Cog's server has no API key and no queue: those need --api replicate, openai or ray")
        from cogmill.serving.cog import server

        server.run(flags, host, port, options)

    packages = ["cachetools", "starlette", "uvicorn", "prometheus_client"]
    if api == Api.RAY:
        packages.append("ray")
    if not all(map(importlib.util.find_spec, packages)):
        raise InputError(f"--api {api} is not installed. In the checkout, run: pip install '.[{api}]'")
    max_waiting = limits.QUEUE_DEFAULT if max_waiting is None else max_waiting
    if api == Api.RAY:
        # Ray reads these when it is imported. The first keeps a local Ray on the loopback address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_DEDUP_LOGS_ALLOW_REGEX", "^request id=")  # or Ray folds requests' lines into one
        if not sys.stderr.isatty():
            os.environ.setdefault("RAY_COLOR_PREFIX", "0")
        from cogmill.serving.ray import local

        local.run(flags, host, port, replicas or 1, api_key, max_waiting, options)
        return

    import asyncio

    from cogmill.inputs.startup import cog_options, warmed, with_named_adapter
    from cogmill.serving.http.server import check_address

    asyncio.run(check_address(host, port))
    if api == Api.REPLICATE:
        from cogmill.serving import replicate

        with warmed(cog_options(flags)) as llm:
            replicate.run(llm, host, port, api_key, max_waiting, options)
    else:
        from cogmill.serving import app

        values, name = with_named_adapter(cog_options(flags), options.served_model_name)
        with cogmill.LLM(**values) as llm:
            app.run(llm, host, port, api_key, max_waiting, options.model_copy(update={"served_model_name": name}))
