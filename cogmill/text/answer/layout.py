"""What one answer may hold besides its content: thoughts first, and tool calls last."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cogmill.errors import InputError
from cogmill.params import Params
from cogmill.text.answer.families import FAMILIES, PLAIN, Family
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


@dataclass(frozen=True)
class Layout:
    """The grammar and the parser are both made from this, so they agree on what is a thought and what is a call."""

    thoughts: tuple[str, str] | None  # the markers, if the answer may begin with thoughts
    opened: bool  # the prompt has opened them
    calls: Calls | None
    constrained: bool  # a grammar holds from the start of the answer, or from the end of its thoughts
    ids: Mapping[str, int]  # of the markers that are tokens. Their letters are ordinary text
    banned: tuple[int, ...] = ()  # the tokens that would begin what the request has turned off

    def marker(self, spelling: str) -> int | str:
        return self.ids.get(spelling, spelling)


def layout_of(chat: Chat, tokenizer: Tokenizer, params: Params, ids: Sequence[int], *, of_messages: bool) -> Layout:
    """`ids` are the prompt's."""
    calls, thoughts, opened, unwanted = _calls(chat, params), chat.thoughts, False, list[str]()
    constrained = params.constraint is not None or (calls is not None and calls.required)
    markers = (*(thoughts or ()), *(calls.family.markers if calls else ()))
    if thoughts is not None:
        if not of_messages or params.continue_final_message:
            written = _last_turn(chat, tokenizer, ids)
            opened = written.rfind(thoughts[0]) > written.rfind(thoughts[1])
            past = written.rstrip().endswith(thoughts[1]) or params.continue_final_message
        else:  # only the template can open them
            written = _last_turn(chat, tokenizer, ids[-_GAP_TOKENS - len(thoughts[1]) :]).rstrip()
            opened, past = written.endswith(thoughts[0]), written.endswith(thoughts[1])
        if past and not opened:
            thoughts = None
        elif not opened and wants_thoughts(params) is False and (constrained or thoughts[0] in chat.ids):
            unwanted, thoughts = [thoughts[0]], None
    if params.tool_choice == "none" and params.tools is not None and (family := chat.tool_support.family):
        unwanted += family.triggers
    return Layout(
        thoughts,
        opened,
        calls,
        constrained,
        ids={marker: chat.ids[marker] for marker in markers if marker in chat.ids},
        banned=tuple(chat.ids[marker] for marker in unwanted if marker in chat.ids),
    )


def _calls(chat: Chat, params: Params) -> Calls | None:
    if not (tools := params.callable_tools()):
        return None
    family, required = chat.tool_support.family, params.tool_choice != "auto"
    if params.echo:
        raise InputError("echo cannot be used with tools", "echo")
    if family is None and not required:
        known = ", ".join(dict.fromkeys(one.name for one in FAMILIES))
        raise InputError(
            f"tool_choice='auto' needs a chat template that writes tool calls in a known format ({known}), and this "
            "model's does not. Make it call one with tool_choice='required' or a tool's name",
            "tool_choice",
        )
    if params.constraint not in (None, "json_schema"):
        raise InputError(f"{params.constraint} cannot be used with tools; json_schema can", params.constraint)
    if family is not None and family.bare and params.json_schema is not None and not required:
        raise InputError(
            f"json_schema cannot be used with tool_choice='auto' on this model: {family.name} writes a call as bare "
            "JSON, which could not be told from the answer",
            "json_schema",
        )
    parallel = params.parallel_tool_calls and params.tool_choice in ("auto", "required")
    return Calls(family or PLAIN, tools, required, parallel)


def _last_turn(chat: Chat, tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text after the template's last token. A marker of thoughts is spelt in it only where it is a marker."""
    own = {chat.ids[marker]: marker for marker in chat.thoughts or () if marker in chat.ids}
    others = set(chat.ids.values()) - own.keys()
    start = next((n for n in range(len(ids), 0, -1) if ids[n - 1] in others), 0)
    if own:  # any other token stands for itself by a letter, or by nothing if it is whitespace
        return "".join(own.get(token, "x" if tokenizer.piece(token).strip() else "") for token in ids[start:])
    return tokenizer.decode(ids[start:])
