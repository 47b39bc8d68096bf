"""A model's chat template: from messages to text, in which only the template's own markers count as tokens."""

import contextlib
import re
import secrets
from collections.abc import Callable
from datetime import datetime
from itertools import pairwise, takewhile
from typing import Any

from cogmill.errors import InputError
from cogmill.params import Params, without_strict
from cogmill.text.answer import families
from cogmill.text.chat.escaper import ESCAPE, PRINTED_ESCAPE, MarkerEscaper
from cogmill.text.chat.filled import Filled
from cogmill.text.chat.history import for_template, uses_tools, with_one_system_message
from cogmill.text.chat.sandbox import OUTPUT_LIMIT, Sandbox
from cogmill.text.chat.tool_support import ToolSupport, probed_tool_support
from cogmill.text.chat.variables import DATE, variables, wants_thoughts
from cogmill.text.tokenizers.base import NO_MARKERS, Tokenizer, any_of, split

_PROBE_LENGTH = 2**16  # characters that a template may write for a few short messages, besides its own text
_OTHER_SURROGATES = re.compile("[\ud800-\udc7f\udc81-\udfff]")


class Chat:
    """A marker is an added token that the template writes but that is not special, like DeepSeek's for the user."""

    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox, template: str | None) -> None:
        self._tokenizer, self._sandbox, self._template = tokenizer, sandbox, template
        self._tool_support: ToolSupport | None = None
        self._takes_system: dict[bool, bool] = {}  # a further such message, by whether it follows other turns
        answer, question, source = secrets.token_hex(8), secrets.token_hex(8), template or ""
        turns = [_turn("user", "a"), _turn("assistant", answer), _turn("user", question)]
        ongoing, ended = self._probe(turns), self._probe(turns[:2], add_generation_prompt=False)

        # Many configs forget to list the token that closes an answer as an end. Harmony has another for past answers.
        past, last = self._closer(ongoing, answer), self._closer(ended, answer)
        self.end_ids = (tokenizer.end_ids - (past & tokenizer.guessed_end_ids)) | (last or past)
        self.thoughts = next((one for one in families.THOUGHTS if one.opening in source or one.closing in source), None)
        of_thoughts = set((self.thoughts or ())[:2])

        instructed = self._probe([_turn("system", "c"), *turns]) if tokenizer.added else ""
        written = "\n".join([ongoing, ended, instructed, *of_thoughts])
        written = written.replace(answer, "").replace(question, "")
        self._markers = _markers(tokenizer, source, written)
        self.ids = tokenizer.special | {marker: tokenizer.added[marker] for marker in self._markers}
        self._any_token = any_of(self.ids)
        self.has_channels = all(marker in source and marker in self.ids for marker in families.HARMONY)
        # A template must see the `</think>` in a past answer, to drop the thoughts before it.
        read = {marker for marker in (*self._markers, *of_thoughts) if _reads(source, marker)}
        self._escaper, self._answer_escaper = MarkerEscaper(self.ids.keys()), MarkerEscaper(self.ids.keys() - read)
        # The answer that is to be continued may be in the middle of its thoughts.
        self._open_answer_escaper = MarkerEscaper(self.ids.keys() - read - of_thoughts)

        of_turns = set(self._any_token.findall(written)) - of_thoughts
        bos = {spelling for spelling, token in tokenizer.special.items() if token == tokenizer.bos_id}
        self._openers = tuple(bos | {marker for marker in of_turns if self.ids[marker] not in self.end_ids})
        self._any_of_turns = any_of(of_turns)
        self._cue = _cue(ongoing.partition(question)[2], self._any_of_turns)

    def is_formatted(self, text: str) -> bool:
        """Whether a text is laid out in this template's tokens already, and does not merely mention one.

        Such a text begins with a token that opens a turn, or has one of the template's tokens and then its cue.
        """
        if text.lstrip().startswith(self._openers):
            return True
        first = self._any_of_turns.search(text)
        return first is not None and self._cue != "" and self._cue in text[first.end() :]

    @property
    def tool_support(self) -> ToolSupport:
        if self._tool_support is None:  # Python 3.11's `cached_property` would hold one lock for all templates
            self._tool_support = probed_tool_support(self._probe, self._template or "", self.ids)
        return self._tool_support

    def render(
        self, messages: list[dict[str, Any]], params: Params, now: datetime | None = None
    ) -> tuple[str, Callable[[str], list[int]]]:
        """The conversation as text, and the function that encodes that text or a slice of it."""
        if params.continue_final_message and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
            message = "continue_final_message needs a last message that is the assistant's, and has no tool_calls"
            raise InputError(message, "continue_final_message")
        given = variables(params, self._source(), thinks=self.thoughts is not None or self.has_channels)
        given = {name: self._escaper.value(value, "chat_template_kwargs") for name, value in given.items()}
        if self.has_channels and given.get("reasoning_effort") == "none":
            given["reasoning_effort"] = "low"  # the least that the model knows
        tools = self._escaper.value(self._tools(params), "tools")
        if not self._takes_system_messages([message["role"] for message in messages]):
            messages = with_one_system_message(messages)
        if tools or uses_tools(messages):
            support = self.tool_support
            messages = self._escaped(for_template(messages, support.family), params)
            messages, tools = support.fitted(messages, tools, may_call=params.tool_choice != "none")
        else:
            messages = self._escaped(messages, params)
        if tools:
            given["tools"] = tools
        if now is not None:
            given.setdefault(DATE, now.isoformat())

        text = self._continued(messages, given) if params.continue_final_message else self._run(messages, **given)
        if wants_thoughts(params) is False:
            text += self._empty_thoughts(text)
        return text, self._encoder(text)

    def _empty_thoughts(self, text: str) -> str:
        """What spares the model its thoughts, where the template has no switch and leads into them regardless."""
        if self.has_channels and text.endswith(turn := f"{families.START}assistant"):
            return f"{families.CHANNEL}analysis{families.MESSAGE}{families.END}{turn}"
        if self.thoughts and text.rstrip().endswith(self.thoughts.opening):
            return f"\n{self.thoughts.closing}\n\n"
        return ""

    def protect(self, prompt: Filled) -> tuple[str, Callable[[str], list[int]]]:
        """As `render`, for a prompt that has its format already. Its fillings are text, as a message's content is."""
        text = self._escaper.spans(prompt, prompt.spans)
        return text, self._encoder(text)

    def _takes_system_messages(self, roles: list[str]) -> bool:
        """Whether the template would show them all. Many refuse any but a first one, and some leave the others out."""
        if "system" not in roles[1:]:
            return True
        if (later := "system" in roles[len(list(takewhile("system".__eq__, roles))) :]) not in self._takes_system:
            first, second = secrets.token_hex(8), secrets.token_hex(8)
            between = [_turn("user", "a"), _turn("assistant", "b")] if later else []
            text = self._probe([_turn("system", first), *between, _turn("system", second), _turn("user", "c")])
            self._takes_system[later] = first in text and second in text
        return self._takes_system[later]

    def _encoder(self, whole: str) -> Callable[[str], list[int]]:
        forged = ESCAPE in whole

        def encode(text: str) -> list[int]:
            # Otherwise the template's markers are left to the library, which has rules of its own for matching them.
            parts = split(text, self._any_token, self.ids) if forged else self._tokenizer.split(text)
            parts = [part.replace(ESCAPE, "") if isinstance(part, str) else part for part in parts]
            return self._tokenizer.encode_parts(parts, self._markers if forged else NO_MARKERS)

        return encode

    def _tools(self, params: Params) -> list[dict[str, Any]]:
        """A model that is shown tools will try to call them, so under `none` it is shown none."""
        shown = () if params.tool_choice == "none" else params.tools or ()
        tools = [tool | {"function": without_strict(tool["function"])} for tool in shown]
        for key, empty in {"description": "", "parameters": {"type": "object", "properties": {}}}.items():
            for tool in tools if f".{key}" in self._source() else ():  # Hermes' template fails without them
                tool["function"].setdefault(key, empty)
        return tools

    def _escaped(self, messages: list[dict[str, Any]], params: Params) -> list[dict[str, Any]]:
        escaped = []
        for n, message in enumerate(messages, 1):
            continued = params.continue_final_message and n == len(messages)
            in_answer = self._open_answer_escaper if continued else self._answer_escaper
            content = (in_answer if message["role"] == "assistant" else self._escaper).text(message["content"])
            others = {
                key: self._escaper.value(message[key], "messages") for key in message.keys() - {"role", "content"}
            }
            escaped.append(message | others | {"content": content})
        return escaped

    def _continued(self, messages: list[dict[str, Any]], given: dict[str, Any]) -> str:
        """The text up to the end of the last message's content."""
        end, last = secrets.token_hex(8), messages[-1]
        text = self._run(
            [*messages[:-1], last | {"content": last["content"] + end}], add_generation_prompt=False, **given
        )
        if end not in text:
            message = "continue_final_message cannot apply: this model's chat template leaves the last message out"
            raise InputError(message, "continue_final_message")
        return text.partition(end)[0]

    def _source(self) -> str:
        if self._template is None:
            raise InputError("this model has no chat template: give the prompt as a string in its format", "messages")
        return self._template

    def _run(self, messages: list[dict[str, Any]], limit: int = OUTPUT_LIMIT, /, **given: Any) -> str:
        no_tools: list[Any] | None = [] if self._template == self._tokenizer.tool_template else None
        usual = {"messages": messages, "add_generation_prompt": True, "tools": no_tools}
        text = self._sandbox.render(self._source(), self._tokenizer.template_tokens | usual | given, limit)
        return _OTHER_SURROGATES.sub("?", text).replace(PRINTED_ESCAPE, ESCAPE)

    def _probe(self, messages: list[dict[str, Any]], **given: Any) -> str:
        with contextlib.suppress(InputError):  # no template, or a faulty one: requests that need it will be told
            return self._run(messages, len(self._source()) + _PROBE_LENGTH, **given)
        return ""

    def _closer(self, text: str, answer: str) -> set[int]:
        """The special token that follows `answer`, if one does."""
        return {
            token
            for before, token in pairwise(self._tokenizer.split(text))
            if isinstance(before, str) and before.rstrip().endswith(answer) and isinstance(token, int)
        }


def _turn(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def _cue(ending: str, markers: re.Pattern[str]) -> str:
    """What opens the answer's turn, in the text that follows the last message: the last marker there, and its word."""
    found = re.findall(rf"({markers.pattern}\w*)", ending)
    return found[-1][0] if found else ending.strip()


def _markers(tokenizer: Tokenizer, source: str, written: str) -> frozenset[str]:
    """Added runs of whitespace or punctuation are ordinary text, and so is a word that only the template's code has."""
    return frozenset(
        name
        for name in tokenizer.added
        if len(name) > 1 and any(map(str.isalnum, name))
        if name in written or (name in source and not name.isidentifier() and not name.isalnum())
    )


def _reads(source: str, marker: str) -> bool:
    """Whether the template searches text for the marker, as in `'</think>' in content` or `.split('</think>')`."""
    literal = rf"""['"](?:\s|\\n)*{re.escape(marker)}(?:\s|\\n)*['"]"""
    return re.search(rf"{literal}\s+(?:not\s+)?in\b|\w\(\s*{literal}\s*[,)]", source) is not None
