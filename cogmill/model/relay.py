"""A step of a model in several stages. Each stage runs its own leg, from its own graphs, and hands the stream on."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from cogmill import hardware
from cogmill.kernels.backend import Backend
from cogmill.kernels.ops import SiteKinds, Span
from cogmill.model.graphs import DecodeGraphs, PromptGraphs
from cogmill.model.rows import Row

Graphs = TypeVar("Graphs", DecodeGraphs, PromptGraphs)


class Inbox:
    """Where a stage finds the stream. The address is fixed, so that a graph can read it."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.stream = torch.zeros(rows, width, device=device)
        self.through_host = False  # since copies from the card before are not to be trusted

    def receive(self, stream: Tensor) -> Tensor:
        """PyTorch orders a copy between cards with events on their streams. Only one to the CPU makes the host wait."""
        own = self.stream[: len(stream)]
        return own.copy_(stream.cpu() if self.through_host else stream, non_blocking=not own.is_cpu)

    def check(self, sender: torch.device) -> bool:
        """Whether a direct copy arrives whole. On some boards, one between cards is lost with no error."""
        sent = torch.randn(self.stream.shape, generator=torch.Generator().manual_seed(0))
        self.through_host = not torch.equal(self.receive(sent.to(sender)).cpu(), sent)
        return not self.through_host


class Leg(NamedTuple, Generic[Graphs]):
    graphs: Graphs
    backend: Backend
    inbox: Inbox


class _Relay(Generic[Graphs]):
    """It is used as one stage's graphs are."""

    def __init__(self, legs: Sequence[Leg[Graphs]]) -> None:
        self._legs: Sequence[Leg[Graphs]] = legs
        self.sizes: Sequence[int] = legs[0].graphs.sizes

    def record(self, kinds: SiteKinds | None, sizes: Sequence[int] = ()) -> None:
        for graphs, backend, _ in self._legs:
            if backend.capturable:
                with hardware.current(backend.device):
                    graphs.record(kinds, sizes)

    def forget(self, *, keep_base: bool = False) -> None:
        for leg in self._legs:
            leg.graphs.forget(keep_base=keep_base)

    def on_cards(self) -> Self:
        """The same graphs, less the legs that a CPU runs for a card. Its results mean nothing, but they repeat."""
        return type(self)([leg for leg in self._legs if leg.backend.device.type == self._legs[0].backend.device.type])

    def _run(self, number: int, stream: Tensor | None, *arguments: Any) -> Any:
        graphs, backend, inbox = self._legs[number]
        with hardware.current(backend.device):
            if stream is not None:
                inbox.receive(stream)
            return graphs(*arguments)


class DecodeRelay(_Relay[DecodeGraphs]):
    """A leg for each stage, and a last one on the first stage's device, which draws."""

    def __call__(self, rows: list[Row], kinds: SiteKinds | None) -> Sequence[Tensor]:
        results = self._run(0, None, rows, kinds)
        for number in range(1, len(self._legs)):
            results = self._run(number, results[0][: len(rows)], rows, kinds)
        return tuple(results)

    @property
    def pads(self) -> bool:
        return all(leg.graphs.pads for leg in self._legs)


class PromptRelay(_Relay[PromptGraphs]):
    def __call__(self, rows: list[Row], spans: Sequence[Span], kinds: SiteKinds | None) -> Tensor:
        """The last stage's stream, on the first one's device."""
        stream = self._run(0, None, rows, spans, kinds)
        for number in range(1, len(self._legs)):
            stream = self._run(number, stream, rows, spans, kinds)
        return self._legs[0].inbox.receive(stream)
