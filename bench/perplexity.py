"""What the 8-bit KV cache costs in perplexity: `python -m bench.perplexity [MODEL]`."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

from cogmill import LLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOPICS = ("execmodel", "objects", "types")  # the chapters of Python's manual that are nearest to plain prose


def perplexity(model: str, text: str, tokens: int, cache_bits: Literal[8, 16], device: str = "auto") -> float:
    """Of the text's first `tokens`, as one prompt. A prompt reads its own keys and values back from the cache."""
    with LLM(model, device=device, cache_bits=cache_bits, max_seq_len=tokens + 1, max_batch=1) as llm:
        scored = llm.generate(llm.tokenize(text)[:tokens], echo=True, logprobs=0, max_new_tokens=0).logprobs or []
    logprobs = [token.logprob for token in scored if token.logprob is not None]
    return math.exp(-sum(logprobs) / len(logprobs))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--text", type=Path, help="a file [default: part of Python's manual]")
    parser.add_argument("--tokens", type=int, default=3000)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args(arguments)
    text = given.text.read_text() if given.text else " ".join(" ".join(topics[name] for name in _TOPICS).split())
    wide, narrow = (perplexity(given.model, text, given.tokens, bits, given.device) for bits in (16, 8))
    print(f"Perplexity: {wide:.4f} with cache_bits=16 and {narrow:.4f} with cache_bits=8 ({narrow / wide - 1:+.2%})")


if __name__ == "__main__":
    main()
