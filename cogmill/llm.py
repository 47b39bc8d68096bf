"""The front door: load a model, then generate, stream or batch."""

import copy
import gc
import logging
import os
import time
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self, TypeAlias, Unpack

import torch
from torch import Tensor

from cogmill import hardware
from cogmill.batch.run import Row, run_batch
from cogmill.catalog import Catalog, check_name
from cogmill.engine.job import Drawn, Job, PromptLogits
from cogmill.engine.loop import Engine, Stats
from cogmill.errors import CogmillError, EngineError, InputError, brief
from cogmill.options import LoadKeywords, LoadOptions, default_model
from cogmill.params import Params, Prompt
from cogmill.result import Completion
from cogmill.runtimes import choose
from cogmill.runtimes.base import ServedModel
from cogmill.runtimes.loras import Loras
from cogmill.sources.locate import locate_adapter, locate_model
from cogmill.stream import Source, Stream
from cogmill.text.chat.prompts import checked_ids
from cogmill.workers import LineWorkers

log = logging.getLogger(__name__)

EachParams: TypeAlias = Params | Mapping[str, Any] | None


class LLM:
    """A loaded model with its adapters. Any number of threads may call it, and their requests are decoded together.

    The keywords of the constructor are the fields of `LoadOptions`; those of the generating methods are the fields of
    `Params`. A prompt is a string (used as it is), a list of token ids, or a list of chat messages.
    """

    _original: "LLM"  # of a snapshot, which must keep it from being collected and closed

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Unpack[LoadKeywords]) -> None:
        started = time.monotonic()
        self.options = LoadOptions.parse({"model": model, **options})
        self.device = hardware.pick_device(self.options.device)
        self.files = locate_model(self.options.model or default_model(self.device.type), self.options)
        self.name = self.files.name
        self.runtime = choose.choose(self.files, self.options, self.device)
        loras = Loras(self.options)
        self._runtime = choose.load(self.runtime, self.files, loras, self.options, self.device)
        self.kernel_faults = self._runtime.kernel_faults
        self.context_length, self.max_batch = self._runtime.capacity.context, self._runtime.capacity.max_batch

        hardware.release_threads()  # from here on, the arithmetic runs on the engine's thread
        self._catalog = Catalog(self._runtime, loras)
        self._engine = Engine(self._runtime)
        self._close = weakref.finalize(self, _release, self._engine, self._catalog.processes)
        log.info(
            "Loaded %s in %.1f s with the %s runtime (%s). Context: %d tokens. Adapters: %s.",
            *(self.name, time.monotonic() - started, self.runtime, self._runtime.description),
            *(self.context_length, ", ".join(self.loras) or "none"),
        )

    def generate(self, prompt: Prompt, **params: Any) -> Completion:
        return self.stream(prompt, **params).result()

    def stream(self, prompt: Prompt, **params: Any) -> Stream:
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

    def batch(
        self, prompts: Iterable[Prompt], params: Iterable[EachParams] | None = None, **keywords: Any
    ) -> list[Completion]:
        """Takes what `iter_batch` takes. Every prompt is checked before the first one runs."""
        settings: dict[str, Any] = {key: value for key, value in keywords.items() if key in _BATCH_KEYWORDS}
        shared, llm, rows = {key: value for key, value in keywords.items() if key not in settings}, self._snapshot(), []
        for row in _rows(prompts, params, shared):
            try:
                if isinstance(row.params, CogmillError):
                    raise row.params
                ids = llm._checked(row.prompt, row.params)
            except InputError as error:
                raise type(error)(f"{row.place}: {error}", error.param) from None
            rows.append(replace(row, ids=array("i", ids)))  # a list would take nine times the memory
        return [answer.completion() for answer in run_batch(llm, rows, len(rows), **settings)]

    def iter_batch(
        self,
        prompts: Iterable[Prompt],
        params: Iterable[EachParams] | None = None,
        *,
        n: int = 1,
        progress: bool = False,
        cache: str | os.PathLike[str] | None = None,
        force: bool = False,
        cache_only: bool = False,
        **shared: Any,
    ) -> Iterator[Completion]:
        """`n` answers for each prompt, in order, reading only as far ahead as keeps the engine's batch full.

        `params` has an entry for each prompt, which goes over the keywords.
        `cache` names an SQLite file that keeps answers as they finish. `force` recomputes those that it has, and
        `cache_only` generates nothing and raises `CacheMissError` naming those that it lacks.
        """
        rows, total = _rows(prompts, params, shared), len(prompts) if isinstance(prompts, Sequence) else None
        answers = run_batch(
            self._snapshot(), rows, total, n=n, progress=progress, cache=cache, force=force, cache_only=cache_only
        )
        return (answer.completion() for answer in answers)

    def with_thoughts(
        self, stored: Completion, prompt: Prompt, params: Params, ids: Sequence[int] | None = None
    ) -> Completion:
        """An answer from a cache, with `reasoning` split from `content`. The first release stored only the text."""
        ids = self.prompt_ids(prompt, params.lora, params) if ids is None else ids
        return self._catalog[params.lora].preparer.with_thoughts(stored, prompt, params, ids)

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

    def tokenize(self, prompt: Prompt, lora: str | None = None, params: Params | None = None) -> list[int]:
        """The ids that the model would be given, BOS included. `params` brings tools and the template's variables."""
        return self._encoded(prompt, lora, params, None)

    def prompt_ids(self, prompt: Prompt, lora: str | None = None, params: Params | None = None) -> list[int]:
        """`tokenize` for a prompt that is about to be run. One past the context raises `ContextLengthError` early."""
        return self._encoded(prompt, lora, params, self.context_length)

    def detokenize(self, tokens: Sequence[int], lora: str | None = None, *, special: bool = False) -> str:
        """Special tokens are left out, unless `special` asks for their spellings."""
        served = self._served(lora)
        return served.tokenizer.decode(checked_ids(tokens, served.vocabulary, "tokens"), special=special)

    def pieces(self, tokens: Sequence[int], lora: str | None = None) -> list[bytes]:
        """The bytes of each token. A special token has its spelling."""
        served = self._served(lora)
        return [served.tokenizer.piece(token) for token in checked_ids(tokens, served.vocabulary, "tokens")]

    def has_chat_template(self, lora: str | None = None) -> bool:
        return self._served(lora).tokenizer.chat_template is not None

    def tool_template(self, lora: str | None = None) -> str | None:
        """The chat template for requests with tools, if the model has a second one for them."""
        return self._served(lora).tokenizer.tool_template

    def is_formatted(self, text: str, lora: str | None = None) -> bool:
        """Whether the text is laid out in the chat template's own tokens already."""
        return self._catalog[lora].preparer.encoder.is_formatted(text)

    @property
    def loras(self) -> dict[str, Path]:
        """The adapters that requests may name now, and where each came from."""
        return {name: entry.path for name, entry in self._catalog.named.items()}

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
        """Requests that have been submitted still finish with it."""
        self._catalog.remove(name)

    def borrow_lora(self, source: str | os.PathLike[str]) -> AbstractContextManager[str]:
        """`add_lora` for the length of a `with` block, under a name that follows from the content and is not listed."""
        return self._catalog.borrow(self._located(source))

    def lora_identity(self, lora: str) -> tuple[str, ...]:
        """The SHA-256 of each of the adapter's files, as they were when it was loaded."""
        return self._catalog[lora].identity

    @property
    def healthy(self) -> bool:
        """False once the engine has failed or been closed. Only loading the model again helps then."""
        return self._engine.healthy

    @property
    def stats(self) -> Stats:
        return replace(self._engine.stats, loras=len(self._catalog.named))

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
        if self._runtime.pool is None:
            raise InputError(
                f"the {self.runtime} runtime takes adapters only at start; the native one can add them", "lora"
            )
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise InputError(f"source={brief(source)}: should be a folder, a file, a Hub id or a URL", "source")
        return locate_adapter(os.fspath(source), self.options)

    def _served(self, lora: str | None) -> ServedModel:
        return self._catalog[lora].served

    def _snapshot(self) -> Self:
        """This model with today's adapters. A batch runs on it, so that no answer is stored under another's key."""
        view = copy.copy(self)
        view._catalog, view._original = self._catalog.snapshot(), self
        return view

    def _encoded(self, prompt: Prompt, lora: str | None, params: Params | None, context: int | None) -> list[int]:
        entry = self._catalog[params.lora if lora is None and params is not None else lora]
        return entry.preparer.encoder.encode(prompt, entry.served.vocabulary, context, params)

    def _checked(self, prompt: Prompt, params: Params) -> list[int]:
        entry = self._catalog[params.lora]
        return entry.preparer.checked(entry.served, prompt, params, None)

    def _prepare(self, prompt: Prompt, params: Params, known: Sequence[int] | None = None) -> tuple[Job, Source]:
        if self.options.share_prefixes:
            params = params.model_copy(update={"cache_salt": None})
        entry = self._catalog[params.lora]
        return entry.preparer.prepare(entry.served, prompt, params, known, params.lora or self.name, self)


