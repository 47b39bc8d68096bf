"""A model's chat template: from messages to text, in which only the template's own markers count as tokens."""

import contextlib
import io
import re
import secrets
from collections.abc import Callable
from itertools import pairwise

from cogmill.errors import InputError
from cogmill.text.sandbox import Sandbox
from cogmill.text.tokenizer import NO_MARKERS, Tokenizer, any_of, split

# Put inside a spelling in a message, it hides the spelling until the text has been split. No valid text holds it.
_VEIL = "\udc80"
_OTHER_SURROGATES = re.compile("[\ud800-\udc7f\udc81-\udfff]")


class Chat:
    """A marker is an added token that the template writes but that is not special, like DeepSeek's for the user."""

    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox) -> None:
        self._tokenizer, self._sandbox = tokenizer, sandbox
        answer, source = secrets.token_hex(8), tokenizer.chat_template or ""
        turns = [("user", "a"), ("assistant", answer), ("user", "b")]
        ongoing, ended = self._probe(turns, prompting=True), self._probe(turns[:2], prompting=False)

        # Many configs forget to list the token that closes an answer as an end. Harmony has another for past answers.
        past, last = self._closer(ongoing, answer), self._closer(ended, answer)
        self.end_ids = (tokenizer.end_ids - (past & tokenizer.guessed_end_ids)) | (last or past)

        instructed = self._probe([("system", "c"), *turns], prompting=True) if tokenizer.added else ""
        self._markers = _markers(tokenizer, source, "\n".join([ongoing, ended, instructed]).replace(answer, ""))
        self._ids = tokenizer.special | {marker: tokenizer.added[marker] for marker in self._markers}
        self._any_token = any_of(self._ids)
        # A template must see the `</think>` in a past answer, to drop the thoughts before it.
        unread = {marker for marker in self._markers if not _reads(source, marker)}
        self._in_answers = any_of(unread), any_of(unread | tokenizer.special.keys())
        self._in_others = any_of(self._markers), self._any_token

    def render(self, messages: list[dict[str, str]]) -> tuple[str, Callable[[str], list[int]]]:
        """The conversation as text, and the function that encodes that text or a slice of it."""
        veiled, forged = [], False
        for message in messages:
            markers, tokens = self._in_answers if message["role"] == "assistant" else self._in_others
            fields = {key: text for key, text in message.items() if key != "role"}
            veiled.append(message | {key: _veiled(text, tokens) for key, text in fields.items()})
            forged = forged or any(map(markers.search, fields.values()))

        def encode(text: str) -> list[int]:
            # Otherwise the template's markers are left to the library, which has rules of its own for matching them.
            parts = split(text, self._any_token, self._ids) if forged else self._tokenizer.split(text)
            parts = [part.replace(_VEIL, "") if isinstance(part, str) else part for part in parts]
            return self._tokenizer.encode_parts(parts, self._markers if forged else NO_MARKERS)

        return self._run(veiled, prompting=True), encode

    def _run(self, messages: list[dict[str, str]], *, prompting: bool) -> str:
        tokenizer = self._tokenizer
        if tokenizer.chat_template is None:
            raise InputError("this model has no chat template: give the prompt as a string in its format", "messages")
        variables = {"messages": messages, "add_generation_prompt": prompting, "tools": None}
        text = self._sandbox.render(tokenizer.chat_template, tokenizer.template_tokens | variables)
        return _OTHER_SURROGATES.sub("?", text)

    def _probe(self, turns: list[tuple[str, str]], *, prompting: bool) -> str:
        with contextlib.suppress(InputError):  # no template, or a faulty one: requests that need it will be told
            return self._run([{"role": role, "content": content} for role, content in turns], prompting=prompting)
        return ""

    def _closer(self, text: str, answer: str) -> set[int]:
        """The special token that follows `answer`, if one does."""
        return {
            token
            for before, token in pairwise(self._tokenizer.split(text))
            if isinstance(before, str) and before.rstrip().endswith(answer) and isinstance(token, int)
        }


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


def _veiled(text: str, pattern: re.Pattern[str]) -> str:
    veiled, done = io.StringIO(newline=""), 0  # `pattern.sub` would hold a list of a million fragments
    while match := pattern.search(text, done):
        veiled.write(text[done : match.start() + 1] + _VEIL)
        done = match.start() + 1
    return veiled.getvalue() + text[done:]
