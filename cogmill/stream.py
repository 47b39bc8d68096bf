"""One answer on its way: the engine's tokens become text on the reader's own thread, off the engine's critical path."""

import codecs
import weakref
from array import array
from collections.abc import Callable
from dataclasses import replace
from queue import Empty
from typing import Self

from cogmill.engine.job import Drawn, Event, PromptScores, Score
from cogmill.engine.loop import Engine
from cogmill.errors import EngineError
from cogmill.prepare import Request
from cogmill.result import Chunk, Completion, FinishReason, TokenLogprob
from cogmill.text.answer.parser import Parser
from cogmill.text.answer.stops import Stops
from cogmill.text.tokenizers.decoder import Decoder

_PATIENCE = 5.0  # seconds between a waiting reader's looks at the engine's health
_GATHER = 0.1  # seconds for which tokens pile up, for a reader that wants only the whole answer


class Stream:
    """An iterator of `Chunk`s. Closing it, or dropping it, cancels the request. One thread at a time may read it."""

    def __init__(
        self, engine: Engine, request: Request, notify: Callable[[bool], object] | None, owner: object
    ) -> None:
        """`owner` is kept alive, so that `LLM(...).stream(...)` does not lose its engine."""
        job = request.job()
        job.notify = notify
        self._engine, self._job, self._params, self._owner = engine, job, request.params, owner
        self._transcript = Transcript(request, job.sampling.seed)
        self.seed, self.prompt_tokens, self.times = job.sampling.seed, request.prompt_tokens, job.times
        self.done = False  # no more chunks will come
        self.completion: Completion | None = None  # set when the answer has ended; never, if it was cancelled
        engine.submit(job)
        self._cancel: Callable[[], object] = weakref.finalize(self, engine.cancel, job)

    @property
    def cached_tokens(self) -> int:
        return self._job.cached_tokens or 0

    @property
    def completion_tokens(self) -> int:
        return self._transcript.completion_tokens

    @property
    def steps(self) -> int:
        return self._transcript.steps

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        while not self.done:
            self._receive(None)
            if chunk := self._transcript.unsent():
                return chunk
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, timeout: float = 0) -> Chunk | None:
        """All the text that is ready, as one chunk. Waits up to `timeout` seconds for a token if there is none."""
        while not self.done and self._receive(timeout):
            timeout = 0
        return self._transcript.unsent()

    def wait(self, seconds: float) -> None:
        """Sleep that long, or until the last token is there. Waking a reader for every token slows the engine."""
        self._job.over.wait(seconds)

    def result(self) -> Completion:
        """Wait for the whole answer."""
        with self:
            while not self.done:
                if self._params.stop:  # only reading finds it, and until then the engine runs on
                    self._receive(None)
                else:
                    self.wait(_GATHER)
                    self.read()
        if self.completion is None:
            raise EngineError("the request was cancelled or had failed")
        return self.completion

    def close(self) -> None:
        """Cancel the request. Any thread may do so."""
        self.done = True
        self._cancel()
        self._job.events.put(None)
        self._job.over.set()

    def _receive(self, timeout: float | None) -> bool:
        """Take one event, and say whether there was one."""
        try:
            event = self._job.events.get(timeout != 0, timeout or _PATIENCE)
        except Empty:
            return not self._engine.healthy and not self._job.events.empty()
        except BaseException:  # Ctrl-C
            self.close()
            raise
        self._handle(event)
        return True

    def _handle(self, event: Event | None) -> None:
        if isinstance(event, Drawn):
            if completion := self._transcript.add(event):
                self.completion = replace(completion, cached_tokens=self.cached_tokens)
                self.close()
        elif isinstance(event, PromptScores):
            self._transcript.prompt_scores[event.start - 1 :] = event.scores
        elif isinstance(event, EngineError):
            self.close()
            raise event


