"""From a prompt in any of its three forms to token ids."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from cogmill import limits
from cogmill.errors import InputError, brief
from cogmill.request import Params, Prompt
from cogmill.text.chat import Chat
from cogmill.text.length import refuse_if_far_past, too_long
from cogmill.text.sandbox import Sandbox
from cogmill.text.tokenizer import Tokenizer, any_of

_ROLES = ("system", "user", "assistant")


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox) -> None:
        self.tokenizer = tokenizer
        self._chat = Chat(tokenizer, sandbox)
        self.end_ids = self._chat.end_ids
        # This decides whether Cog and batch files wrap a prompt, and so what its cache key is. It must not grow.
        self.formatted = any_of(tokenizer.special.keys() - tokenizer.listed_only)

    def encode(
        self, prompt: Prompt, vocabulary: int, context: int | None = None, params: Params | None = None
    ) -> list[int]:
        """Token ids are taken as they are. Text and messages get exactly one BOS, if the model uses one.

        A prompt that is longer than `context` is refused, at little cost however long it is.
        """
        for name in list(Params.model_fields)[18:]:
            if params is not None and getattr(params, name) != Params.model_fields[name].default:
                raise InputError(f"{name} is not supported", name)
        ids: Sequence[Any]
        if isinstance(prompt, str):
            limits.check_text(prompt, "prompt")
            ids = self._encoded(prompt, self.tokenizer.encode, context)
        elif not isinstance(prompt, list | tuple):
            kind = type(prompt).__name__
            raise InputError(
                f"prompt should be a string, a list of token ids or a list of messages, not {kind}", "prompt"
            )
        elif is_chat(prompt):
            ids = self._encoded(*self._chat.render(checked_messages(prompt)), context)
        else:
            limits.check(len(prompt), limits.PROMPT_BYTES, "token ids", "prompt")
            ids = prompt
        if context is not None and len(ids) > context:
            raise too_long(len(ids), context)
        return checked_ids(ids, vocabulary, "prompt")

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
            raise InputError(f"{param} holds {brief(token)}; a token id is a whole number below {vocabulary}", param)
    return list(map(int, ids))


def checked_messages(messages: Sequence[Any]) -> list[dict[str, str]]:
    limits.check(len(messages), limits.MESSAGES, "entries", "messages")
    checked, size = [], 0
    for n, message in enumerate(messages):
        where = f"messages[{n}]"
        if not isinstance(message, Mapping):
            raise InputError(f"{where} should be an object with a role and content, not {brief(message)}", "messages")
        fields = {key: value for key, value in message.items() if value is not None and value != []}
        if unknown := fields.keys() - {"role", "content", "name"}:
            raise InputError(f"{where} has {brief(next(iter(unknown)))}, which is not supported", "messages")
        if fields.get("role") == "developer":  # OpenAI's newer name
            fields["role"] = "system"
        if fields.get("role") not in _ROLES:
            role = brief(fields.get("role"))
            raise InputError(f"{where} has the role {role}; the roles are {', '.join(_ROLES)}", "messages")
        if isinstance(fields.get("content"), list):
            fields["content"] = "\n".join(_text_of(part, where) for part in fields["content"])
        for key in ("content", *fields.keys() & {"name"}):
            if not isinstance(fields.get(key), str):
                raise InputError(f"{where}.{key} should be text, not {brief(fields.get(key))}", "messages")
            size += limits.check_text(fields[key], "messages")
        limits.check(size, limits.PROMPT_BYTES, "bytes or more", "messages")
        checked.append(fields)
    return checked


def _text_of(part: Any, where: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else part
    if kind != "text" or not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        raise InputError(f"{where} has a part of type {brief(kind)}; only text parts are supported", "messages")
    return str(part["text"])
