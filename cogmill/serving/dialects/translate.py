"""The dialect of each route that generates. Batch files use OpenAI's with no server."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from cogmill.errors import InputError, brief
from cogmill.result import Completion
from cogmill.serving.dialects.anthropic import reply as anthropic
from cogmill.serving.dialects.anthropic.request import key_of, parse_message
from cogmill.serving.dialects.openai.errors import error_body
from cogmill.serving.dialects.openai.reply import ChatReply, TextReply
from cogmill.serving.dialects.openai.request import parse_chat, parse_completion
from cogmill.serving.dialects.responses.reply import ResponseReply
from cogmill.serving.dialects.responses.request import parse_response, recall
from cogmill.serving.dialects.responses.store import ResponseStore
from cogmill.serving.http.dialect import ApiRequest, Dialect
from cogmill.serving.options import Reasoning

ANTHROPIC = Dialect(parse_message, anthropic.MessageReply, anthropic.error_body, key_of)


def openai_dialects(reasoning: Reasoning = "inline", store: ResponseStore | None = None) -> dict[str, Dialect[Any]]:
    chat_reply = partial(ChatReply, separate=reasoning == "separate")
    response_reply = partial(ResponseReply, store=store)
    return {
        "/v1/completions": Dialect(parse_completion, TextReply, error_body),
        "/v1/chat/completions": Dialect(parse_chat, chat_reply, error_body),
        "/v1/responses": Dialect(parse_response, response_reply, error_body, recall=partial(recall, store)),
    }


def parse(route: str, body: Any, models: Sequence[str], context: int) -> ApiRequest:
    """The request of a line in a batch file."""
    known = openai_dialects()
    if not isinstance(route, str) or route not in known:
        raise InputError(f"url={brief(route)} is not supported; the routes are {', '.join(known)}", "url")
    request: ApiRequest = known[route].recall(known[route].parse(body, models, context))
    return request


def whole_reply(
    route: str, request: ApiRequest, completions: Sequence[Completion], reasoning: Reasoning
) -> dict[str, Any]:
    """`completions` has each prompt's `n` answers, in order."""
    return dict(json.loads("".join(openai_dialects(reasoning)[route].reply(request).whole(completions))))
