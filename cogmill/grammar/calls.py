"""The grammar that holds an answer's tool calls to their schemas, spelt as the model's family spells them."""

from collections.abc import Iterator
from typing import Any

from cogmill import limits
from cogmill.grammar import forcing, grammars
from cogmill.grammar.grammars import Grammar
from cogmill.text.answer.arguments import CLOSING, NAME_END, OPENING, Value, signature, tagged_values
from cogmill.text.answer.families import ID
from cogmill.text.answer.layout import Calls, Layout


def grammar_of(calls: Calls, layout: Layout, answer: Grammar | None) -> Grammar:
    """`answer` is what the model may write in place of calls."""
    rules, size = ["start: calls"], 0
    if answer is not None and not calls.required:
        rules = ["start: calls | answer", f"answer: {grammars.rule(answer)}"]
    for rule in _rules(calls, layout):  # a definition is copied for each parameter that refers to it
        limits.check(size := size + len(rule), limits.GRAMMAR_BYTES, "characters or more as a grammar", "tools")
        rules.append(rule)
    forces = forcing.schema_forces_little(list(calls.tools.values())) and (answer is None or answer.forces)
    return Grammar("\n".join(rules), "tools", forces)


def _rules(calls: Calls, layout: Layout) -> Iterator[str]:
    family = calls.family

    def spelt(spelling: str, arguments: str = "") -> str:
        words = {"«": "(", "»": ")?", "ID": f"/{ID}/", "ARGUMENTS": arguments}
        return " ".join(words.get(part) or grammars.marker(layout.marker(part)) for part in family.parts(spelling))

    more = f"({spelt(family.between)} call)*" if calls.parallel and family.between is not None else ""
    yield f"calls: {spelt(family.opening)} call {more} {spelt(family.closing)}"
    before, _, after = family.call.partition("NAME")
    yield f"call: {spelt(before)} ({' | '.join(f'tool_{n}' for n in range(len(calls.tools)))})"

    # The name joins the text after it, so that the lexer need not choose between a name and a longer one.
    joined = "" if (first := family.parts(after)[0]) in layout.ids else first
    for n, (name, schema) in enumerate(calls.tools.items()):
        yield f"tool_{n}: {grammars.marker(name + joined)} {spelt(after.removeprefix(joined), f'arguments_{n}')}"
        if family.tagged:
            yield from _tagged_rules(f"arguments_{n}", name, schema)
        else:
            yield f"arguments_{n}: {grammars.json_rule(signature(name, schema), 'tools')}"


def _tagged_rules(rule: str, name: str, schema: dict[str, Any]) -> Iterator[str]:
    elements = []
    for n, (key, value, required) in enumerate(tagged_values(name, schema)):
        elements.append(f"({grammars.marker(OPENING + key + NAME_END)} {rule}_{n}){'' if required else '?'}")
        yield _value_rules(f"{rule}_{n}", value)
    yield f"{rule}: {' '.join(elements) or grammars.marker('')}"


def _value_rules(rule: str, value: Value) -> str:
    """A lazy rule ends at the first closing tag, as the parser does."""
    closing, end = grammars.marker(CLOSING), grammars.marker("\n")
    if value.schema is not None:
        return f"{rule}: {rule}_json {closing} {end}\n{rule}_json: {grammars.json_rule(value.schema, 'tools')}"
    options = [grammars.marker(word) for word in value.words]
    if value.lengths is not None:
        # No line ends before the least length, so no closing tag begins there. llguidance could exclude the tag alone,
        # with `&` and `~`, but runs out of states for a `maxLength` of 200.
        least, most = value.lengths
        options.append(rf"/[^\n]{{{least}}}(?s:.{{0,{'' if most is None else most - least}}})/")
    return f"{rule}: {rule}_text {end}\n{rule}_text[lazy]: ({' | '.join(options)}) {closing}"
