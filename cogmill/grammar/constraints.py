"""Compiling a grammar for one tokenizer. It happens on the caller's thread, and llguidance frees the GIL for it."""

import json
import threading
import time
from collections.abc import Collection, Sequence
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits

from cogmill import limits
from cogmill.errors import EngineError, InputError
from cogmill.grammar import grammars, trial_worker
from cogmill.grammar.faults import reworded
from cogmill.grammar.grammars import Grammar, refusal
from cogmill.grammar.lexicon import Lexicon, Mask
from cogmill.grammar.markers import Markers, Phase, Place, Thoughts, Trigger
from cogmill.params import Params
from cogmill.text.tokenizers.base import Tokenizer
from cogmill.workers.pool import WorkerError, Workers

_TRIAL_MEBIBYTES = 1024
_KEPT = 64  # compiled grammars, for each tokenizer
# Work is counted, and not timed, so that the load on a machine cannot decide which grammars it takes.
# The engine waits for each mask. The default fuel let one take 33 ms; formats and bounded strings need under 20,000.
_LIMITS = LLParserLimits(step_lexer_fuel=50_000, max_lexer_states=100_000, verbose_errors=False)
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_RENEWAL_SECONDS = 0.25  # of the engine's time that one request may spend on compiling its grammar again


class Constraint:
    """A compiled grammar, and where it applies. Each `Guide` works on copies of its matchers.

    The copies share a lexer, which grows as they go and makes their masks quicker. Once it passes a limit, all fail.
    """

    def __init__(
        self,
        lexicon: Lexicon,
        grammar: Grammar,
        thoughts: Thoughts | None,
        triggers: Sequence[Trigger],
        drops_space: bool,
    ) -> None:
        self.lexicon, self.markers, self.param = lexicon, Markers(thoughts, triggers), grammar.param
        self._grammar = grammar
        self.first: LLMatcher | None = None  # for an answer that is held from its first token
        self.later: LLMatcher | None = None  # for the text that a marker wakes it at
        self.spoiled = False  # one of the copies has failed
        self.renewals = 0
        self._spare_seconds = _RENEWAL_SECONDS
        bare, self._first_rule, self._later_rule = self._checked("@answer"), "@answer", "@answer"
        if triggers:
            self.later = bare
        elif thoughts is not None:
            self._later_rule = self._lead(bare, "\n", 2) + " @answer"
            self.later = self._checked(self._later_rule)
        if not triggers and not (thoughts and thoughts.opened):
            ways = [self._lead(bare, " ", 1) + " @answer" if drops_space else "@answer"]
            if thoughts is not None:  # the last token of a text may run past it
                rest = " /(?s:.*)/" if isinstance(thoughts.opening, str) else ""
                ways.append(('" "? ' if drops_space else "") + grammars.marker(thoughts.opening) + rest)
            self._first_rule = " | ".join(ways)
            self.first = bare if ways == ["@answer"] else self._checked(self._first_rule)
        self._bans: dict[Place, Mask | None] = {}
        for place in (self.markers.start, Place(Phase.WAITING), Place(Phase.WAITING, None)) if triggers else ():
            self.ban(place)  # these search the whole vocabulary, which the engine should not wait for

    def refresh(self) -> None:
        """Readies the constraint for one more request, on its caller's thread."""
        self._spare_seconds = _RENEWAL_SECONDS
        if self.spoiled:
            self._renew()

    def try_renewal(self) -> bool:
        """Gives the matchers a new lexer, unless that has taken too much of the engine's time already."""
        if self._spare_seconds <= 0:
            return False
        started = time.thread_time()
        self._renew()
        self._spare_seconds -= time.thread_time() - started
        return True

    def _renew(self) -> None:
        if self.first is not None:
            self.first = self._matcher(self._first_rule)
        if self.later is not None:
            self.later = self._matcher(self._later_rule)
        self.spoiled = False
        self.renewals += 1

    def ban(self, place: Place) -> Mask | None:
        """While it is dormant, the tokens that would wake it and break it at once. Mostly there are none."""
        if place not in self._bans:
            tokens = [n for marker, count in self.markers.progress(place) for n in self._breaking_tokens(marker, count)]
            self._bans[place] = self.lexicon.mask_of(tokens) if tokens else None
        return self._bans[place]

    def admits(self, parts: Sequence[int | str]) -> bool:
        """Whether these tokens and texts, which begin with a trigger, are a whole match."""
        assert self.later is not None
        trial, spell = self.later.deep_copy(), self.lexicon.spelling.greedily
        ids = [n for part in parts for n in ([part] if isinstance(part, int) else spell(part.encode()))]
        return trial.try_consume_tokens(ids) == len(ids) and trial.is_accepting() and not trial.is_error()

    def _breaking_tokens(self, marker: bytes, count: int) -> list[int]:
        """After `count` bytes of the marker: the tokens that end it, and go on with what cannot follow."""
        if not (overruns := self.lexicon.overruns(marker, count)):
            return []
        assert self.later is not None
        trial, spell = self.later.deep_copy(), self.lexicon.spelling.greedily
        trial.consume_tokens([] if self.markers.binds else spell(marker))
        return [n for n, rest in overruns.items() if trial.validate_tokens(ids := spell(rest)) != len(ids)]

    def _lead(self, bare: LLMatcher, character: str, most: int) -> str:
        """What may stand before the answer, since the reader drops up to `most` of that character there.

        If the answer can begin with it too, they must all be there, or the reader would take off the answer's own.
        """
        ambiguous = bare.validate_tokens(self.lexicon.spelling.greedily(character.encode()))
        return f"{grammars.marker(character)}{{{most if ambiguous else 0},{most}}}"

    def _matcher(self, start: str) -> LLMatcher:
        outer = f"start: {start}" if self._grammar.forces else f"{_NO_FORCING}start: {start}"
        parts = [{"lark_grammar": outer}, {"name": "answer", "lark_grammar": self._grammar.lark}]
        return LLMatcher(self.lexicon.library, json.dumps({"grammars": parts}), log_level=0, limits=_LIMITS)

    def _checked(self, start: str) -> LLMatcher:
        """llguidance raises nothing. It keeps its errors, and finds some only at a mask or a rollback."""
        matcher = self._matcher(start)
        allowed = int.from_bytes(matcher.compute_bitmask(), "little") & ~(1 << self.lexicon.spelling.eos_token_id)
        trial = matcher.deep_copy()
        if allowed and not trial.is_error():  # this finds stop= and max_tokens=, with which text could be taken back
            trial.consume_token(allowed.bit_length() - 1)
            trial.rollback(1)
        if fault := trial.get_error() or "".join(matcher.get_grammar_warnings()[:1]):
            reason = reworded(fault, self.param)
            if "oneOf" in fault and self._grammar.one_ofs:
                reason += f" (at {', '.join(self._grammar.one_ofs):.200})"
            raise refusal(self.param, reason)
        return matcher