class Transcript:
    """Makes an answer's text and its parts from its tokens, whether the engine draws them or a cache has them."""

    def __init__(self, request: Request, seed: int) -> None:
        self._request, self._params, self._seed = request, request.params, seed
        self._tokenizer, layout = request.served.tokenizer, request.layout
        special = not self._params.skip_special_tokens
        self._decoder = Decoder(self._tokenizer, len(request.healed), special=special)
        self._stops = Stops(self._params.stop, self._tokenizer, special=special)
        self._parser = None
        if not layout.is_plain and not self._params.echo:
            # The prompt is in it, so that one seed does not give every turn of a conversation the same ids.
            salt = array("Q", [seed, *request.ids] if layout.calls else []).tobytes()
            self._parser = Parser(layout, self._decoder.piece, salt, request.admits)
        self._thoughts_apart = self._parser is not None and self._parser.thoughts_apart
        self._drops_space = request.drops_space
        self._texts: list[str] = []
        self._ids: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._sent_texts = self._sent_ids = self._characters = self._reasoning_tokens = 0
        self._healed_characters = 0  # the end of the echoed prompt, with which the first new token begins
        self.prompt_scores: list[Score] = []  # of all its tokens but the first. They come before any drawn token
        self.completion_tokens = self.steps = 0

    def add(self, drawn: Drawn) -> Completion | None:
        """Take the next token. Gives the whole answer, if that token ends it."""
        if self._params.echo and not self._ids:
            self._echo()
        if self._params.max_new_tokens == 0:
            return self._completion("length")
        self.completion_tokens += 1
        if not drawn.after_draft:
            self.steps += 1
        self._ids.append(drawn.token)
        if drawn.score is not None:
            self._logprobs.append(self._logprob(drawn.token, drawn.score, self._characters - self._healed_characters))
        self._healed_characters = 0
        text = "" if drawn.finish == "stop" else self._decoder.push(drawn.token)
        if text and self._drops_space:
            text, self._drops_space = text.removeprefix(" "), False
        self._characters += len(text)
        armed = self.completion_tokens > self._params.min_new_tokens
        if self._parser is not None:
            self._parser.note(None if drawn.finish == "stop" else drawn.token, text)
            armed = armed and not (self._params.stop and self._parser.is_unstoppable())
        self._pass(self._stops.push(drawn.token, text, armed=armed))
        if self._stops.stopped:
            return self._completion("stop")
        if drawn.finish:
            self._pass(self._stops.flush())
            return self._completion(drawn.finish)
        return None

    def unsent(self) -> Chunk | None:
        """What is new since the last call, if it has text, thoughts or calls."""
        text, self._sent_texts = "".join(self._texts[self._sent_texts :]), len(self._texts)
        text, reasoning, content, calls = (text, "", text, []) if self._parser is None else self._parser.new()
        if not text and not reasoning and not calls:
            return None
        start, self._sent_ids = self._sent_ids, len(self._ids)
        logprobs = None if self._params.logprobs is None else self._logprobs[start:]
        return Chunk(text, self._ids[start:], logprobs, reasoning, content, calls, self._thoughts_apart)

    def _pass(self, text: str) -> None:
        self._texts.append(text)
        if self._parser is not None:
            was_thinking = self._parser.thinking
            self._parser.advance(len(text))
            if was_thinking or self._parser.thinking:
                self._reasoning_tokens = self.completion_tokens

    def _echo(self) -> None:
        request, text = self._request, self._request.echoed
        self._ids += request.ids[: request.prompt_tokens]
        self._texts.append(text)
        self._characters = len(text)
        if self._params.logprobs is None:
            return
        utf8, offset = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
        for token, score in zip(self._ids, [None, *self.prompt_scores], strict=True):
            self._logprobs.append(self._logprob(token, score, offset))
            spelt = utf8.decode(self._tokenizer.piece(token))
            # The tokenizer may have added BOS or a space that the text does not have.
            offset += next((len(part) for part in (spelt, spelt.removeprefix(" ")) if text.startswith(part, offset)), 0)
        self._healed_characters = min(len(text) - offset, len(request.healed))

    def _logprob(self, token: int, score: Score | None, offset: int) -> TokenLogprob:
        def piece(token: int) -> bytes:
            whole = self._tokenizer.piece(token)
            return whole.removeprefix(b" ") if self._drops_space else whole

        if score is None:
            return TokenLogprob(token, piece(token), None, offset)
        top = tuple(TokenLogprob(other, piece(other), logprob, offset) for other, logprob in score.top)
        return TokenLogprob(token, piece(token), score.logprob, offset, top)

    def _completion(self, reason: FinishReason) -> Completion:
        text = "".join(self._texts)
        is_whole = reason == "stop" and not self._stops.stopped
        text, reasoning, content, calls = (
            (text, None, text, []) if self._parser is None else self._parser.end(is_whole=is_whole)
        )
        return Completion(
            text=text,
            token_ids=self._ids,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            seed=self._seed,
            prompt_tokens=self._request.prompt_tokens,
            completion_tokens=self.completion_tokens,
            logprobs=None if self._params.logprobs is None else self._logprobs,
            model=self._request.model,
            steps=self.steps,
            reasoning=reasoning,
            content=content,
            tool_calls=calls,
            reasoning_tokens=self._reasoning_tokens,
            stop_string=self._stops.matched,
            thoughts_apart=self._thoughts_apart,
        )
