"""`cogmill warm`: fill the kernel caches, so that an image can ship them."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cogmill.llm import LLM
from cogmill.serving.cog.files import hand_back


def run(options: Mapping[str, Any]) -> Mapping[str, str]:
    """Loading does the work, and logs any fault. Returns the faults."""
    try:
        with LLM(**options) as llm:
            for lora in (None, *llm.loras):
                llm.generate([0], max_new_tokens=2, lora=lora)
            return llm._runtime.kernel_faults
    finally:
        with contextlib.suppress(OSError):
            hand_back(Path.cwd())  # under `cog exec`, this runs as root