class Trials(Workers[None]):
    """Where a new grammar is compiled first."""

    def __init__(self) -> None:
        super().__init__(trial_worker.compile_grammar, most=8, mebibytes=_TRIAL_MEBIBYTES)

    def check(self, grammar: Grammar) -> None:
        seconds = limits.GRAMMAR_SECONDS
        try:
            self.call(LLMatcher.grammar_from_lark(_NO_FORCING + grammar.lark), cpu_seconds=seconds)
        except WorkerError as error:
            if error.timed_out:
                reason = f"compiling it takes more than {seconds} seconds, which is the limit"
            elif error.out_of_stack:
                reason = "its rules or $refs lead through too many others"
            elif error.out_of_memory:
                reason = f"compiling it takes more than {_TRIAL_MEBIBYTES:,} MiB"
            else:
                raise EngineError(f"the process that tries grammars {error}; the next request starts another") from None
            raise refusal(grammar.param, reason) from None


class Compiler:
    """It costs nothing until its first use. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, trials: Trials) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._lexicon: Lexicon | None = None
        self._compiled = lru_cache(_KEPT)(partial(_compile, trials))

    def compile(
        self,
        grammar: Grammar,
        params: Params,
        end_ids: Collection[int],
        thoughts: Thoughts | None = None,
        triggers: Sequence[Trigger] = (),
        drops_space: bool = False,
    ) -> Constraint:
        """With `triggers`, the grammar is dormant until one is drawn. Otherwise all that follows the thoughts matches.

        `drops_space` says that the reader takes a space off the start of the text.
        """
        _check_other_params(grammar.param, params, binds=grammar.binds and not triggers)
        if not end_ids:
            raise InputError(
                f"{grammar.param} needs an end token, and the model has none; give stop_token_ids", grammar.param
            )
        with self._lock:
            lexicon = self._lexicon = self._lexicon or Lexicon(self._tokenizer)
        if texts := [n for n in params.stop_token_ids if lexicon.printed(n) and n not in lexicon.spelling.reserved]:
            message = (
                f"stop_token_ids has {texts[0]}, which is text, and could end an answer that {grammar.param} holds"
            )
            raise InputError(f"{message}; only special tokens can be given", "stop_token_ids")
        constraint = self._compiled(lexicon, grammar, thoughts, tuple(triggers), drops_space)
        constraint.refresh()
        return constraint


def _compile(
    trials: Trials,
    lexicon: Lexicon,
    grammar: Grammar,
    thoughts: Thoughts | None,
    triggers: Sequence[Trigger],
    drops_space: bool,
) -> Constraint:
    trials.check(grammar)
    return Constraint(lexicon, grammar, thoughts, triggers, drops_space)


def _check_other_params(param: str, params: Params, *, binds: bool) -> None:
    clashes = {
        "min_new_tokens": (params.min_new_tokens, "a match may be shorter"),
        "ignore_eos": (params.ignore_eos, "nothing could follow a match"),
        "token_healing": (params.token_healing, "the first token would begin in the prompt"),
        "stop": (params.stop and binds, "it could end an answer before it matches"),
    }
    for name, (given, reason) in clashes.items():
        if given:
            raise InputError(f"{name} cannot be given with {param}, since {reason}", name)
