"""The `cogmill` command. Each command imports its work late, so that help and mistakes come back at once."""

import io
import sys
from typing import Annotated

import typer

import cogmill
from cogmill.cli import batch, chat, compare, download, inspect, predict, quantize, serve, warm
from cogmill.cli.help import Command
from cogmill.errors import CogmillError, InputError
from cogmill.progress import log_to_stderr

app = typer.Typer(
    help=cogmill.__doc__,
    epilog="Example: cogmill predict -i prompt='Name a colour.'\n\n`cogmill COMMAND --help` lists a command's flags.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (predict, chat, serve, batch, inspect, quantize, compare, warm, download):
    app.command(_command.__name__.rpartition(".")[2], cls=Command, epilog="\n".join(_command.EXAMPLES))(_command.run)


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


def main() -> None:
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII terminal should not end an answer
    try:
        app(prog_name="cogmill")
    except (CogmillError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
