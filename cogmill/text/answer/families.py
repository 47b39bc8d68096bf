"""How each family of models spells its tool calls and marks its thoughts."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from cogmill.text.tokenizers.base import any_of

SPACE = " \t\r\n"  # what may stand before a marker that counts only at the start
ID = "[A-Za-z0-9]{9}"  # what Mistral's models write, and their templates demand
PATTERNS = {"ID": ID, "CHANNEL": "(?:commentary|analysis)"}  # the words of a spelling that stand for any match

# gpt-oss answers in Harmony: several messages, each with a header that names its channel and perhaps a recipient.
START, CHANNEL, MESSAGE, END, CONSTRAIN = "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"
HARMONY = (START, CHANNEL, MESSAGE, END)


class ThoughtMarkers(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # a word after the opening marker that is no part of the thoughts


THOUGHTS = (
    ThoughtMarkers("<|channel>", "<channel|>", label="thought"),
    ThoughtMarkers("<think>", "</think>"),
    ThoughtMarkers("[THINK]", "[/THINK]"),
)


class Tags(NamedTuple):
    """Arguments as elements: `opening`, a key, `middle`, a value and `closing`. `end` follows the last."""

    opening: str
    middle: str
    closing: str
    end: str
    lax: bool = False  # a line break may come before `closing`, and where a line begins, another tag may stand for it

    @property
    def ends(self) -> tuple[str, ...]:
        """The tags that can end a value."""
        return (self.closing, self.opening, self.end) if self.lax else (self.closing,)


@dataclass(frozen=True)
class Family:
    """Recognition, the grammar and the parser all follow from this record.

    In a spelling, NAME, ARGUMENTS and the words of `PATTERNS` stand for a call's parts, and what is between « and »
    may be left out. The arguments are a JSON object, unless there are `tags` or a `quote`.
    """

    name: str
    call: str
    triggers: tuple[str, ...]  # the text of the calls begins with one of these. One that is no marker has a whole NAME
    markers: tuple[str, ...] = ()  # each is one token, in a vocabulary that has it
    opening: str = ""  # before the first call
    between: str | None = ""  # None, if an answer has one call at most
    closing: str = ""
    end: str = ""  # a token with which the model ends its calls, and waits for their results
    bare: bool = False  # no marker need announce a call, so only the start of an answer can be one
    tags: Tags | None = None
    quote: str = ""  # the token on both sides of a string, in an object whose keys have no quotes
    short_ids: bool = False
    hints: tuple[str, ...] = ()  # a template that writes no calls for us is of this family if it has all these texts

    def parts(self, spelling: str) -> list[str]:
        """Markers, brackets, the words that stand for something, and the texts between them."""
        return list(filter(None, any_of([*self.markers, "«", "»", "NAME", "ARGUMENTS", *PATTERNS]).split(spelling)))

    def pattern(self, spelling: str, names: Iterable[str], text: Callable[[str], str]) -> str:
        """A pattern for a spelling, with the name as its group. `text` gives those of the texts."""
        patterns = {"«": "(?:", "»": ")?", "NAME": any_of(names).pattern + r"(?=[^\w.-])", **PATTERNS}
        return "".join(patterns.get(part) or text(part) for part in self.parts(spelling))

    def head(self, names: Iterable[str], text: Callable[[str], str]) -> str:
        """The pattern for a call up to its arguments."""
        return self.pattern(self.call.partition("ARGUMENTS")[0], names, text)

    def written(self, calls: Iterable[tuple[str, str]]) -> str:
        """Calls, each a name and its arguments as JSON, in the shortest spelling."""

        def shortest(spelling: str, **words: str) -> str:
            return "".join(words.get(part, part) for part in self.parts(re.sub("«.*?»", "", spelling, flags=re.DOTALL)))

        spelt = (shortest(self.call, NAME=name, ARGUMENTS=arguments) for name, arguments in calls)
        return shortest(self.opening) + shortest(self.between or "").join(spelt) + shortest(self.closing)


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_TAGS = ("<tool_call>", "</tool_call>")
_MISTRAL = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
_DEEPSEEK = tuple(f"<｜tool▁{word}｜>" for word in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"))  # noqa: RUF001


def _deepseek(call: str, *hints: str) -> Family:
    first, begin, separator, end, last = _DEEPSEEK
    return Family(
        "DeepSeek",
        call=begin + call.replace("|", separator) + end,
        triggers=(first,),
        markers=_DEEPSEEK,
        opening=first,
        between="«\n»",
        closing=last,
        hints=(first, *hints),
    )


FAMILIES = (
    Family(
        "Hermes and Qwen",
        call=f"<tool_call>«\n»{_JSON_CALL}«\n»</tool_call>",
        triggers=_TAGS[:1],
        markers=_TAGS,
        between="\n",
        closing="«\n»",
    ),
    Family(
        "Qwen3-Coder",
        call="«<tool_call>\n»<function=NAME>\nARGUMENTS«\n</tool_call>»",
        triggers=("<tool_call>", "<function=NAME>"),
        markers=_TAGS,
        between="\n",
        closing="«\n»",
        tags=Tags("<parameter=", ">\n", "</parameter>", "</function>", lax=True),
    ),
    Family(
        "Llama 3",
        call='«<|python_tag|>»{«"type": "function", »"name": "NAME", "parameters": ARGUMENTS}',
        triggers=("<|python_tag|>", '{"name": "NAME"', '{"type": "function", "name": "NAME"'),
        markers=("<|python_tag|>",),
        between=None,
        end="<|eom_id|>",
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
    Family(  # templates put the recipient before the channel, and the model mostly after it
        "gpt-oss",
        call=f"«{CHANNEL}CHANNEL» to=functions.NAME«{CHANNEL}CHANNEL»"
        f"« json»« code»«« »{CONSTRAIN}json»{MESSAGE}ARGUMENTS",
        triggers=(" to=functions.",),
        markers=(*HARMONY, CONSTRAIN),
        between=None,
        end="<|call|>",
    ),
    Family(
        "Gemma 4",
        call="<|tool_call>call:NAMEARGUMENTS<tool_call|>",
        triggers=("<|tool_call>",),
        markers=("<|tool_call>", "<tool_call|>", '<|"|>'),
        end="<|tool_response>",
        quote='<|"|>',
    ),
    Family(  # 4.5 and 4.6 write the line breaks, and later ones do not
        "GLM",
        call="<tool_call>NAME«\n»ARGUMENTS",
        triggers=_TAGS[:1],
        markers=(*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        between="«\n»",
        closing="«\n»",
        end="<|observation|>",
        tags=Tags("<arg_key>", "</arg_key>«\n»<arg_value>", "</arg_value>", "</tool_call>"),
    ),
    _deepseek("function|NAME\n```json\nARGUMENTS\n```", "```json"),  # V3 and R1
    _deepseek("NAME|ARGUMENTS"),  # V3.1
    Family(  # 3.1 to 3.3. Granite 4 writes calls as Hermes does
        "Granite",
        call=_JSON_CALL,
        triggers=("<|tool_call|>",),
        markers=("<|tool_call|>",),
        opening="<|tool_call|>« »[",
        between=", ",
        closing="]",
        hints=("<|tool_call|>", "<|start_of_role|>"),
    ),
)
# For a model of no known family, which is told to write its calls like this.
PLAIN = Family("JSON", call=_JSON_CALL, triggers=('{"name": "NAME"',), between="\n", closing="«\n»", bare=True)
# A bare call that stands in a tag or in a list is another family's.
_UNWRAPPED = r"(?<!call>)(?<!calls>)(?<![\[|])(?<!\|>\[)"


def recognise(rendered: str, name: str, key: str) -> Family | None:
    """The family of the template that wrote `rendered`, in which `name` is called with a string for `key`."""

    def squeezed(text: str) -> str:
        return "".join(text.split())

    for family in FAMILIES:
        first = f"{{{key}:{family.quote}" if family.quote else f'{{"{key}":'
        arguments = first if family.tags is None else family.tags.opening + key + family.tags.middle
        spelling = family.opening + family.call.partition("ARGUMENTS")[0] + arguments
        pattern = family.pattern(spelling, [name], lambda text: re.escape(squeezed(text)))
        if re.search(_UNWRAPPED + pattern if family.bare else pattern, squeezed(rendered)):
            return family
    return None
