"""The end of each command's help: the names that `-i` takes, and examples."""

import json
from collections.abc import Iterable
from typing import Any, TypeAlias

from typer.core import TyperCommand

from cogmill.batch.columns import BARE, PARAMETERS
from cogmill.cli.flags import shown
from cogmill.params import Params

# The inputs that mean something else in a batch.
_BATCH_INPUTS = {
    "seed": "By default each row gets one from its prompt.",
    "replicate_weights": "An adapter's folder, archive, URL or Hub id.",
}


Listing: TypeAlias = dict[str, tuple[str, Any]]  # by input, its meaning and its default

_AS_TEXT, _AS_FILE = "Inputs, as -i NAME=VALUE", "Inputs, as -i NAME=VALUE or -i NAME=@FILE"


def _cog_inputs() -> Listing:
    from cogmill.inputs.schema import input_properties
    from cogmill.serving.predict import Predictor

    return {name: (one["description"], one["default"]) for name, one in input_properties(Predictor.predict).items()}


def _batch_inputs(names: Iterable[str]) -> Listing:
    known = _cog_inputs() | {name: (str(one.description), one.default) for name, one in Params.model_fields.items()}
    return {name: (_BATCH_INPUTS.get(name, known[name][0]), known[name][1]) for name in names}


def _listings(command: str) -> dict[str, Listing]:
    if command == "batch":
        return {
            _AS_TEXT: _batch_inputs(name for name in PARAMETERS if name in BARE),
            _AS_FILE: _batch_inputs(name for name in PARAMETERS if name not in BARE),
        }
    return {_AS_FILE: _cog_inputs()} if command in ("predict", "chat") else {}


class Command(TyperCommand):
    """A command whose epilog has one example on each line. It looks the inputs up only when help is asked for."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        command = str(self.name)
        for heading, listing in _listings(command).items():
            with formatter.section(heading):
                inputs = listing.items()
                formatter.write_dl([(name, f"{text} [default: {_typed(value)}]") for name, (text, value) in inputs])
        with formatter.section("Examples"):
            for example in str(self.epilog).splitlines():
                formatter.write(f"  cogmill {command} {example}\n")  # unwrapped, so that it can be copied


def _typed(value: object) -> str:
    if value is None:
        return "unset"  # since `none` is a value of some
    return json.dumps(value) if isinstance(value, str) and "\n" in value else shown(value)
