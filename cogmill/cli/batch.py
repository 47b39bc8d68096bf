"""`cogmill batch`: a file of prompts to a file of answers."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cogmill import limits
from cogmill.cli.flags import Inputs, Reasoning, ServedModelName, server_options, with_load_options

EXAMPLES = [
    "prompts.csv -o answers.jsonl -i max_tokens=200",
    "texts.csv -o out.csv --template 'Translate {text} into {language}'",
]


@with_load_options
def run(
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
    server = server_options(served_model_name=served_model_name, reasoning=reasoning)
    from cogmill.cli import batch_rows
    from cogmill.inputs.startup import cog_options

    options = cog_options(flags)
    if batch_rows.run(rows, output, inputs or [], options, cache, server, n=n, force=force, cache_only=cache_only):
        raise typer.Exit(1)
