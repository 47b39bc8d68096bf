"""The dialect of each route that generates. Batch files use them with no server."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from cogmill.errors import InputError, brief
from cogmill.result import Completion
from cogmill.serving.dialects.openai.errors import error_body
from cogmill.serving.dialects.openai.reply import ChatReply, TextReply
from cogmill.serving.dialects.openai.request import parse_chat, parse_completion
from cogmill.serving.dialects.responses.reply import ResponseReply
from cogmill.serving.dialects.responses.request import parse_response
from cogmill.serving.http.dialect import ApiRequest, Dialect
from cogmill.serving.options import Reasoning


def dialects(reasoning: Reasoning = "inline") -> dict[str, Dialect[Any]]:
    return {
        "/v1/completions": Dialect(parse_completion, TextReply, error_body),
        "/v1/chat/completions": Dialect(parse_chat, partial(ChatReply, separate=reasoning == "separate"), error_body),
        "/v1/responses": Dialect(parse_response, ResponseReply, error_body),
    }


def parse(route: str, body: Any, models: Sequence[str], context: int) -> ApiRequest:
    """The request of a line in a batch file."""
    known = dialects()
    if not isinstance(route, str) or route not in known:
        raise InputError(f"url={brief(route)} is not supported; the routes are {', '.join(known)}", "url")
    request: ApiRequest = known[route].parse(body, models, context)
    return request


def whole_reply(
    route: str, request: ApiRequest, completions: Sequence[Completion], reasoning: Reasoning
) -> dict[str, Any]:
    """`completions` has each prompt's `n` answers, in order."""
    return dict(json.loads("".join(dialects(reasoning)[route].reply(request).whole(completions))))
