"""One batch's use of a cache: it takes a stored answer only where the model would give that answer now."""

import logging
from dataclasses import replace
from datetime import datetime

from cogmill.batch.cache import AnswerCache, Conditions, Record
from cogmill.batch.format1 import Format1, KeyParts
from cogmill.batch.keys import Keys, digest_of
from cogmill.batch.work import Answer
from cogmill.engine.job import Drawn, Score
from cogmill.loaded import LoadedModel
from cogmill.prepare import Request
from cogmill.result import Completion
from cogmill.stream import Transcript
from cogmill.text.chat.prompts import is_chat

log = logging.getLogger(__name__)

_NAMED = 20  # answers in a warning


class StoredAnswers:
    def __init__(self, llm: LoadedModel, cache: AnswerCache, *, force: bool, cache_only: bool) -> None:
        self._cache, self._options, self._force, self._cache_only = cache, llm.options, force, cache_only
        digests = llm.digests(cache.digest)
        self._keys = Keys(digests, llm.options)
        self._conditions = Conditions(llm.runtime, llm.device.type, llm.context_length)
        self._format1 = Format1(llm, cache, digest_of(digests)) if cache.has_format1 and not force else None
        self._outdated: list[str] = []
        # Chat templates are told this, so that a batch that resumes after midnight has the same prompts.
        self.now = datetime.fromisoformat(cache.pinned("now", datetime.now().isoformat()))

    def find(self, answer: Answer) -> Completion | None:
        """Every answer of the batch must be looked up, in order, since repeats are counted. This sets its `key`."""
        lookups = [] if self._format1 is None else self._format1.lookups(answer)
        if (request := answer.request) is not None:
            answer.key = self._keys.next(request, is_chat=is_chat(answer.row.prompt))
            for record in () if self._force else self._cache.get(answer.key):
                if done := self._replayed(request, record):
                    return done
        return self._migrated(answer, lookups)

    def keep(self, answer: Answer, done: Completion) -> None:
        self._cache.put(answer.key, Record.of(done, self._conditions))

    def close(self) -> None:
        if self._outdated:
            places = ", ".join(self._outdated[:_NAMED]) + (", ..." if len(self._outdated) > _NAMED else "")
            log.warning(
                "%d answers came from an earlier release, which read their prompts differently or cut them at another "
                "context: %s. A run without cache_only answers them afresh.",
                *(len(self._outdated), places),
            )

    def _migrated(self, answer: Answer, lookups: list[KeyParts]) -> Completion | None:
        """A row of format 1 is adopted if it still stands. `cache_only` has no better answer than one that does not."""
        if self._format1 is None:
            return None
        request, rows = answer.request, self._format1.rows(lookups)
        for row in rows:
            if request is not None and row.answers(request):
                record = Record.of(row.completion, row.conditions)
                if done := self._replayed(request, record):
                    self._cache.put(answer.key, record)
                    return done
        if rows and self._cache_only:
            self._outdated.append(answer.place)
            return rows[0].completion if request is None else replace(rows[0].completion, model=request.model)
        return None

    def _replayed(self, request: Request, record: Record) -> Completion | None:
        if not self._suits(record.conditions):
            return None
        done = _replay(request, record)
        return done and replace(done, steps=0)

    def _suits(self, then: Conditions) -> bool:
        """What the user has set must be as it was. What is left to us may have been chosen otherwise."""
        options, now = self._options, self._conditions
        if options.runtime != "auto" and then.runtime != now.runtime:
            return False
        if options.device != "auto" and then.device != now.device:
            return False
        # The other runtimes choose longrope's factors by the context, so there it can change any answer.
        return options.max_seq_len is None or then.runtime == now.runtime == "native" or then.context == now.context


def _replay(request: Request, record: Record) -> Completion | None:
    """The answer that today's code makes of stored tokens, if it would end with the last of them.

    One that the context cut ends there at no other context, and one that is too long for this context ends earlier.
    """
    transcript, scores = Transcript(request, record.seed), [Score(*score) for score in record.scores]
    if request.params.echo:
        count = request.prompt_tokens - 1
        transcript.prompt_scores, scores = scores[:count], scores[count:]
    if not record.tokens:  # only the prompt was asked for
        return transcript.add(Drawn(0))
    for n, token in enumerate(record.tokens):
        drawn = Drawn(token, scores[n] if scores else None)
        if token in request.end_ids:
            drawn = drawn._replace(finish="stop")
        elif request.prompt_tokens + n + 1 == request.limit:
            drawn = drawn._replace(finish="length")
        if done := transcript.add(drawn):
            return done if n + 1 == len(record.tokens) else None
    return None