_BATCH_KEYWORDS = ("n", "progress", "cache", "force", "cache_only")
_LIMIT_NAMES = frozenset({"max_new_tokens", "max_tokens"})


def _rows(prompts: Iterable[Prompt], each: Iterable[EachParams] | None, shared: Mapping[str, Any]) -> Iterator[Row]:
    for name, given in (("prompts", prompts), ("params", () if each is None else each)):
        if isinstance(given, str | bytes | Mapping | Params) or not isinstance(given, Iterable):
            raise InputError(f"{name} should be a list with an entry for each prompt, not {brief(given)}", name)
    if each is None:
        params = Params.parse(shared)
        return (Row(f"prompts[{number}]", prompt, params) for number, prompt in enumerate(prompts))
    return (_row(number, *pair, shared) for number, pair in enumerate(zip_longest(prompts, each, fillvalue=...)))


def _row(number: int, prompt: Any, own: Any, shared: Mapping[str, Any]) -> Row:
    if prompt is ... or own is ...:
        short, long = ("prompts", "params") if prompt is ... else ("params", "prompts")
        raise InputError(f"{short} has {number:,} entries, and {long} has more", "params")
    try:
        if isinstance(own, Params):
            own = {name: getattr(own, name) for name in own.model_fields_set}
        if not isinstance(own, Mapping | None):
            raise InputError(f"its params should be a dict or a Params, not {brief(own)}", "params")
        if own and not _LIMIT_NAMES.isdisjoint(own):
            shared = {name: value for name, value in shared.items() if name not in _LIMIT_NAMES}
        return Row(f"prompts[{number}]", prompt, Params.parse({**shared, **(own or {})}))
    except InputError as error:
        return Row(f"prompts[{number}]", prompt, error)


def _release(engine: Engine, processes: Iterable[LineWorkers]) -> None:
    engine.close()
    for process in processes:
        process.close()
    if torch.cuda.is_initialized():
        gc.collect()  # the exllamas' models are full of cycles
        torch.cuda.empty_cache()
