"""`cogmill compare`: how far two models, or a model and an adapter, differ."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cogmill.cli.flags import with_load_options
from cogmill.errors import InputError
from cogmill.inputs.files import decoded
from cogmill.inputs.translate import DEFAULT_ADAPTER
from cogmill.options import LoadOptions, options_from_environment
from cogmill.settings import assignments
from cogmill.sources.signed_urls import shown

if TYPE_CHECKING:
    from cogmill.compare import Side

EXAMPLES = [
    "owner/name weights/name-gptq --text book.txt",
    "weights/name loras/pirate --model weights/name --text book.txt",
    "owner/name owner/name -b cache_bits=8 --text book.txt",
]
_OWN = "A load option of {} alone, such as cache_bits=8. Repeatable [default: none]."


@with_load_options
def run(
    flags: dict[str, Any],
    a: Annotated[str, typer.Argument(metavar="A", help="A model or an adapter, which is taken as the reference.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, with the same tokenizer.")],
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text that both predict.")],
    a_options: Annotated[list[str] | None, typer.Option("-a", metavar="NAME=VALUE", help=_OWN.format("A"))] = None,
    b_options: Annotated[list[str] | None, typer.Option("-b", metavar="NAME=VALUE", help=_OWN.format("B"))] = None,
    tokens: Annotated[int, typer.Option(min=2, help="How much of the text to read.")] = 4096,
    window: Annotated[int, typer.Option(min=2, help="The tokens that a model reads as one prompt.")] = 1024,
) -> None:
    """Give two models' perplexities on a text, their mean KL divergence, and how often their top token agrees.

    An adapter goes on --model, or else on the base that its config names.
    """
    content = decoded("--text", text.read_bytes())
    own = [assignments(pairs or [], LoadOptions.model_fields) for pairs in (a_options, b_options)]
    from cogmill.compare import compare

    sides = [side_of(name, flags | options) for name, options in zip((a, b), own, strict=True)]
    unused = ["model" in options and side.lora is None for side, options in zip(sides, own, strict=True)]
    if any(unused) or ("model" in flags and not any(side.lora for side in sides)):
        raise InputError("model names the base of an adapter, and has no effect on a side that is a model", "model")
    comparison = compare(sides[0], sides[1], [content], tokens, window)
    for label, side, options in zip("AB", sides, own, strict=True):
        names = " on ".join(shown(str(name)) for name in (*side.options["loras"].values(), side.options["model"]))
        print(f"{label:20}{names}", *(f"{name}={value}" for name, value in options.items() if name != "model"))
    print(comparison)


def side_of(name: str, flags: Mapping[str, Any]) -> "Side":
    """A model, or an adapter on its base. What lies in weights/ and loras/ has no part in it."""
    from cogmill.compare import Side
    from cogmill.inputs.startup import with_base, with_named_adapter
    from cogmill.sources.locate import is_adapter

    if "loras" in flags:
        raise InputError("--loras does not apply here: name the adapter itself", "loras")
    values: dict[str, Any] = options_from_environment({**flags, "model": name}) | {"loras": {}}
    if "model" in flags and is_adapter(name, LoadOptions.parse(values | {"revision": None})):
        values |= {"model": flags["model"], "loras": {DEFAULT_ADAPTER: name}}
    else:
        values = with_base(values)
    return Side(*with_named_adapter(values))
