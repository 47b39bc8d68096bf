"""How far two models' predictions of a text differ."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cogmill.errors import InputError
from cogmill.llm import LLM
from cogmill.progress import progress

_ROWS = 64  # of logits that are widened to float64 at a time
_LONGEST_TOKEN = 64  # characters, generously. A tokenizer needs hundreds of times its text's size in memory


@dataclass(frozen=True)
class Side:
    """A model to be loaded with these keywords, and the name of the adapter that it answers with, if any."""

    options: Mapping[str, Any]
    lora: str | None = None

    def load(self, max_batch: int = 1) -> LLM:
        return LLM(**{"max_batch": max_batch, **self.options, "skip_bad_loras": False})


@dataclass(frozen=True)
class Comparison:
    tokens: int  # that were predicted: all but the first of each window
    perplexities: tuple[float, float]
    divergence: float  # the mean of KL(A ‖ B), in nats
    agreement: float  # the share of positions at which the likeliest token is the same

    def __str__(self) -> str:
        first, second = self.perplexities
        return (
            f"Tokens              {self.tokens:,}\n"
            f"Perplexity          {first:.3f} and {second:.3f} ({second / first - 1:+.2%})\n"
            f"Mean KL divergence  {self.divergence:.4g} nats\n"
            f"Same top token      {self.agreement:.1%}"
        )


def compare(a: Side, b: Side, texts: Sequence[str], tokens: int, window: int) -> Comparison:
    """Over the first `tokens` of the texts, read in windows of that length, each with no memory of the last.

    The models are loaded in turn, since each may take a whole card. A's logits wait in a temporary file.
    """
    texts = [text[: tokens * _LONGEST_TOKEN] for text in texts]
    with tempfile.TemporaryFile() as stored:
        with a.load() as llm:
            window = min(window, llm.context_length)
            if not (windows := list(windows_of(llm, a.lora, texts, tokens, window))):
                raise InputError("the text is too short: it needs two tokens or more", "text")
            for _, logits in _scored(llm, a.lora, windows):
                np.save(stored, logits.numpy())
        stored.seek(0)
        with b.load() as llm:
            if list(windows_of(llm, b.lora, texts, tokens, window)) != windows:
                raise InputError("the two models cut the text into different tokens, so they cannot be compared")
            sums = torch.zeros(4, dtype=torch.float64)
            for targets, logits in _scored(llm, b.lora, windows):
                sums += _sums(torch.from_numpy(np.load(stored)), logits, targets)
    count = sum(len(ids) - 1 for ids in windows)
    loss_a, loss_b, divergence, agreement = (sums / count).tolist()
    return Comparison(count, (math.exp(loss_a), math.exp(loss_b)), divergence, agreement)


def windows_of(llm: LLM, lora: str | None, texts: Sequence[str], tokens: int, window: int) -> Iterator[list[int]]:
    """The texts' first `tokens`, in runs of at most `window`. Each begins with BOS if the model uses one."""
    bos = llm.served(lora).tokenizer.bos_id
    start = [] if bos is None else [bos]
    for text in texts:
        if tokens <= 0:
            return
        ids = llm.tokenize(text, lora)[len(start) :][:tokens] if text else []
        tokens -= len(ids)
        for first in range(0, len(ids), step := window - len(start)):
            if len(run := [*start, *ids[first : first + step]]) > 1:
                yield run


def _scored(llm: LLM, lora: str | None, windows: list[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
    """The windows' tokens and the logits that predict them, a few rows at a time."""
    with progress(f"Scoring with {llm.name}", sum(map(len, windows))) as advance:
        for ids in windows:
            yield from zip(torch.tensor(ids[1:]).split(_ROWS), llm.logits(ids, lora)[:-1].split(_ROWS), strict=True)
            advance(len(ids))


def _sums(a: Tensor, b: Tensor, targets: Tensor) -> Tensor:
    """Over these rows: each side's negative log-likelihood, the divergence, and the top tokens that agree."""
    a, b = a.double(), b.double()
    losses = [torch.nn.functional.cross_entropy(side, targets, reduction="sum") for side in (a, b)]
    shared = min(a.shape[1], b.shape[1])  # one side may have padding, or tokens of its own, at the end
    log_a, log_b = a[:, :shared].log_softmax(1), b[:, :shared].log_softmax(1)
    divergence = torch.where(log_a.isfinite(), log_a.exp() * (log_a - log_b), 0).sum()
    return torch.stack([*losses, divergence, (a.argmax(1) == b.argmax(1)).sum().double()])
