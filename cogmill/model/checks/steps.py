"""Recording a runner's graphs, and checking its steps from end to end. A feature that fails costs only itself.

The yardstick is the same kernels with no graphs and no overlap. Every faster way to run a step must give its bits.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import get_args

from cogmill.adapters.pool import Lora
from cogmill.kernels.comparison import Verdict, last_line
from cogmill.kernels.ops import SiteKind, SiteKinds
from cogmill.kernels.tuning import Tuning
from cogmill.model.checks import verdicts
from cogmill.model.checks.probe import Probe, Results, same_bits
from cogmill.model.forward import DecodeSteps, PromptSteps
from cogmill.model.graphs import ADAPTER_SETS
from cogmill.model.runner import ModelRunner

_EVERY_KIND: SiteKinds = frozenset(get_args(SiteKind))


class MismatchError(Exception):
    """A step gave other bits than the yardstick."""


class CheckedSteps:
    """Holds a runner, and decides which graphs it has."""

    def __init__(self, runner: ModelRunner, given_up: Iterable[str]) -> None:
        self.runner, self.verdict = runner, Verdict()
        self._given_up: set[str] = set()
        self._adapter_sets: list[SiteKinds] = []
        for feature in given_up:
            self._turn_off(feature)

    @property
    def replays_decode(self) -> bool:
        return self._records("decode_graphs")

    def prepare(self, loras: Sequence[Lora], *, check: bool) -> None:
        """Record the graphs for the base and for the adapters that were given at start."""
        runner = self.runner
        if self._records("prompt_graphs"):
            self.attempt("prompt_graphs", partial(_record, runner.prompt_graphs, None))
        if self._records("decode_graphs"):
            self.attempt("decode_graphs", partial(_record, [runner.decode], None))
        if self._records("decode_graphs"):
            self.attempt("drafts", partial(_record, runner.draft_graphs, None))
        if check:
            self._check_base()
        for lora in loras:
            self.kinds_for([lora], check=check)

    def kinds_for(self, loras: Sequence[Lora], *, check: bool) -> SiteKinds | None:
        """The kinds of site at which a step with these adapters launches their kernels. It may record new graphs."""
        if not loras:
            return None
        kinds: SiteKinds = frozenset().union(*(lora.kinds for lora in loras))
        if kinds in self._adapter_sets or not self._records("adapter_graphs"):
            return kinds
        if len(self._adapter_sets) >= ADAPTER_SETS - 1:  # the last set must serve whatever comes
            kinds = min((other for other in self._adapter_sets if kinds <= other), key=len, default=_EVERY_KIND)
        if kinds not in self._adapter_sets:
            self._adapter_sets.append(kinds)
            self.attempt("adapter_graphs", partial(self._add_adapter_set, kinds, loras[0], check=check))
        return kinds

    def attempt(self, feature: str, work: Callable[[], object]) -> None:
        """Give up the feature if the work fails."""
        if feature in self._given_up:
            return
        try:
            work()
            return
        except MismatchError as error:
            self.verdict.wrong[feature] = str(error)
        except Exception as error:  # a capture can fail in any way
            self.verdict.broken[feature] = last_line(error)
        self._turn_off(feature)

    @cached_property
    def _yardstick(self) -> ModelRunner:
        return self.runner.retuned(replace(self.runner.forward.backend.tuning, synchronous=True))

    def _records(self, feature: str) -> bool:
        return self.runner.forward.backend.capturable and feature not in self._given_up

    def _turn_off(self, feature: str) -> None:
        runner = self.runner
        self._given_up.add(feature)
        if feature == "drafts":
            runner.verify = runner.draft_model = None
        elif feature == "prompt_graphs":
            for prompts in runner.prompt_graphs:
                prompts.forget()
        elif feature == "decode_graphs":
            for steps in (runner.decode, *runner.draft_graphs):
                steps.forget()
        elif feature == "adapter_graphs":
            for graphs in self._graphs_with_adapters():
                graphs.forget(keep_base=True)

    def _graphs_with_adapters(self) -> list[PromptSteps | DecodeSteps]:
        runner, found = self.runner, list[PromptSteps | DecodeSteps]()
        if "prompt_graphs" not in self._given_up:
            found.append(runner.prefill)
        if "decode_graphs" not in self._given_up:
            found += [runner.decode] if runner.verify is None else [runner.decode, runner.verify]
        return found

    def _check_base(self) -> None:
        subject, yardstick = Probe(self.runner), Probe(self._yardstick)
        eager = Probe(self.runner.retuned(self.runner.forward.backend.tuning))
        hidden, alone = yardstick.prompt(), yardstick.steps()

        def after_prompt(steps: Callable[..., Results], **keywords: bool) -> Results:
            yardstick.prompt()
            return steps(**keywords)

        batched = after_prompt(yardstick.steps, in_a_full_batch=True)
        if not same_bits(batched, alone):
            self.verdict.unsteady["a decode step"] = "a row has other bits in a full batch than alone"
        if not same_bits([*eager.prompt(), *eager.steps()], [*hidden, *alone]):
            self.verdict.unsteady["a step outside a graph"] = "it has other bits when its kernels overlap"
        elif not same_bits(eager.prompt(beside_a_long_one=True), hidden):
            self.verdict.unsteady["a prompt"] = "it has other bits beside a long one than alone"

        def decode_graphs() -> None:
            _expect(after_prompt(subject.steps), alone, "a replayed step")
            _expect(after_prompt(subject.steps, in_a_full_batch=True), batched, "a replayed batch")

        if self._records("prompt_graphs"):
            self.attempt("prompt_graphs", lambda: _expect(subject.prompt(), hidden, "a replayed prompt"))
        if self._records("decode_graphs"):
            self.attempt("decode_graphs", decode_graphs)
        if self.runner.verify is not None:
            self.attempt("drafts", lambda: _expect(after_prompt(subject.verifying_step), alone, "a verifying step"))

    def _add_adapter_set(self, kinds: SiteKinds, lora: Lora, *, check: bool) -> None:
        _record(self._graphs_with_adapters(), kinds)
        if not check:
            return
        for what, subject, yardstick in (
            ("a row with no adapter", Probe(self.runner, kinds), Probe(self._yardstick)),
            ("a row with an adapter", Probe(self.runner, kinds, lora), Probe(self._yardstick, kinds, lora)),
        ):
            hidden, steps = yardstick.prompt(), yardstick.steps()
            _expect([*subject.prompt(), *subject.steps()], [*hidden, *steps], what)
            if self.runner.verify is not None:
                subject.prompt()
                _expect(subject.verifying_step(), steps, f"{what} in a verifying step")


def started(runner: ModelRunner, loras: Sequence[Lora], facts: object) -> tuple[CheckedSteps, Verdict]:
    """The runner with its graphs, and what was given up. `facts` are whatever else picks the kernels of its steps."""
    backend, blocked = runner.forward.backend, Verdict(wrong=_blocked(runner))

    def attempt(tuning: Tuning, given_up: Collection[str] = (), *, check: bool = True) -> tuple[CheckedSteps, Verdict]:
        steps = CheckedSteps(runner.retuned(tuning), [*blocked.faults, *given_up])
        steps.prepare(loras, check=check)
        return steps, steps.verdict

    if not backend.needs_check:
        steps, verdict = attempt(backend.tuning, check=False)
        return steps, blocked | verdict
    remembered = verdicts.Remembered(backend, facts, [sorted(lora.kinds) for lora in loras])
    if (known := remembered.read()) is not None:
        steps, verdict = attempt(verdicts.weakened(backend.tuning, known.faults), known.faults, check=False)
        if not verdict.findings:
            return steps, blocked | known
        del steps
    steps, verdict = verdicts.with_fallbacks(attempt, backend.tuning)
    remembered.write(verdict)
    return steps, blocked | verdict


def _blocked(runner: ModelRunner) -> dict[str, str]:
    """The graphs that would hold a reference. Most references read tensors on the host, which no graph allows."""
    if not runner.forward.backend.capturable:
        return {}
    blocked: dict[str, str] = {}
    replaced = {name for stage in runner.forward.stages for name in stage.backend.replaced}
    for name in sorted(replaced - {"prefill_attention"}):  # which runs between graphs
        blocked.setdefault(_graphs_that_hold(name), f"it needs the kernel for {name}")
    if runner.draft_model is not None:
        for name in sorted(runner.draft_model.forward.backend.replaced - {"prefill_attention"}):
            blocked.setdefault("drafts", f"the draft model needs the kernel for {name}")
    return blocked


def _graphs_that_hold(operation: str) -> str:
    if operation.endswith((".add_lora", ".add_expert_lora")):
        return "adapter_graphs"
    if operation in ("sampler.draw", "sampler.commit"):
        return "drafts"
    return "prompt_graphs" if operation.startswith("prefill.") else "decode_graphs"


def _record(each: Iterable[PromptSteps | DecodeSteps], kinds: SiteKinds | None) -> None:
    for graphs in each:
        graphs.record(kinds)


def _expect(got: Results, want: Results, what: str) -> None:
    if not same_bits(got, want):
        raise MismatchError(f"{what} has other bits than from plain launches")
