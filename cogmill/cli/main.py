"""The `cogmill` command. Each command imports its work late, so that help and mistakes come back at once."""

import importlib.util
import io
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import cogmill
from cogmill import limits
from cogmill.cli.flags import described, with_load_options
from cogmill.cli.help import Command
from cogmill.errors import CogmillError, InputError
from cogmill.options import LoadOptions, options_from_environment
from cogmill.progress import log_to_stderr
from cogmill.serving.access import Access
from cogmill.serving.options import ServerOptions

app = typer.Typer(
    help=cogmill.__doc__,
    epilog="Example: cogmill predict -i prompt='Name a colour.'\n\n`cogmill COMMAND --help` lists a command's flags.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_SERVER = {name: field.description for name, field in ServerOptions.model_fields.items()}
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="NAME=VALUE", help="An input, from the list below. Repeatable."),
]
ServedModelName = Annotated[str | None, typer.Option(metavar="NAME", help=_SERVER["served_model_name"])]
Reasoning = Annotated[str | None, typer.Option(metavar="inline|separate", help=_SERVER["reasoning"])]


class Api(StrEnum):
    COG = "cog"
    OPENAI = "openai"
    RAY = "ray"


def _server_options(**given: object) -> ServerOptions:
    return ServerOptions.parse({name: value for name, value in given.items() if value not in (None, False)})


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cogmill {cogmill.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command(cls=Command)
@with_load_options
def predict(flags: dict[str, Any], inputs: Inputs = None) -> None:
    """One prediction with Cog's inputs and no Docker. Text streams to stdout, and the rest goes to stderr."""
    from cogmill.inputs import schema
    from cogmill.inputs.predictions import Predictions
    from cogmill.inputs.startup import cog_options
    from cogmill.inputs.translate import params_of
    from cogmill.request_log import RequestRecord
    from cogmill.serving.predict import Predictor

    values = schema.parse_inputs(inputs or [], schema.input_properties(Predictor.predict))
    options, metrics = cog_options(flags), dict[str, Any]()
    params_of(values, list(options["loras"]))  # a mistake should not wait for the model
    with cogmill.LLM(**options) as llm:
        for text in Predictions(llm).answer(values, metrics.__setitem__, lambda: None, RequestRecord()):
            print(text, end="", flush=True)
    print(flush=True)
    print(" ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in metrics.items()), file=sys.stderr)


@app.command(cls=Command)
@with_load_options
def serve(
    flags: dict[str, Any],
    api: Annotated[Api, typer.Option(help="Cog's own server, OpenAI's routes, or those on Ray Serve.")] = Api.COG,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 5000,
    api_key: Annotated[
        str | None, typer.Option(envvar="COGMILL_API_KEY", help="Required of clients (openai, ray) [default: none].")
    ] = None,
    max_waiting: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=limits.WAITING_REQUESTS,
            help=f"Queued requests before a 429 (openai, ray) [default: {limits.QUEUE_DEFAULT}].",
        ),
    ] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="Engines to start (ray) [default: 1].")] = None,
    served_model_name: ServedModelName = None,
    reasoning: Reasoning = None,
    allow_origin: Annotated[list[str] | None, typer.Option(metavar="ORIGIN", help=_SERVER["allow_origin"])] = None,
    allow_host: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_SERVER["allow_host"])] = None,
    allow_lora_updates: Annotated[
        bool, typer.Option("--allow-lora-updates", help=_SERVER["allow_lora_updates"])
    ] = False,
) -> None:
    """Serve over HTTP, with no Docker."""
    options = _server_options(
        served_model_name=served_model_name,
        reasoning=reasoning,
        allow_origin=allow_origin or None,
        allow_host=allow_host or None,
        allow_lora_updates=allow_lora_updates,
    )
    if replicas is not None and api != Api.RAY:
        raise InputError("--replicas needs --api ray")
    if api == Api.COG:
        if api_key is not None or max_waiting is not None:
            raise InputError("Cog's server has no API key and no queue: those need --api openai or --api ray")
        if others := options.model_fields_set - Access.model_fields.keys():
            raise InputError(f"--{min(others).replace('_', '-')} needs --api openai or --api ray")
        from cogmill.serving.cog import server

        server.run(flags, host, port, options)

    packages = ["fastapi", "uvicorn", "prometheus_client", *["ray"] * (api == Api.RAY)]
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
        from cogmill.serving.ray import deployment as ray

        ray.run(flags, host, port, replicas or 1, api_key, max_waiting, options)
    else:
        import asyncio

        from cogmill.serving import app as openai
        from cogmill.serving.http.server import check_address

        asyncio.run(check_address(host, port))
        with cogmill.LLM(**options_from_environment(flags)) as llm:
            openai.run(llm, host, port, api_key, max_waiting, options)


