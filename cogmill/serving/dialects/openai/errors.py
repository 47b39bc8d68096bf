"""Errors as OpenAI reports them."""

from cogmill.errors import BusyError, CogmillError, ContextLengthError, InputError
from cogmill.serving.dialects.openai import wire
from cogmill.serving.http.errors import UnauthorizedError, UnknownModelError

_CODES: dict[type[CogmillError], str] = {
    ContextLengthError: "context_length_exceeded",
    UnauthorizedError: "invalid_api_key",
    UnknownModelError: "model_not_found",
    BusyError: "rate_limit_exceeded",
}


def error_body(error: CogmillError) -> wire.Failure:
    kind: wire.ErrorKind = "server_error"
    param = None
    if isinstance(error, InputError):
        kind, param = "invalid_request_error", error.param
    elif isinstance(error, BusyError):
        kind = "rate_limit_error"
    return {"error": {"message": str(error), "type": kind, "param": param, "code": _CODES.get(type(error))}}
