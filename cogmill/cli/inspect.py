"""`cogmill inspect`: what a model is, and whether it would load."""

from typing import Annotated, Any

import typer

from cogmill.cli.flags import with_load_options
from cogmill.errors import InputError
from cogmill.options import LoadOptions

EXAMPLES = ["owner/name --max-seq-len 8192"]


@with_load_options
def run(
    flags: dict[str, Any],
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")] = None,
) -> None:
    """Describe a model from its headers alone.

    Gives its format, bits, context, memory, runtime, adapters and faults. Exits with 1 on a fault.
    """
    from cogmill.cli import inspection
    from cogmill.inputs.startup import cog_options, with_named_adapter

    if name is not None and flags.setdefault("model", name) != name:
        raise InputError(f"{name!r} and --model {flags['model']!r} are two models; give one, and an adapter in --loras")
    options, _ = with_named_adapter(cog_options(flags))
    report = inspection.run(LoadOptions.parse(options))
    lines = [*report.facts.items(), *(("Fault", fault) for fault in report.faults)]
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        print(f"{label:{width}}  {text}")
    if report.faults:
        raise typer.Exit(1)
