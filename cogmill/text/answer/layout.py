"""What one answer may hold besides its content: thoughts first, and tool calls last."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cogmill.errors import InputError
from cogmill.params import Params
from cogmill.text.answer.arguments import Signature
from cogmill.text.answer.families import CHANNEL, CONSTRAIN, HARMONY, MESSAGE, PLAIN, START, Family, ThoughtMarkers
from cogmill.text.chat.template import Chat
from cogmill.text.chat.variables import wants_thoughts
from cogmill.text.tokenizers.base import Tokenizer

_GAP_TOKENS = 8  # of whitespace, after a marker with which a template ends the prompt


@dataclass(frozen=True)
class Calls:
    family: Family
    tools: Mapping[str, dict[str, Any]]  # name → the schema of its arguments
    required: bool
    parallel: bool
    strict: frozenset[str] = frozenset()  # the tools whose schemas must be enforced in full
    signatures: Mapping[str, Signature] = field(default_factory=dict)  # from the grammar, if arguments stand in tags

    def triggers(self) -> list[str]:
        spelt = (text.replace("NAME", name) for text in self.family.triggers for name in self.tools)
        return list(dict.fromkeys(spelt))


@dataclass(frozen=True)
class Layout:
    """The grammar and the parser are both made from this, so they agree on what is a thought and what is a call."""

    thoughts: ThoughtMarkers | None  # if the answer may begin with thoughts
    opened: bool  # the prompt has opened them
    calls: Calls | None
    constrained: bool  # a grammar holds from the start of the answer, or from the end of its thoughts
    ids: Mapping[str, int]  # of the markers that are tokens. Their letters are ordinary text
    banned: tuple[int, ...] = ()  # the tokens that would begin what the request has turned off
    channel: str | None = None  # for an answer in Harmony, that of the message in which it begins, or "" in a header
    end_ids: frozenset[int] = frozenset()  # the tokens that end calls

    @property
    def is_plain(self) -> bool:
        """Whether all of the answer is content."""
        return self.thoughts is None and self.calls is None and self.channel is None

    def marker(self, spelling: str) -> int | str:
        return self.ids.get(spelling, spelling)


def layout_of(chat: Chat, tokenizer: Tokenizer, params: Params, ids: Sequence[int], *, of_messages: bool) -> Layout:
    """`ids` are the prompt's."""
    calls, thoughts, opened, unwanted = _calls(chat, params), chat.thoughts, False, list[str]()
    constrained = params.constraint is not None or (calls is not None and calls.required)
    markers = [
        *(thoughts or ())[:2],
        *(calls.family.markers if calls else ()),
        *((*HARMONY, CONSTRAIN) if chat.has_channels else ()),
    ]
    if thoughts is not None:
        opening, closing, label = thoughts
        if not of_messages or params.continue_final_message or label:
            written = _last_turn(chat, tokenizer, ids)
            opened = written.rfind(opening) > written.rfind(closing)
            past = written.rstrip().endswith(closing) or params.continue_final_message
        else:  # only the template can open them
            written = _last_turn(chat, tokenizer, ids[-_GAP_TOKENS - len(closing) :]).rstrip()
            opened, past = written.endswith(opening), written.endswith(closing)
        if past and not opened:
            thoughts = None
        elif not opened and wants_thoughts(params) is False and (constrained or opening in chat.ids):
            unwanted, thoughts = [opening], None
    if params.tool_choice == "none" and params.tools is not None and (family := chat.tool_support.family):
        unwanted += family.triggers
    tokens = ChainMap(chat.ids, tokenizer.added)
    return Layout(
        thoughts,
        opened,
        calls,
        constrained,
        ids={marker: tokens[marker] for marker in markers if marker in tokens},
        banned=tuple(tokens[marker] for marker in unwanted if marker in tokens),
        channel=_channel(chat, tokenizer, ids) if chat.has_channels else None,
        end_ids=frozenset([tokens[calls.family.end]] if calls and calls.family.end in tokens else []),
    )


def _calls(chat: Chat, params: Params) -> Calls | None:
    if not (tools := params.callable_tools()):
        return None
    family, required = chat.tool_support.family or PLAIN, params.tool_choice != "auto"
    if params.echo:
        raise InputError("echo cannot be used with tools", "echo")
    if params.constraint not in (None, "json_schema"):
        raise InputError(f"{params.constraint} cannot be used with tools; json_schema can", params.constraint)
    if family.bare and params.json_schema is not None and not required:
        raise InputError(
            "json_schema cannot be used with tool_choice='auto' on this model: it writes a call as bare JSON, which "
            "could not be told from the answer",
            "json_schema",
        )
    parallel = params.parallel_tool_calls and params.tool_choice in ("auto", "required")
    strict = frozenset(tool["function"]["name"] for tool in params.tools or () if "strict" in tool["function"])
    return Calls(family, tools, required, parallel, strict)


def _channel(chat: Chat, tokenizer: Tokenizer, ids: Sequence[int]) -> str | None:
    """Where the prompt leaves off. None, if that is not in an assistant's message or at the start of its header."""
    start, channel, message = (chat.ids[marker] for marker in (START, CHANNEL, MESSAGE))
    at = next((n for n in range(len(ids), 0, -1) if ids[n - 1] == start), None)
    if at is None:
        return None
    if message not in (turn := list(ids[at:])):
        return "" if channel not in turn and tokenizer.decode(turn).strip() == "assistant" else None
    header = tokenizer.decode(turn[: turn.index(message)])
    return "analysis" if "analysis" in header else "final" if "final" in header else None


def _last_turn(chat: Chat, tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text after the template's last token. A marker of thoughts is spelt in it only where it is a marker."""
    own = {chat.ids[marker]: marker for marker in (chat.thoughts or ())[:2] if marker in chat.ids}
    others = set(chat.ids.values()) - own.keys()
    start = next((n for n in range(len(ids), 0, -1) if ids[n - 1] in others), 0)
    if own:  # any other token stands for itself by a letter, or by nothing if it is whitespace
        return "".join(own.get(token, "x" if tokenizer.piece(token).strip() else "") for token in ids[start:])
    return tokenizer.decode(ids[start:])
