"""How each family of models spells its tool calls and marks its thoughts."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from cogmill.text.tokenizers.base import any_of

THOUGHTS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
SPACE = " \t\r\n"  # what may stand before a marker that counts only at the start
ID = "[A-Za-z0-9]{9}"  # what Mistral's models write, and their templates demand


@dataclass(frozen=True)
class Family:
    """Recognition, the grammar and the parser all follow from this record.

    In a spelling, NAME, ARGUMENTS and ID stand for a call's parts, and what is between « and » may be left out.
    """

    name: str
    call: str
    triggers: tuple[str, ...]  # the text of the calls begins with one of these
    markers: tuple[str, ...] = ()  # each is one token, in a vocabulary that has it
    opening: str = ""  # before the first call
    between: str | None = ""  # None, if an answer has one call at most
    closing: str = ""
    bare: bool = False  # no marker need announce a call, so only the start of an answer can be one
    tagged: bool = False  # the arguments are `<parameter=name>` elements, and not a JSON object
    short_ids: bool = False

    def parts(self, spelling: str) -> list[str]:
        """Markers, brackets, the words that stand for something, and the texts between them."""
        return list(filter(None, any_of([*self.markers, "«", "»", "NAME", "ARGUMENTS", "ID"]).split(spelling)))

    def head(self, names: Iterable[str], text: Callable[[str], str]) -> str:
        """A pattern for a call up to its arguments, with the name as its group. `text` gives those of the texts."""
        patterns = {"«": "(?:", "»": ")?", "NAME": any_of(names).pattern, "ID": ID}
        return "".join(patterns.get(part) or text(part) for part in self.parts(self.call.partition("ARGUMENTS")[0]))


_TAGS = ("<tool_call>", "</tool_call>")
_MISTRAL = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

FAMILIES = (
    Family(
        "Hermes and Qwen",
        call='<tool_call>«\n»{"name": "NAME", "arguments": ARGUMENTS}«\n»</tool_call>',
        triggers=_TAGS[:1],
        markers=_TAGS,
        between="\n",
        closing="«\n»",
    ),
    Family(
        "Qwen3-Coder",
        call="<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        triggers=_TAGS[:1],
        markers=_TAGS,
        between="\n",
        closing="«\n»",
        tagged=True,
    ),
    Family(
        "Llama 3",
        call='«<|python_tag|>»{«"type": "function", »"name": "NAME", "parameters": ARGUMENTS}',
        triggers=("<|python_tag|>", '{"name"', '{"type": "function"'),
        markers=("<|python_tag|>",),
        between=None,
        bare=True,
    ),
    Family(  # 7B v0.3 and Nemo
        "Mistral",
        call='{"name": "NAME", "arguments": ARGUMENTS«, "id": "ID"»}',
        triggers=_MISTRAL[:1],
        markers=_MISTRAL[:1],
        opening="[TOOL_CALLS]« »[",
        between=", ",
        closing="]",
        short_ids=True,
    ),
    Family(  # Small 3.2
        "Mistral",
        call="[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGUMENTS",
        triggers=_MISTRAL[:1],
        markers=_MISTRAL,
        short_ids=True,
    ),
    Family(  # Devstral and Ministral 3
        "Mistral", call="[TOOL_CALLS]NAME[ARGS]ARGUMENTS", triggers=_MISTRAL[:1], markers=_MISTRAL, short_ids=True
    ),
)
# For a model of no known family, which calls a tool only when it is made to.
PLAIN = Family("JSON", call='{"name": "NAME", "arguments": ARGUMENTS}', triggers=(), between="\n", bare=True)


def recognise(rendered: str, name: str, key: str) -> Family | None:
    """The family of the template that wrote `rendered`, in which `name` is called with the argument `key`."""

    def squeezed(text: str) -> str:
        return "".join(text.split())

    for family in FAMILIES:
        head = family.head([name], lambda text: re.escape(squeezed(text)))
        arguments = re.escape(f"<parameter={key}>" if family.tagged else f'{{"{key}":')
        opening = re.escape(squeezed(re.sub("[«»]", "", family.opening)))
        before = r"(?<!call>)(?<!calls>)(?<!\[)" if family.bare else ""  # in a tag or a list, it is another family's
        if re.search(before + opening + head + arguments, squeezed(rendered)):
            return family
    return None
