"""`cogmill quantize`: an unquantized model into a GPTQ folder."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cogmill.cli.compare import side_of
from cogmill.cli.flags import with_load_options
from cogmill.errors import InputError
from cogmill.quantize.recipe import Recipe

EXAMPLES = ["owner/name -o weights/name-gptq", "owner/name --lora my-adapter --calibration train.jsonl -o weights/mine"]


def _option(name: str, metavar: str = "N") -> Any:
    field = Recipe.model_fields[name]
    default = "" if field.default is None else f" [default: {field.default}]"
    return typer.Option(metavar=metavar, help=f"{field.description}{default}", show_default=False)


@with_load_options
def run(
    flags: dict[str, Any],
    name: Annotated[str, typer.Argument(metavar="MODEL", help="An unquantized model.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FOLDER", help="A new folder.")],
    lora: Annotated[str | None, typer.Option(metavar="ADAPTER", help="One to merge in first [default: none].")] = None,
    bits: Annotated[int | None, _option("bits")] = None,
    group_size: Annotated[int | None, _option("group_size")] = None,
    calibration: Annotated[Path | None, _option("calibration", "FILE")] = None,
    samples: Annotated[int | None, _option("samples")] = None,
    sample_tokens: Annotated[int | None, _option("sample_tokens")] = None,
) -> None:
    """Write a GPTQ checkpoint with gptqmodel, and say how far it is from the original.

    The first run installs gptqmodel into an environment of its own.
    """
    if flags.get("model", name) != name:
        raise InputError(f"{name!r} and --model {flags['model']!r} are two models; give one")
    given = {"bits": bits, "group_size": group_size, "calibration": calibration}
    given |= {"samples": samples, "sample_tokens": sample_tokens}
    recipe = Recipe.parse({field: value for field, value in given.items() if value is not None})
    from cogmill.quantize.run import quantize

    source = side_of(name, flags) if lora is None else side_of(lora, flags | {"model": name})
    if lora is not None and source.lora is None:
        raise InputError(f"--lora {lora!r} is a model, and not an adapter", "lora")
    comparison = quantize(source, output, recipe)
    print(f"The original and {output}, on samples that the calibration did not read:\n{comparison}")
