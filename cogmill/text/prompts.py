"""From a prompt in any of its three forms to token ids."""

import contextlib
import re
import secrets
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

from cogmill import limits
from cogmill.errors import InputError, brief
from cogmill.request import Prompt
from cogmill.text.sandbox import Sandbox
from cogmill.text.tokenizer import Tokenizer

_ROLES = ("system", "user", "assistant")


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox) -> None:
        self.tokenizer = tokenizer
        self._sandbox = sandbox
        self.end_ids = tokenizer.end_ids | self._end_of_turn()

    def encode(self, prompt: Prompt, vocabulary: int) -> list[int]:
        """Token ids are taken as they are. Text and messages get exactly one BOS, if the model uses one."""
        if isinstance(prompt, str):
            limits.check_text(prompt, "prompt")
            ids = self._with_bos(self.tokenizer.encode(prompt))
        elif not isinstance(prompt, list | tuple):
            kind = type(prompt).__name__
            raise InputError(
                f"prompt should be a string, a list of token ids or a list of messages, not {kind}", "prompt"
            )
        elif is_chat(prompt):
            ids = self._with_bos(self.tokenizer.encode_parts(self._render(checked_messages(prompt))))
        else:
            limits.check(len(prompt), limits.PROMPT_BYTES, "token ids", "prompt")
            ids = list(prompt)
        return checked_ids(ids, vocabulary, "prompt")

    def _with_bos(self, ids: list[int]) -> list[int]:
        bos = self.tokenizer.bos_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def _render(self, messages: list[dict[str, str]]) -> list[str | int]:
        """The conversation as texts and special tokens. Only the template's own special tokens count as such."""
        tokenizer = self.tokenizer
        if tokenizer.chat_template is None:
            raise InputError("this model has no chat template: give the prompt as a string in its format", "messages")
        # A mark inside each spelling hides it from `split`, and is taken out again afterwards.
        mark = "".join(chr(0xE000 + byte) for byte in secrets.token_bytes(6))
        starts = re.compile(f"(?={tokenizer.special_pattern.pattern}).", re.DOTALL)
        hidden = [{key: starts.sub(rf"\g<0>{mark}", text) for key, text in message.items()} for message in messages]
        variables = {**tokenizer.template_tokens, "messages": hidden, "add_generation_prompt": True, "tools": None}
        text = self._sandbox.render(tokenizer.chat_template, variables).encode(errors="replace").decode()
        return [part.replace(mark, "") if isinstance(part, str) else part for part in tokenizer.split(text)]

    def _end_of_turn(self) -> set[int]:
        """The special token with which the template closes an answer. Many configs forget to list it as an end."""
        answer = secrets.token_hex(8)
        turns = [("user", "a"), ("assistant", answer), ("user", "b")]
        with contextlib.suppress(InputError):  # no template, or a faulty one: requests that need it will be told
            parts = self._render([{"role": role, "content": content} for role, content in turns])
            for text, token in pairwise(parts):
                if isinstance(text, str) and text.rstrip().endswith(answer) and isinstance(token, int):
                    return {token}
        return set()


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
