"""The front door: load a model, then generate, stream or batch."""

import gc
import logging
import os
import time
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from cogmill import hardware
from cogmill.batch.run import Row, run_batch
from cogmill.engine.job import Drawn, Job, PromptLogits
from cogmill.engine.loop import Engine, Stats
from cogmill.errors import EngineError, InputError, brief
from cogmill.formats.sources.locate import locate_model
from cogmill.options import LoadKeywords, LoadOptions, default_model
from cogmill.prepare import Preparer
from cogmill.request import BatchKeywords, Params, ParamsKeywords, Prompt
from cogmill.result import Completion
from cogmill.runtimes import choose
from cogmill.runtimes.base import ServedModel
from cogmill.runtimes.loras import Loras
from cogmill.stream import Source, Stream
from cogmill.text.prompts import checked_ids
from cogmill.text.sandbox import Sandbox

log = logging.getLogger(__name__)


class LLM:
    """A loaded model with its adapters. Any number of threads may call it, and their requests are decoded together.

    The keywords of the constructor are the fields of `LoadOptions`; those of the generating methods are the fields of
    `Params`. A prompt is a string (used as it is), a list of token ids, or a list of chat messages.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Unpack[LoadKeywords]) -> None:
        started = time.monotonic()
        self.options = LoadOptions.parse({"model": model, **options})
        self.device = hardware.pick_device(self.options.device)
        self.files = locate_model(self.options.model or default_model(self.device.type), self.options)
        self.name = self.files.name
        self.runtime = choose.choose(self.files, self.options, self.device)
        loras = Loras(self.options)
        self._runtime = choose.load(self.runtime, self.files, loras, self.options, self.device)
        self.loras, self.lora_errors = loras.paths, loras.errors
        self.kernel_faults = self._runtime.kernel_faults
        self.context_length, self.max_batch = self._runtime.capacity.context, self._runtime.capacity.max_batch

        hardware.release_threads()  # from here on, the arithmetic runs on the engine's thread
        self._engine, sandbox = Engine(self._runtime), Sandbox()
        self._close = weakref.finalize(self, _release, self._engine, sandbox)
        tokenizers = {served.tokenizer for served in self._runtime.served.values()}
        self._preparers = {tokenizer: Preparer(tokenizer, sandbox, self._runtime) for tokenizer in tokenizers}
        log.info(
            "Loaded %s in %.1f s with the %s runtime (%s). Context: %d tokens. Adapters: %s.",
            *(self.name, time.monotonic() - started, self.runtime, self._runtime.description),
            *(self.context_length, ", ".join(self.loras) or "none"),
        )

    def generate(self, prompt: Prompt, **params: Unpack[ParamsKeywords]) -> Completion:
        return self.stream(prompt, **params).result()

    def stream(self, prompt: Prompt, **params: Unpack[ParamsKeywords]) -> Stream:
        """Starts at once. Bad input raises here, before any output."""
        return self.submit(prompt, Params.parse(params))

    def submit(
        self,
        prompt: Prompt,
        params: Params,
        notify: Callable[[bool], object] | None = None,
        ids: Sequence[int] | None = None,
    ) -> Stream:
        """`stream` for servers. `notify` is called when there is more to `read`, and told whether that is the last.

        It runs on the engine's thread, so it must be quick and must not raise. A caller that has the prompt's `ids`
        from `prompt_ids` saves encoding it again.
        """
        job, source = self._prepare(prompt, params, ids)
        job.notify = notify
        return Stream(self._engine, job, source)

    def batch(self, prompts: Iterable[Prompt], **keywords: Unpack[BatchKeywords]) -> list[Completion]:
        """Takes what `iter_batch` takes. Every prompt is checked before the first one runs."""
        settings: dict[str, Any] = {key: value for key, value in keywords.items() if key in _BATCH_KEYWORDS}
        params, rows = Params.parse({key: value for key, value in keywords.items() if key not in settings}), []
        for row in _rows(prompts, params):
            try:
                ids = self._checked(row.prompt, params)
            except InputError as error:
                raise type(error)(f"{row.place}: {error}", error.param) from None
            rows.append(replace(row, ids=array("i", ids)))  # a list would take nine times the memory
        return [answer.completion() for answer in run_batch(self, rows, len(rows), **settings)]

    def iter_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        n: int = 1,
        progress: bool = False,
        cache: str | os.PathLike[str] | None = None,
        force: bool = False,
        cache_only: bool = False,
        **params: Unpack[ParamsKeywords],
    ) -> Iterator[Completion]:
        """`n` answers for each prompt, in order, reading only as far ahead as keeps the engine's batch full.

        `cache` names an SQLite file that keeps answers as they finish. `force` recomputes those that it has, and
        `cache_only` generates nothing and raises `CacheMissError` naming those that it lacks.
        """
        rows, total = _rows(prompts, Params.parse(params)), len(prompts) if isinstance(prompts, Sequence) else None
        answers = run_batch(self, rows, total, n=n, progress=progress, cache=cache, force=force, cache_only=cache_only)
        return (answer.completion() for answer in answers)

    def logits(self, tokens: Sequence[int], lora: str | None = None) -> Tensor:
        """float32 [tokens, vocabulary], on the CPU."""
        ids = checked_ids(tokens, self._served(lora).vocabulary, "tokens")
        job, _ = self._prepare(ids, Params(max_new_tokens=0, echo=True, temperature=0, lora=lora))
        job, logits = replace(job, prompt_output="logits", salt=None), torch.empty(len(ids), job.vocabulary)
        self._engine.submit(job)
        try:
            while not isinstance(event := job.events.get(), Drawn):
                if isinstance(event, EngineError):
                    raise event
                if isinstance(event, PromptLogits):
                    logits[event.start : event.start + len(event.logits)] = event.logits
        finally:
            self._engine.cancel(job)
        return logits

    def tokenize(self, prompt: Prompt, lora: str | None = None) -> list[int]:
        """The ids that the model would be given, BOS included."""
        served = self._served(lora)
        return self._preparers[served.tokenizer].encoder.encode(prompt, served.vocabulary)

    def prompt_ids(self, prompt: Prompt, lora: str | None = None) -> list[int]:
        """`tokenize` for a prompt that is about to be run. One past the context raises `ContextLengthError` early."""
        served = self._served(lora)
        return self._preparers[served.tokenizer].encoder.encode(prompt, served.vocabulary, self.context_length)

    def detokenize(self, tokens: Sequence[int], lora: str | None = None, *, special: bool = False) -> str:
        """Special tokens are left out, unless `special` asks for their spellings."""
        served = self._served(lora)
        return served.tokenizer.decode(checked_ids(tokens, served.vocabulary, "tokens"), special=special)

    def has_chat_template(self, lora: str | None = None) -> bool:
        return self._served(lora).tokenizer.chat_template is not None

    def spells_special_token(self, text: str, lora: str | None = None) -> bool:
        return self._preparers[self._served(lora).tokenizer].encoder.formatted.search(text) is not None

    @property
    def healthy(self) -> bool:
        """False once the engine has failed or been closed. Only loading the model again helps then."""
        return self._engine.healthy

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def close(self) -> None:
        """End all requests with an `EngineError`, and free the model's memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _served(self, lora: str | None) -> ServedModel:
        if lora is not None and lora in self.lora_errors:
            raise InputError(f"lora={brief(lora)} could not be loaded: {self.lora_errors[lora]}", "lora")
        if lora not in self._runtime.served:
            raise InputError(
                f"lora={brief(lora)} is not loaded; the adapters are: {', '.join(self.loras) or 'none'}", "lora"
            )
        return self._runtime.served[lora]

    def _checked(self, prompt: Prompt, params: Params) -> list[int]:
        served = self._served(params.lora)
        return self._preparers[served.tokenizer].checked(served, prompt, params, None)

    def _prepare(self, prompt: Prompt, params: Params, known: Sequence[int] | None = None) -> tuple[Job, Source]:
        served = self._served(params.lora)
        return self._preparers[served.tokenizer].prepare(served, prompt, params, known, params.lora or self.name, self)


_BATCH_KEYWORDS = BatchKeywords.__optional_keys__ - ParamsKeywords.__optional_keys__


def _rows(prompts: Iterable[Prompt], params: Params) -> Iterator[Row]:
    if isinstance(prompts, str | bytes | Mapping):
        raise InputError(f"prompts should be a list of prompts, not {brief(prompts)}", "prompts")
    return (Row(f"prompts[{number}]", prompt, params) for number, prompt in enumerate(prompts))


def _release(engine: Engine, sandbox: Sandbox) -> None:
    engine.close()
    sandbox.close()
    if torch.cuda.is_initialized():
        gc.collect()  # the exllamas' models are full of cycles
        torch.cuda.empty_cache()
