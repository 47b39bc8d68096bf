"""What holds one answer: its constraint and its calls as one grammar, and where in the answer that applies."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cogmill.errors import InputError
from cogmill.grammar import grammars
from cogmill.grammar.constraints import Compiler, Constraint
from cogmill.grammar.markers import Thoughts, Trigger
from cogmill.grammar.tools import calls, channels
from cogmill.params import Params
from cogmill.text.answer.layout import Layout
from cogmill.text.answer.parser import Admits


class Held(NamedTuple):
    layout: Layout  # with what the parser needs to know of the grammar
    constraint: Callable[[], Constraint] | None = None
    admits: Admits | None = None


def held(compiler: Compiler, params: Params, layout: Layout, end_ids: frozenset[int], drops_space: bool) -> Held:
    """Refuses what cannot be enforced. Schemas that are not strict are held in outline if they are too much in full."""
    attempt = partial(_held, compiler, params, layout, end_ids, drops_space)
    try:
        return attempt(in_outline=False)
    except InputError as error:
        has_lenient_tools = layout.calls is not None and not layout.calls.strict >= layout.calls.tools.keys()
        if error.param not in ("tools", "json_schema") or not (params.lenient_schema or has_lenient_tools):
            raise
    return attempt(in_outline=True)


def _held(
    compiler: Compiler, params: Params, layout: Layout, end_ids: frozenset[int], drops_space: bool, *, in_outline: bool
) -> Held:
    grammar, of_calls, triggers, thoughts = grammars.of(params, in_outline=in_outline), None, list[Trigger](), None
    if layout.calls is not None:
        of_calls, signatures = calls.grammar_of(layout.calls, layout.ids, in_outline=in_outline)
        grammar = None if layout.calls.required else grammar
        layout = replace(layout, calls=replace(layout.calls, signatures=signatures))
    if layout.channel is not None and (of_calls or grammar):
        grammar = channels.grammar_of(layout, of_calls, grammar)
    elif layout.calls is not None and of_calls is not None:
        grammar = of_calls if grammar is None else calls.or_else(of_calls, grammar)
        if not layout.constrained:
            triggers = [Trigger(layout.marker(text), layout.calls.family.bare) for text in layout.calls.triggers()]
    if grammar is None:
        return Held(layout)
    if layout.thoughts is not None:
        thoughts = Thoughts(
            layout.marker(layout.thoughts.opening), layout.marker(layout.thoughts.closing), layout.opened
        )
    compiled = partial(compiler.compile, grammar, params, end_ids, thoughts, triggers, drops_space)
    compiled()  # which refuses a bad one now
    return Held(layout, compiled, (lambda parts: compiled().admits(parts)) if triggers else None)
