"""The grammar that holds an answer's tool calls to their schemas, spelt as the model's family spells them."""

from cogmill.sampling import grammars
from cogmill.sampling.grammars import Grammar
from cogmill.text.arguments import CLOSING, NAME_END, OPENING, Value, signature, tagged_values
from cogmill.text.families import ID
from cogmill.text.layout import Calls, Layout


def grammar_of(calls: Calls, layout: Layout, answer: Grammar | None) -> Grammar:
    """`answer` is what the model may write in place of calls."""
    family, rules = calls.family, list[str]()

    def spelt(spelling: str, arguments: str = "") -> str:
        words = {"«": "(", "»": ")?", "ID": f"/{ID}/", "ARGUMENTS": arguments}
        return " ".join(words.get(part) or grammars.marker(layout.marker(part)) for part in family.parts(spelling))

    # The name joins the text after it, so that the lexer need not choose between a name and a longer one.
    before, _, after = family.call.partition("NAME")
    joined = "" if (first := family.parts(after)[0]) in layout.ids else first
    rest = after.removeprefix(joined)
    for n, (name, schema) in enumerate(calls.tools.items()):
        rules.append(f"tool_{n}: {grammars.marker(name + joined)} {spelt(rest, f'arguments_{n}')}")
        if not family.tagged:
            rules.append(f"arguments_{n}: {grammars.json_rule(signature(name, schema), 'tools')}")
            continue
        values, required = tagged_values(name, schema)
        elements = [
            f"({grammars.marker(OPENING + key + NAME_END)} value_{n}_{k}){'' if key in required else '?'}"
            for k, key in enumerate(values)
        ]
        rules.append(f"arguments_{n}: {' '.join(elements) or grammars.marker('')}")
        rules += [_value_rules(f"value_{n}_{k}", value) for k, value in enumerate(values.values())]

    more = f"({spelt(family.between)} call)*" if calls.parallel and family.between is not None else ""
    rules.append(f"call: {spelt(before)} ({' | '.join(f'tool_{n}' for n in range(len(calls.tools)))})")
    rules.append(f"calls: {spelt(family.opening)} call {more} {spelt(family.closing)}")
    if answer is None or calls.required:
        return Grammar("\n".join(["start: calls", *rules]), "tools")
    return Grammar("\n".join(["start: calls | answer", f"answer: {grammars.rule(answer)}", *rules]), "tools")


def _value_rules(rule: str, value: Value) -> str:
    closing = grammars.marker(CLOSING + "\n")
    if value.schema is not None:
        return f"{rule}: {rule}_json {closing}\n{rule}_json: {grammars.json_rule(value.schema, 'tools')}"
    options = [grammars.marker(word) for word in value.words]
    if value.lengths is not None:
        least, most = value.lengths
        holds_closing = f"/(?s:.*)/ {grammars.marker(CLOSING)} /(?s:.*)/"
        options.append(f"(/(?s:.{{{least},{'' if most is None else most}}})/ & ~({holds_closing}))")
    return f"{rule}: {rule.upper()}\n{rule.upper()}: ({' | '.join(options)}) {closing}"
