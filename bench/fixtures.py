"""The pocket model, which the tests' fixtures have in every format: see tests/fixtures/README.md."""

import json
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

ROOT = Path(__file__).parents[1]
POCKET = ROOT / "tests/fixtures/pocket"
HELLO = "USER: Hello, who are you?\nASSISTANT:"
ANSWERS = json.loads((POCKET / "answers.json").read_text())


def expected(model: str, lora: str | None = None) -> tuple[list[int], Tensor]:
    """Token ids, and the logits that transformers and PEFT give for them."""
    tensors = load_file(POCKET / "expected" / f"{model}.safetensors")
    return tensors["input_ids"].flatten().tolist(), tensors[f"logits.{lora}" if lora else "logits"].view(-1, 640)


def error(got: Tensor, want: Tensor) -> float:
    """The relative norm of the difference. NaN compares false with any bound."""
    return float((got.float().cpu() - want.float().cpu()).norm() / want.float().norm().cpu())
