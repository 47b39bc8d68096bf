"""From a body's bytes to a request, without holding up the server.

`json.loads` keeps the GIL until it returns, which for millions of small values is seconds. A thread would not help, so
a large body is parsed by a process that runs this module, and only what has been checked comes back.
"""

import asyncio
import json
import os
import pickle
import subprocess
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from cogmill import limits
from cogmill.errors import EngineError, InputError, brief
from cogmill.request import Prompt
from cogmill.serving.openai import requests
from cogmill.serving.openai.requests import CompletionRequest
from cogmill.text.prompts import checked_messages, is_chat

_SMALL_BYTES = 2**19  # the worst JSON of this size parses in some tens of milliseconds
_LARGE_BODIES = ThreadPoolExecutor(1, "cogmill-body")  # one at a time, since each may take 30 times its size in memory


@dataclass(frozen=True)
class Parser:
    models: list[str]  # the base's name, then the adapters'
    context: int
    most_answers: int

    async def parse(self, body: bytes, *, chat: bool) -> CompletionRequest:
        if len(body) <= _SMALL_BYTES:
            return self.parse_here(body, chat)
        return await asyncio.get_running_loop().run_in_executor(_LARGE_BODIES, self._parse_apart, body, chat)

    def parse_here(self, body: bytes, chat: bool) -> CompletionRequest:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not valid JSON: {error}") from None
        request = requests.parse(fields, self.models, self.context, chat=chat)
        if request.choices > self.most_answers:
            message = f"the request asks for {request.choices:,} answers; the limit is {self.most_answers:,}"
            raise InputError(message, "n")
        return request

    def _parse_apart(self, body: bytes, chat: bool) -> CompletionRequest:
        process = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as bodies; bodies.main()"],
            input=pickle.dumps((self, body, chat)),
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C lets running requests finish
            check=False,
        )
        if process.returncode:
            raise EngineError(f"the process that parses large bodies ended with status {process.returncode}")
        outcome: CompletionRequest | InputError = pickle.loads(process.stdout)
        if isinstance(outcome, InputError):
            raise outcome
        return outcome


def main() -> None:
    parser, body, chat = pickle.load(sys.stdin.buffer)
    try:
        request = parser.parse_here(body, chat)
        outcome = replace(request, prompts=[_compact(prompt) for prompt in request.prompts])
    except InputError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)


def _compact(prompt: Prompt) -> Prompt:
    """The same prompt as a bounded number of objects, so that unpickling it is quick."""
    if isinstance(prompt, str):
        return prompt
    if is_chat(prompt):
        return checked_messages(prompt)
    limits.check(len(prompt), limits.PROMPT_BYTES, "token ids", "prompt")
    ids = array("i")
    for token in prompt:
        if type(token) is not int or not 0 <= token < 2**31:
            raise InputError(f"prompt holds {brief(token)}; a token id is a whole number in the vocabulary", "prompt")
        ids.append(token)
    return ids
