"""From a route's body to a request, and from its answers to the route's reply. Batch files use this with no server."""

import json
from collections.abc import Sequence
from typing import Any

from cogmill.errors import InputError, brief
from cogmill.result import Completion
from cogmill.serving.dialects.openai import request as requests
from cogmill.serving.dialects.openai.reply import ChatReply, Reply, TextReply
from cogmill.serving.dialects.openai.request import CompletionRequest
from cogmill.serving.dialects.responses import request as responses
from cogmill.serving.dialects.responses.reply import ResponseReply
from cogmill.serving.options import Reasoning

ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses")


def parse(route: str, body: Any, models: Sequence[str], context: int) -> CompletionRequest:
    """`models` is the base's name, then the adapters'. `context` bounds an answer for which the body sets no limit."""
    if route not in ROUTES:
        raise InputError(f"url={brief(route)} is not supported; the routes are {', '.join(ROUTES)}", "url")
    if route == "/v1/responses":
        return responses.parse(body, models, context)
    return requests.parse(body, models, context, chat=route == "/v1/chat/completions")


def reply_to(request: CompletionRequest, reasoning: Reasoning) -> Reply:
    if request.api == "responses":
        return ResponseReply(request)
    return ChatReply(request, separate=reasoning == "separate") if request.api == "chat" else TextReply(request)


def whole_reply(
    request: CompletionRequest, completions: Sequence[Completion], reasoning: Reasoning = "inline"
) -> dict[str, Any]:
    """`completions` has each prompt's `n` answers, in order."""
    return dict(json.loads("".join(reply_to(request, reasoning).whole(completions))))
