"""From a body's bytes to a request, without holding up the server.

`json.loads` keeps the GIL until it returns, which for millions of small values is seconds. A thread would not help, so
a large body is parsed by a worker, and only what has been checked comes back.
"""

import asyncio
import json
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from cogmill import limits
from cogmill.errors import EngineError, InputError, brief
from cogmill.params import Prompt
from cogmill.serving.http.dialect import ApiRequest, R
from cogmill.text.chat.messages import checked_messages
from cogmill.text.chat.prompts import is_chat
from cogmill.workers.pool import WorkerError, call_once

T = TypeVar("T")

SMALL_BYTES = 2**19  # the worst JSON of this size parses in some tens of milliseconds
_LARGE_BODIES = ThreadPoolExecutor(1, "cogmill-body")  # one at a time, since each may take 30 times its size in memory


async def parse(body: bytearray, read: Callable[[Any], T]) -> T:
    """What `read` makes of the JSON. Both `read` and its result must survive pickling."""
    if len(body) <= SMALL_BYTES:
        return _parse_here(body, read)
    return await asyncio.get_running_loop().run_in_executor(_LARGE_BODIES, _parse_apart, body, read)


def bounded(
    parse: Callable[[Any, Sequence[str], int], R], models: Sequence[str], context: int, most_answers: int, body: Any
) -> R:
    """The request in a body, unless it asks for more answers than the server could ever hold."""
    request = parse(body, models, context)
    if request.answers > most_answers:
        raise InputError(f"the request asks for {request.answers:,} answers; the limit is {most_answers:,}", "n")
    return request


def _parse_here(body: bytearray, read: Callable[[Any], T]) -> T:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    return read(fields)


def _parse_apart(body: bytearray, read: Callable[[Any], T]) -> T:
    try:
        outcome: T | InputError = call_once(_parse_in_worker, body, read)
    except WorkerError as error:
        raise EngineError(f"the process that parses large bodies {error}") from None
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _parse_in_worker(body: bytearray, read: Callable[[Any], Any]) -> Any:
    try:
        request = _parse_here(body, read)
        if isinstance(request, ApiRequest):
            return replace(request, prompts=[_compact(prompt) for prompt in request.prompts])
    except InputError as error:
        return error
    return request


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
