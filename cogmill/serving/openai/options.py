"""How the server presents its model. Each field is a flag of `cogmill serve`, and an argument of a Ray config."""

import re
from typing import Any, Literal

from pydantic import Field, field_validator

from cogmill.errors import brief
from cogmill.settings import Settings

Reasoning = Literal["inline", "separate"]

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+")


class ServerOptions(Settings):
    served_model_name: str | None = Field(
        default=None, min_length=1, description="The name that clients give as `model` [default: the model's own]."
    )
    reasoning: Reasoning = Field(
        default="inline",
        description="inline leaves a model's thoughts in `content`; separate moves them to `reasoning_content`"
        " [default: inline].",
    )
    allow_origin: tuple[str, ...] = Field(
        default=(),
        description="A web origin whose pages may call the server, such as https://example.com, or * for any."
        " May be repeated [default: none].",
    )
    allow_lora_updates: bool = Field(
        default=False, description="Let clients load and unload adapters, from any path or URL [default: off]."
    )

    @field_validator("allow_origin", mode="before")
    @classmethod
    def _as_browsers_send_them(cls, given: Any) -> Any:
        texts = given if isinstance(given, list | tuple) else [given]
        origins = [origin.strip().rstrip("/").lower() for text in texts for origin in str(text).split(",")]
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"{brief(origin)} should be * or a scheme and a host, as in https://example.com")
        return origins


DEFAULTS = ServerOptions()
