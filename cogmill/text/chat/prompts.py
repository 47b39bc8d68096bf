"""From a prompt in any of its three forms to token ids."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from numbers import Integral, Number
from typing import Any

from cogmill import limits
from cogmill.errors import InputError, brief, kind_of
from cogmill.params import Params, Prompt
from cogmill.text.answer.layout import Layout, layout_of
from cogmill.text.chat.filled import Filled
from cogmill.text.chat.messages import checked_messages
from cogmill.text.chat.sandbox import Sandbox
from cogmill.text.chat.template import Chat
from cogmill.text.tokenizers.base import Tokenizer
from cogmill.text.tokenizers.length import refuse_if_far_past, too_long

_DEFAULTS = Params()
_OF_TEMPLATES = ("tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort")


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox) -> None:
        self.tokenizer, self._sandbox = tokenizer, sandbox
        self._chat = Chat(tokenizer, sandbox, tokenizer.chat_template)
        self._tool_chat: Chat | None = None
        self.end_ids = self._chat.end_ids

    def is_formatted(self, text: str) -> bool:
        return self._chat.is_formatted(text)

    def encode(
        self,
        prompt: Prompt,
        vocabulary: int,
        context: int | None = None,
        params: Params | None = None,
        now: datetime | None = None,
    ) -> list[int]:
        """Token ids are taken as they are. Text and messages get exactly one BOS, if the model uses one.

        A prompt that is longer than `context` is refused, at little cost however long it is.
        """
        _check_form(prompt, params := params or _DEFAULTS)
        ids: Sequence[Any]
        if isinstance(prompt, str):
            limits.check_text(prompt, "prompt")
            text, encode = self._chat.protect(prompt) if isinstance(prompt, Filled) else (prompt, self.tokenizer.encode)
            ids = self._encoded(text, encode, context)
        elif not isinstance(prompt, list | tuple):
            kind = type(prompt).__name__
            raise InputError(
                f"prompt should be a string, a list of token ids or a list of messages, not {kind}", "prompt"
            )
        elif is_chat(prompt):
            ids = self._encoded(*self._chat_for(params).render(checked_messages(prompt), params, now), context)
        else:
            limits.check(len(prompt), limits.PROMPT_BYTES, "token ids", "prompt")
            ids = prompt
        if context is not None and len(ids) > context:
            raise too_long(len(ids), context)
        return checked_ids(ids, vocabulary, "prompt")

    def layout(self, prompt: Prompt, ids: Sequence[int], params: Params) -> Layout:
        """Of the answer to a prompt that has these ids."""
        _check_form(prompt, params)
        return layout_of(self._chat_for(params), self.tokenizer, params, ids, of_messages=is_chat(prompt))

    def _chat_for(self, params: Params) -> Chat:
        if params.tools is None or (template := self.tokenizer.tool_template) is None:
            return self._chat
        if self._tool_chat is None:
            self._tool_chat = Chat(self.tokenizer, self._sandbox, template)
        return self._tool_chat

    def _encoded(self, text: str, encode: Callable[[str], list[int]], context: int | None) -> list[int]:
        if context is not None:
            refuse_if_far_past(context, text, encode, self.tokenizer)
        ids, bos = encode(text), self.tokenizer.bos_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def checked_ids(ids: Sequence[Any], vocabulary: int, param: str) -> list[int]:
    for token in ids:
        whole = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not whole or not 0 <= token < vocabulary:
            held = brief(token) if isinstance(token, Number) else kind_of(token)
            raise InputError(f"{param} holds {held}; a token id is a whole number below {vocabulary}", param)
    return list(map(int, ids))


def _check_form(prompt: Prompt, params: Params) -> None:
    for name in () if is_chat(prompt) else _OF_TEMPLATES:
        if value := getattr(params, name):
            # Cog's `enable_thinking` arrives as a variable, and its caller knows it by that name.
            named = f"{brief(next(iter(value)))} in {name}" if name == "chat_template_kwargs" else name
            message = f"{named} acts through the chat template, which this prompt does not go through; give messages"
            raise InputError(message, name)
