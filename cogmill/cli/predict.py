"""`cogmill predict`: one prediction."""

import sys
from typing import Any

import cogmill
from cogmill.cli.flags import Inputs, with_load_options

EXAMPLES = ["-i prompt='Name a colour.' -i temperature=0", "-i prompt=@question.txt --model owner/name"]


@with_load_options
def run(flags: dict[str, Any], inputs: Inputs = None) -> None:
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
