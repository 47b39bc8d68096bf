"""The engine's steps on a library that holds one sequence at a time and only supplies logits."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cogmill.adapters.loader import AdapterLoader
from cogmill.adapters.served import ServedModel
from cogmill.adapters.startup import StartupAdapters
from cogmill.engine.adapter_slots import AdapterSlots
from cogmill.engine.guided import GuidedDraws
from cogmill.engine.job import Job
from cogmill.engine.pages import pages_for
from cogmill.engine.readout import Readout
from cogmill.engine.sampler import Sampler
from cogmill.engine.scheduler import Capacity, Drafter, Step
from cogmill.kernels.backend import reference_backend
from cogmill.text.tokenizers.base import Tokenizer


class SerialRuntime(ABC):
    """Requests queue and run in turn. A prompt reuses what it shares with the one before, if that had its salt.

    A library's rounding depends on how a prompt is cut. So it is always cut at multiples of `chunk`, and only whole
    chunks are reused: a warm start then gives the same bits as a cold one.
    """

    runs_ahead = False
    drafter: Drafter | None = None
    pool: AdapterSlots | None = None
    loader: AdapterLoader | None = None
    description: str
    served: dict[str | None, ServedModel]
    kernel_faults: Mapping[str, str] = {}

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        context: int,
        chunk: int,
        loras: StartupAdapters,
        tokenizers: Mapping[str, Tokenizer],
    ) -> None:
        """`tokenizers` has each adapter's, which may have a chat template of its own."""
        self.capacity = Capacity(context, 1, pages_for(context), chunk, chunk)
        self.served = {None: ServedModel(tokenizer, vocabulary)}
        for index, (name, files) in enumerate(loras.files.items(), 1):
            files.check_unchanged()
            self.served[name] = ServedModel(tokenizers[name], vocabulary, files, index)
        # The reference draws on this thread alone, and so leaves the cores to the library's threads.
        self._sampler = Sampler(reference_backend(torch.device("cpu"), torch.float32, ""), 1, vocabulary)
        self._seq_ids, self._position = torch.zeros(2, 1, dtype=torch.int32)
        self._adapter = (0, 1.0)
        self._cache_salt: str | None = None
        self._held: list[int] = []  # the whole chunks of prompt that the library's cache begins with

    @abstractmethod
    def evaluate(self, tokens: list[int], start: int, *, every_row: bool) -> Tensor:
        """Append `tokens` at position `start`. Returns float32 logits on the CPU, valid until the next call."""

    @abstractmethod
    def select_adapter(self, index: int, scale: float) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def rewind(self, length: int) -> int:
        """Forget the positions from `length` on, or more. Returns how many are kept."""
        return length

    def prefix_kind(self, prompt_length: int) -> int | None:
        return None

    def bind_thread(self) -> None:  # noqa: B027 - most libraries keep nothing by thread
        pass

    def launch(self, step: Step[Job]) -> Readout:
        ((job, start, stop, draws),), readout = step.pieces, Readout()
        if step.admitted:
            self._begin(job)
        if stop <= len(self._held):
            return readout
        every_row = step.prefill and job.prompt_output is not None
        logits = self.evaluate(job.tokens[start:stop], start, every_row=every_row)
        if step.prefill and stop - start == self.capacity.chunk:
            self._held += job.tokens[start:stop]
        if every_row:
            readout.add_prompt(job, start, logits)
        if draws:
            last, guided = logits[-1:] if every_row else logits, GuidedDraws(self._sampler, step)
            seq_ids = self._seq_ids.fill_(-1 if guided.held else 0)
            tokens = self._sampler.draw_and_commit(last, seq_ids, self._position.fill_(stop))
            guided.add_draws(readout, [(0, job)], last, tokens)
        return readout

    def _begin(self, job: Job) -> None:
        self._sampler.assign(0, job.sampling, job.tokens, job.prompt_length)
        params, chunk, shared = job.sampling.params, self.capacity.chunk, 0
        adapter = (job.adapter, params.lora_scale)
        if adapter != self._adapter:
            self.select_adapter(*adapter)
            self._adapter = adapter
        elif job.prompt_output is None and params.cache_salt == self._cache_salt:
            while (end := shared + chunk) < job.prompt_length and self._held[shared:end] == job.tokens[shared:end]:
                shared = end
        self._cache_salt = params.cache_salt
        del self._held[self.rewind(shared) :]


def borrowed_logits(pointer: Any, rows: int, vocabulary: int) -> Tensor:
    """A view of a C library's floats."""
    floats = (ctypes.c_float * (rows * vocabulary)).from_address(ctypes.addressof(pointer.contents))
    return torch.from_numpy(np.frombuffer(memoryview(floats), np.float32).reshape(rows, vocabulary))
