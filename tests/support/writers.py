"""A model that means to write a given text, under a request's real masks and parser. No weights are loaded."""

from types import SimpleNamespace

from cogmill import Params
from cogmill.engine.guide import Guide
from cogmill.engine.job import Drawn
from cogmill.grammar.constraints import Compiler
from cogmill.grammar.lexicon import allows
from cogmill.prepare import Preparer
from cogmill.stream import Transcript
from cogmill.text.chat.prompts import PromptEncoder
from cogmill.text.tokenizers.base import any_of, split
from support.constrained import TRIALS

ASK = [{"role": "user", "content": "Go."}]


class MaskedError(AssertionError):
    """The mask forbids what the model meant to write."""


class Writer:
    def __init__(self, tokenizer, sandbox):
        self.tokenizer, self.encoder = tokenizer, PromptEncoder(tokenizer, sandbox)
        served = SimpleNamespace(tokenizer=tokenizer, vocabulary=len(tokenizer.pieces), index=0, weights=None)
        runtime = SimpleNamespace(capacity=SimpleNamespace(context=2**20), prefix_kind=lambda length: None)
        self._preparer = Preparer(served, self.encoder, Compiler(tokenizer, TRIALS), runtime)
        self._tokens = tokenizer.special | tokenizer.added
        self._ids = {piece: n for n, piece in enumerate(tokenizer.pieces) if n not in self._tokens.values()}

    def prepare(self, prompt=ASK, **params):
        return self._preparer.prepare(prompt, Params.parse(params), "model", None)

    def prompt(self, prompt=ASK, **params):
        return self.tokenizer.decode(self.prepare(prompt, **params).ids, special=True)

    def write(self, text, prompt=ASK, *, longest=99, finish="stop", **params):
        """The answer. Each token is the longest that the mask allows, up to `longest` bytes."""
        request = self.prepare(prompt, seed=0, **params)
        guide = request.constraint and Guide(request.constraint(), request.job().sampling)
        transcript, chunks, done = Transcript(request, 0), [], None
        for token in self._drawn(" " * request.drops_space + text, request, guide, longest, finish):
            last = token in request.end_ids
            done = transcript.add(Drawn(token=token, finish=finish if last else None, score=None))
            chunks += filter(None, [transcript.unsent()])
            if done:
                break
        for name in ("text", "reasoning", "content"):
            assert "".join(getattr(chunk, name) for chunk in chunks) == (getattr(done, name) or "")
        deltas = [delta for chunk in chunks for delta in chunk.tool_calls]
        for index, call in enumerate(done.tool_calls):
            assert "".join(delta.arguments for delta in deltas if delta.index == index) == call.arguments
        return done

    def admits(self, text, **params):
        try:
            self.write(text, **params)
        except MaskedError:
            return False
        return True

    def _drawn(self, text, request, guide, longest, finish):
        def draw(candidates, rest):
            mask = guide and guide.masks()[0]
            mask = guide.free if guide and mask is None else mask
            assert not guide or guide.failure is None, guide.failure
            allowed = [n for n in candidates if n not in request.layout.banned and (mask is None or allows(mask, n))]
            if not allowed:
                raise MaskedError(f"{text!r} is masked at {rest!r}")
            if guide and allowed[0] not in request.end_ids:
                guide.advance(allowed[0])
            return allowed[0]

        for part in split(text, any_of(self._tokens), self._tokens):
            if isinstance(part, int):
                yield draw([part], self.tokenizer.piece(part))
                continue
            rest = part.encode()
            while rest:
                starts = [rest[:n] for n in range(min(len(rest), self.tokenizer.longest_piece), 0, -1)]
                starts.sort(key=lambda start: len(start) > longest)  # forced text has one spelling, however long
                yield (token := draw([self._ids[start] for start in starts if start in self._ids], rest))
                rest = rest[len(self.tokenizer.piece(token)) :]
        end = min(request.end_ids)
        yield draw([end], "its end") if finish == "stop" else end
