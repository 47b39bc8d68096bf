"""`cogmill download`: a model into weights/, or an adapter into loras/."""

from typing import Annotated

import typer

from cogmill.cli.flags import described

EXAMPLES = ["owner/name@main", "owner/adapter --lora"]


def run(
    name: Annotated[str, typer.Argument(metavar="ID", help="owner/name, owner/name:Q4_K_M or owner/name@revision.")],
    lora: Annotated[bool, typer.Option("--lora", help="It is an adapter.")] = False,
    revision: Annotated[str | None, typer.Option(help=described("revision"))] = None,
    model_file: Annotated[str | None, typer.Option(help=described("model_file"))] = None,
) -> None:
    """Fetch from the Hugging Face Hub. A model goes into weights/, and an adapter into loras/."""
    from cogmill.sources.project import download

    print(download(name, revision, model_file, lora=lora))
