"""The grammar of an answer in Harmony, where thoughts, text and calls are messages, each on a channel."""

from cogmill.grammar import grammars
from cogmill.grammar.grammars import Grammar
from cogmill.grammar.tools.strings import ANY_TEXT
from cogmill.text.answer.families import CHANNEL, CONSTRAIN, END, MESSAGE, START
from cogmill.text.answer.layout import Layout


def grammar_of(layout: Layout, calls: Grammar | None, answer: Grammar | None) -> Grammar:
    """It holds from the first token, since no single marker tells a call or the final message from a thought."""
    channel, message, end, start = (grammars.marker(layout.ids[marker]) for marker in (CHANNEL, MESSAGE, END, START))
    constrain = grammars.marker(layout.marker(CONSTRAIN))
    required, following = layout.calls is not None and layout.calls.required, f'{end} {start} "assistant"'
    asides = '"analysis"' if layout.constrained else '("analysis" | "commentary")'
    ways = [] if required else [f'{channel} "final" (" "? {constrain} /json|JSON/)? {message} answer']
    ways += [] if layout.constrained else [f'{channel} "commentary" {message} TEXT']
    ways += [] if calls is None else ["calls"]
    beginnings = {
        "": "messages",
        "analysis": f"TEXT {following} messages",
        "final": f"{following} messages" if required else "answer",
    }
    lines = [
        f"start: {beginnings[layout.channel or '']}",
        f"messages: ({channel} {asides} {message} TEXT {following})* ({' | '.join(ways)})",
        f"answer: {'TEXT' if answer is None else grammars.rule(answer)}",
        f"TEXT: {ANY_TEXT}",
        *([] if calls is None else [f"calls: {grammars.rule(calls)}"]),
    ]
    given = [one for one in (calls, answer) if one is not None]
    return Grammar("\n".join(lines), given[0].param, all(one.forces for one in given), binds=layout.constrained)
