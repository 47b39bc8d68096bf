"""The Python API: load a model, then generate, stream or batch."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from cogmill.batch.run import run_batch
from cogmill.batch.work import Row
from cogmill.errors import InputError, brief
from cogmill.loaded import LoadedModel
from cogmill.params import Params, Prompt
from cogmill.result import Completion
from cogmill.stream import Stream

EachParams: TypeAlias = Params | Mapping[str, Any] | None

_LIMIT_NAMES = frozenset({"max_new_tokens", "max_tokens"})


class LLM(LoadedModel):
    """A loaded model with its adapters. Any number of threads may call it, and their requests are decoded together.

    The keywords of the constructor are the fields of `LoadOptions`; those of the generating methods are the fields of
    `Params`. A prompt is a string (used as it is), a list of token ids, or a list of chat messages.
    """

    def generate(self, prompt: Prompt, **params: Any) -> Completion:
        return self.stream(prompt, **params).result()

    def stream(self, prompt: Prompt, **params: Any) -> Stream:
        """The answer as it is written. It starts at once, and bad input raises here, before any output."""
        return self.submit(self.prepare(prompt, Params.parse(params)))

    def batch(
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
    ) -> list[Completion]:
        """`n` answers for each prompt, in order. Every prompt is checked before the first one runs.

        `params` has an entry for each prompt, which goes over the keywords.
        `cache` names an SQLite file that keeps answers as they finish. `force` recomputes those that it has, and
        `cache_only` generates nothing and raises `CacheMissError` naming those that it lacks.
        """
        rows = list(_rows(prompts, params, shared))
        answers = run_batch(
            self, rows, len(rows), n=n, progress=progress, cache=cache, force=force, cache_only=cache_only, eager=True
        )
        return [answer.completion() for answer in answers]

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
        """The answers of `batch`, one by one. It reads only as far ahead as keeps the engine's batch full."""
        rows, total = _rows(prompts, params, shared), len(prompts) if isinstance(prompts, Sequence) else None
        answers = run_batch(self, rows, total, n=n, progress=progress, cache=cache, force=force, cache_only=cache_only)
        return (answer.completion() for answer in answers)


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
        return Row(f"prompts[{number}]", error=error)
