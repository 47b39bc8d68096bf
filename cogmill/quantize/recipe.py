"""What `cogmill quantize` is asked for."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from cogmill.settings import Settings


class Recipe(Settings):
    bits: Literal[2, 3, 4, 8] = Field(default=4, description="2, 3, 4 or 8.")
    group_size: Literal[-1, 32, 64, 128] | None = Field(
        default=None,
        description="Weights that share a scale: 32, 64, 128, or -1 for a whole row"
        " [default: the largest of the three that divides every row].",
    )
    calibration: Path | None = Field(
        default=None,
        description="Text, or JSONL with messages or text on each line [default: the model writes its own].",
    )
    samples: int = Field(default=128, ge=1, le=4096, description="The most pieces of text to calibrate on.")
    sample_tokens: int = Field(default=512, ge=32, le=8192, description="The most tokens in one of them.")
