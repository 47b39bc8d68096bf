"""How the server presents its model. Each field is a flag of `cogmill serve`, and an argument of a Ray config."""

from typing import Literal

from pydantic import Field

from cogmill.serving.access import Access

Reasoning = Literal["inline", "separate"]


class ServerOptions(Access):
    served_model_name: str | None = Field(
        default=None, min_length=1, description="The name that clients give as `model` [default: the model's own]."
    )
    reasoning: Reasoning = Field(
        default="inline",
        description="inline leaves a model's thoughts in `content`; separate moves them to `reasoning_content`"
        " [default: inline].",
    )
    allow_lora_updates: bool = Field(
        default=False, description="Let clients load and unload adapters, from any path or URL [default: off]."
    )


DEFAULTS = ServerOptions()
