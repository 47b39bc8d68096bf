"""A model in memory, with its engine and its adapters."""

import copy
import gc
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from cogmill import hardware
from cogmill.adapters.served import ServedModel
from cogmill.adapters.startup import StartupAdapters
from cogmill.catalog import Catalog, check_name
from cogmill.engine.job import Drawn, PromptLogits
from cogmill.engine.loop import Engine, Stats
from cogmill.errors import EngineError, InputError, ModelError, brief
from cogmill.formats.identity import Stamp, content_files, stamps_of
from cogmill.options import LoadKeywords, LoadOptions, default_model
from cogmill.params import Params, Prompt
from cogmill.prepare import Request
from cogmill.runtimes import choose
from cogmill.sources.locate import locate_adapter, locate_model
from cogmill.stream import Stream
from cogmill.text.chat.prompts import checked_ids
from cogmill.workers.pool import Workers

log = logging.getLogger(__name__)


class LoadedModel:
    """The part of `LLM` that servers and batches are built on: it prepares requests and submits them."""

    _original: "LoadedModel"  # of a snapshot, which must keep it from being collected and closed

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Unpack[LoadKeywords]) -> None:
        started = time.monotonic()
        self.options = LoadOptions.parse({"model": model, **options})
        self.device = hardware.pick_device(self.options.device)
        self.files = locate_model(self.options.model or default_model(self.device.type), self.options)
        self.name = self.files.name
        self._places = [file.absolute() for file in self.files.weights], self.files.folder.absolute()
        self._stamps = stamps_of(content_files(*self._places))
        self.runtime = choose.choose(self.files, self.options, self.device)
        loras = StartupAdapters(self.options)
        self._runtime = choose.load(self.runtime, self.files, loras, self.options, self.device)
        self.kernel_faults = self._runtime.kernel_faults
        self.context_length, self.max_batch = self._runtime.capacity.context, self._runtime.capacity.max_batch

        hardware.release_threads()  # from here on, the arithmetic runs on the engine's thread
        hardware.release_heap()
        self._catalog = Catalog(self._runtime, loras.errors)
        self._engine = Engine(self._runtime)
        self._close = weakref.finalize(self, _release, self._engine, self._catalog.processes)
        log.info(
            "Loaded %s in %.1f s with the %s runtime (%s). Context: %d tokens. Adapters: %s.",
            *(self.name, time.monotonic() - started, self.runtime, self._runtime.description),
            *(self.context_length, ", ".join(self.loras) or "none"),
        )

    def prepare(self, prompt: Prompt, params: Params, now: datetime | None = None) -> Request:
        """Check and encode a prompt, and compile its constraint. All bad input raises here.

        A chat template that asks for the date is told `now`, or else the clock's.
        """
        if self.options.share_prefixes:
            params = params.model_copy(update={"cache_salt": None})
        return self._catalog[params.lora].prepare(prompt, params, params.lora or self.name, now)

    def submit(self, request: Request, notify: Callable[[bool], object] | None = None) -> Stream:
        """Start an answer. `notify` is called when there is more to `read`, and told whether that is the last.

        It runs on the engine's thread, so it must be quick and must not raise.
        """
        return Stream(self._engine, request, notify, self)

    def snapshot(self) -> Self:
        """This model, with each adapter's name held to what it means now. Prompts that belong together use one."""
        view = copy.copy(self)
        view._catalog, view._original = self._catalog.snapshot(), self
        return view

    def served(self, lora: str | None = None) -> ServedModel:
        """The base model, or the model with that adapter."""
        return self._catalog[lora].served

    def logits(self, tokens: Sequence[int], lora: str | None = None) -> Tensor:
        """The model's output after each token: float32 [tokens, vocabulary], on the CPU."""
        ids = checked_ids(tokens, self.served(lora).vocabulary, "tokens")
        job = self.prepare(ids, Params(max_new_tokens=0, echo=True, temperature=0, lora=lora)).job()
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

    def tokenize(self, prompt: Prompt, lora: str | None = None, params: Params | None = None) -> list[int]:
        """The ids that the model would be given, BOS included. `params` brings tools and the template's variables."""
        return self._encoded(prompt, lora, params, None)

    def prompt_ids(self, prompt: Prompt, lora: str | None = None, params: Params | None = None) -> list[int]:
        """`tokenize` for a prompt that is about to be run. One past the context raises `ContextLengthError` early."""
        return self._encoded(prompt, lora, params, self.context_length)

    def detokenize(self, tokens: Sequence[int], lora: str | None = None, *, special: bool = False) -> str:
        """The tokens' text. Special ones are left out, unless `special` asks for their spellings."""
        served = self.served(lora)
        return served.tokenizer.decode(checked_ids(tokens, served.vocabulary, "tokens"), special=special)

    def pieces(self, tokens: Sequence[int], lora: str | None = None) -> list[bytes]:
        """The bytes of each token. A special token has its spelling."""
        served = self.served(lora)
        return [served.tokenizer.piece(token) for token in checked_ids(tokens, served.vocabulary, "tokens")]

    def has_chat_template(self, lora: str | None = None) -> bool:
        return self.served(lora).tokenizer.chat_template is not None

    def is_formatted(self, text: str, lora: str | None = None) -> bool:
        """Whether the text is laid out in the chat template's own tokens already."""
        return self._catalog[lora].encoder.is_formatted(text)

    @property
    def loras(self) -> dict[str, Path]:
        """The adapters that requests may name now, and where each came from."""
        return self._catalog.paths

    @property
    def lora_errors(self) -> dict[str, str]:
        """Why each of the adapters that `skip_bad_loras` left out could not be loaded."""
        return self._catalog.errors

    def add_lora(self, name: str, source: str | os.PathLike[str]) -> None:
        """Fetch and read an adapter on this thread, while other requests go on. It replaces any of that name.

        `source` is whatever `loras` takes. It is trusted, so it must not come from a caller.
        """
        check_name(name, self.name)
        self._catalog.add(name, self._located(source))

    def remove_lora(self, name: str) -> None:
        """Take an adapter's name away. Requests that have been submitted still finish with it."""
        self._catalog.remove(name)

    def borrow_lora(self, source: str | os.PathLike[str]) -> AbstractContextManager[str]:
        """`add_lora` for the length of a `with` block, under a name that follows from the content and is not listed."""
        return self._catalog.borrow(self._located(source))

    def digests(self, digest: Callable[[Stamp], str]) -> dict[str, str]:
        """What `digest` gives for each of the model's files, by role, as long as they are the ones that were loaded."""

        def check() -> None:
            if stamps_of(content_files(*self._places)) != self._stamps:
                raise ModelError(
                    f"the files of {self.name} have changed since it was loaded, so its answers cannot be cached; "
                    "load it again"
                )

        check()
        digests = {role: digest(stamp) for role, stamp in self._stamps.items()}
        check()
        return digests

    @property
    def healthy(self) -> bool:
        """False once the engine has failed or been closed. Only loading the model again helps then."""
        return self._engine.healthy

    @property
    def stats(self) -> Stats:
        loader = self._runtime.loader
        return replace(self._engine.stats, loras=len(self.loras), lora_host_bytes=loader.registry.used if loader else 0)

    def close(self) -> None:
        """End all requests with an `EngineError`, and free the model's memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _located(self, source: str | os.PathLike[str]) -> Path:
        if not self.healthy:
            raise EngineError("the model was closed, or its engine has failed")
        if self._runtime.loader is None:
            raise InputError(
                f"the {self.runtime} runtime takes adapters only at start; the native one can add them", "lora"
            )
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise InputError(f"source={brief(source)}: should be a folder, a file, a Hub id or a URL", "source")
        return locate_adapter(os.fspath(source), self.options)

    def _encoded(self, prompt: Prompt, lora: str | None, params: Params | None, context: int | None) -> list[int]:
        preparer = self._catalog[params.lora if lora is None and params is not None else lora]
        return preparer.encoder.encode(prompt, preparer.served.vocabulary, context, params)


def _release(engine: Engine, processes: Iterable[Workers[Any]]) -> None:
    engine.close()
    for process in processes:
        process.close()
    if torch.cuda.is_initialized():
        gc.collect()  # the exllamas' models are full of cycles
        torch.cuda.empty_cache()
