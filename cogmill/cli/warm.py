"""`cogmill warm`: fill the caches, so that later starts are quick."""

from typing import Annotated, Any

import typer

from cogmill.cli.flags import with_load_options

EXAMPLES = ["--model owner/name", "--tune"]


@with_load_options
def run(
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
