"""How far cogmill and llama.cpp are from exact arithmetic on a GGUF file: `python -m bench.divergence FILE`.

The reference is transformers in float32, on the weights as the `gguf` package dequantizes them. So the error of the
quantization itself is left out, and what remains is each engine's own.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from bench.engines import Cogmill, LlamaCpp, Subject
from cogmill.options import LoadOptions
from cogmill.sources.locate import locate_model

_TOPICS = ("execmodel", "objects", "types")  # the chapters of Python's manual that are nearest to plain prose


def manual() -> str:
    return " ".join(" ".join(topics[name] for name in _TOPICS).split())


def divergence(reference: Tensor, logits: Tensor) -> float:
    """The mean KL divergence of each row's distribution from the reference's, in nats."""
    want, got = reference.double().log_softmax(1), logits.double().log_softmax(1)
    return float((want.exp() * (want - got)).sum(1).mean())


@torch.inference_mode()
def reference_logits(path: Path, ids: list[int]) -> Tensor:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    logits: Tensor = model(torch.tensor([ids])).logits[0]
    return logits


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=256, help="of Python's manual, as one prompt")
    given = parser.parse_args(arguments)
    subject = Subject(given.file.stem, locate_model(str(given.file), LoadOptions()), "cpu")
    with Cogmill(subject).llm as llm:
        ids = llm.tokenize(manual())[: given.tokens]
        engines = {"cogmill": llm.logits(ids), "llama.cpp": LlamaCpp(subject).logits(ids)}
    reference = reference_logits(subject.path, ids)
    for name, logits in engines.items():
        same = int((logits.argmax(1) == reference.argmax(1)).sum())
        kl = divergence(reference, logits)
        print(f"{name}: a KL divergence of {kl:.2g}, and the same best token at {same} of {len(ids)} positions")


if __name__ == "__main__":
    main()