@app.command(cls=Command)
@with_load_options
def batch(
    flags: dict[str, Any],
    source: Annotated[Path, typer.Argument(metavar="IN", help="JSONL, CSV, plain lines, or OpenAI's batch JSONL.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .jsonl or .csv file.")],
    inputs: Inputs = None,
    template: Annotated[
        str | None, typer.Option(help="Makes each prompt from the {columns} that it names [default: none].")
    ] = None,
    n: Annotated[int, typer.Option("-n", min=1, max=limits.ANSWERS, help="Answers for each prompt.")] = 1,
    cache: Annotated[Path | None, typer.Option(help="Where finished answers are kept [default: OUT.cache].")] = None,
    force: Annotated[bool, typer.Option("--force", help="Recompute answers that the cache has.")] = False,
    cache_only: Annotated[
        bool, typer.Option("--cache-only", help="Generate nothing, and name what is missing.")
    ] = False,
    kind: Annotated[str | None, typer.Option("--format", help="jsonl, csv or lines [default: by the name].")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of the input [default: UTF-8, -16 or -32].")] = None,
    served_model_name: ServedModelName = None,
    reasoning: Reasoning = None,
) -> None:
    """Answer a file of prompts. Run it again to resume. Exits with 1 if any row failed."""
    from cogmill.batch.columns import BARE
    from cogmill.batch.rows import RowFile
    from cogmill.batch.template import Template

    rows = RowFile(source, BARE, kind, encoding, None if template is None else Template(template))
    server = _server_options(served_model_name=served_model_name, reasoning=reasoning)
    from cogmill.cli import batch as job
    from cogmill.inputs.startup import cog_options

    if job.run(rows, output, inputs or [], cog_options(flags), cache, server, n=n, force=force, cache_only=cache_only):
        raise typer.Exit(1)


@app.command("inspect", cls=Command)
@with_load_options
def inspect_model(
    flags: dict[str, Any],
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")] = None,
) -> None:
    """Describe a model from its headers alone.

    Gives its format, bits, context, memory, runtime, adapters and faults. Exits with 1 on a fault.
    """
    from cogmill.cli import inspect as inspection
    from cogmill.inputs.startup import cog_options

    if name is not None and flags.setdefault("model", name) != name:
        raise InputError(f"{name!r} and --model {flags['model']!r} are two models; give one")
    report = inspection.run(LoadOptions.parse(cog_options(flags)))
    lines = [*report.facts.items(), *(("Fault", fault) for fault in report.faults)]
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        print(f"{label:{width}}  {text}")
    if report.faults:
        raise typer.Exit(1)


@app.command(cls=Command)
@with_load_options
def warm(
    flags: dict[str, Any],
    tune: Annotated[
        bool, typer.Option("--tune", help="First time the kernels' launch settings, in five minutes at most.")
    ] = False,
) -> None:
    """Compile and check the model's kernels for this card. Later starts then need not. Exits with 1 if one fails."""
    from cogmill.inputs.startup import cog_options, warmed

    options = cog_options(flags)
    if tune:
        from cogmill.cli import tune as tuning

        tuning.run(options)
    with warmed(options) as llm:
        if llm.kernel_faults:
            raise typer.Exit(1)


@app.command(cls=Command)
def download(
    name: Annotated[str, typer.Argument(metavar="ID", help="owner/name, or owner/name@revision.")],
    lora: Annotated[bool, typer.Option("--lora", help="It is an adapter.")] = False,
    revision: Annotated[str | None, typer.Option(help=described("revision"))] = None,
    model_file: Annotated[str | None, typer.Option(help=described("model_file"))] = None,
) -> None:
    """Fetch from the Hugging Face Hub. A model goes into weights/, and an adapter into loras/."""
    from cogmill.cli import download as fetch

    print(fetch.run(name, revision, model_file, lora=lora))


def main() -> None:
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII terminal should not end an answer
    try:
        app(prog_name="cogmill")
    except (CogmillError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
